"""Carry each class's rows of a detector's output layers over to another list of classes."""

import math
from dataclasses import dataclass

import torch
from detectron2.config import CfgNode
from detectron2.data.datasets.builtin_meta import COCO_CATEGORIES
from torch import Tensor

from ..config.nodes import class_count
from ..utils.names import normalize_class_name
from .weights import Weights

COCO = [category["name"] for category in COCO_CATEGORIES if category["isthing"]]
NEW_CLASS_SHARE = 0.01


@dataclass(frozen=True)
class ClassRows:
    #: For each of the model's classes, its index among the file's, if it has one.
    old: list[int | None]
    #: How many classes the file has.
    count: int
    #: Whether the model has one box, and one mask, for all classes.
    shared: dict[str, bool]

    @property
    def are_same(self) -> bool:
        return self.old == list(range(self.count))

    @property
    def are_related(self) -> bool:
        return any(index is not None for index in self.old)

    def carry(
        self, layer: str, source: dict[str, Tensor], target: dict[str, Tensor]
    ) -> dict[str, Tensor] | None:
        """The file's layer for the model's classes. None if it has nothing for them."""
        if layer == "head.cls_score":  # RetinaNet's holds all classes for each anchor.
            anchors = len(target["bias"]) // len(self.old)
            if not self.are_related or len(source["bias"]) != anchors * self.count:
                return None
            return {key: self._moved(source[key], target[key], anchors, 1) for key in target}
        if layer.endswith(".cls_score"):
            if not self.are_related:
                return None
            # The last row is the background's, which a new class's objects were until now. It
            # starts as a fixed share of that, and so takes next to nothing from the old classes.
            start = {key: source[key][-1:].expand_as(target[key][:-1]) for key in target}
            start["bias"] = start["bias"] + math.log(NEW_CLASS_SHARE)
            moved = {key: self._moved(source[key][:-1], start[key], 1, 1) for key in target}
            return {key: torch.cat([moved[key], source[key][-1:]]) for key in target}
        kind = next((kind for kind in self.shared if layer.endswith(kind)), None)
        if kind is None or layer == "head.bbox_pred":
            return source
        size = 4 if kind == "bbox_pred" else 1
        shared = len(source["bias"]) == size and (self.count > 1 or self.shared[kind])
        if not (shared or self.are_related):
            return None
        # Where a class has no rows of its own, the classes' mean is a better start than noise.
        copies = len(target["bias"]) // size
        mean = {
            k: torch.cat([v.unflatten(0, (-1, size)).mean(0)] * copies) for k, v in source.items()
        }
        if shared or self.shared[kind]:
            return mean
        return {key: self._moved(source[key], mean[key], 1, size) for key in target}

    def _moved(self, source: Tensor, start: Tensor, groups: int, size: int) -> Tensor:
        """`start` with the known classes' rows from `source`. Rows are (groups, classes, size)."""
        result = start.to(source, copy=True).unflatten(0, (groups, -1, size))
        for new, old in enumerate(self.old):
            if old is not None:
                result[:, new] = source.unflatten(0, (groups, -1, size))[:, old]
        return result.flatten(0, 2)


def match_classes(weights: Weights, cfg: CfgNode) -> ClassRows:
    """By name, where names are known. Detectron2's zoo records none, but its 80 are COCO's."""
    model, heads = cfg.MODEL, weights.heads
    ours = class_count(cfg)
    count = next((len(v) - 1 for k, v in heads.items() if k.endswith("cls_score.bias")), 0)
    if "head.bbox_pred.bias" in heads:
        count = (count + 1) * 4 // len(heads["head.bbox_pred.bias"])
    wanted, known = list(cfg.DATASETS.CLASSES), weights.classes
    if not known and count == len(COCO):
        # Eighty other classes could be this file's own.
        is_coco = (
            len(wanted) != count or len({*map(normalize_class_name, wanted)} & {*COCO}) > count / 2
        )
        known = COCO if is_coco else []
    old: list[int | None] = [i if count == ours else None for i in range(ours)]
    if wanted and len(known) == count > 0:
        places = {normalize_class_name(name): i for i, name in enumerate(known)} | {
            n: i for i, n in enumerate(known)
        }
        old = [places.get(name, places.get(normalize_class_name(name))) for name in wanted]
    shared = {"bbox_pred": model.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG}
    return ClassRows(
        old, count, shared | {"mask_head.predictor": model.ROI_MASK_HEAD.CLS_AGNOSTIC_MASK}
    )
