"""Map the per-class rows of a pretrained detector's output layers to another list of classes."""

import math
from dataclasses import dataclass

import torch
from detectron2.config import CfgNode
from detectron2.data.datasets.builtin_meta import COCO_CATEGORIES
from torch import Tensor

from ..config.nodes import class_count
from ..utils.names import normalize_class_name
from .weights import Weights

Layer = dict[str, Tensor]

COCO_CLASSES = [category["name"] for category in COCO_CATEGORIES if category["isthing"]]
#: A new class starts at this fraction of the background's probability.
NEW_CLASS_FRACTION = 0.01


@dataclass(frozen=True)
class ClassRows:
    """Maps a weights file's classes to the model's, and rearranges output layers to match."""

    #: For each of the model's classes, its index among the file's, if it has one.
    source_indices: list[int | None]
    #: How many classes the file has.
    source_count: int
    #: Whether the model predicts one box, and one mask, for all classes.
    has_agnostic_boxes: bool
    has_agnostic_masks: bool

    @property
    def are_same(self) -> bool:
        return self.source_indices == list(range(self.source_count))

    @property
    def share_a_class(self) -> bool:
        return any(index is not None for index in self.source_indices)

    def remap_layer(self, name: str, source: Layer, target: Layer) -> Layer | None:
        """Return the file's layer for the model's classes, or None if it has nothing for them."""
        if name == "head.cls_score":
            return self._remap_retinanet_scores(source, target)
        if name.endswith(".cls_score"):
            return self._remap_softmax_scores(source, target)
        if name.endswith("bbox_pred") and name != "head.bbox_pred":  # RetinaNet's has no classes.
            return self._remap_boxes_or_masks(source, target, 4, self.has_agnostic_boxes)
        if name.endswith("mask_head.predictor"):
            return self._remap_boxes_or_masks(source, target, 1, self.has_agnostic_masks)
        return source

    def _remap_retinanet_scores(self, source: Layer, target: Layer) -> Layer | None:
        anchors = len(target["bias"]) // len(self.source_indices)
        if not self.share_a_class or len(source["bias"]) != anchors * self.source_count:
            return None
        return {key: self._copy_rows(source[key], target[key], groups=anchors) for key in target}

    def _remap_softmax_scores(self, source: Layer, target: Layer) -> Layer | None:
        if not self.share_a_class:
            return None
        # The last row is the background's, which a new class's objects were until now. The class
        # starts as a fixed fraction of that, and so takes next to nothing from the old classes.
        start = {key: source[key][-1:].expand_as(target[key][:-1]) for key in target}
        start["bias"] = start["bias"] + math.log(NEW_CLASS_FRACTION)
        return {
            key: torch.cat([self._copy_rows(source[key][:-1], start[key]), source[key][-1:]])
            for key in target
        }

    def _remap_boxes_or_masks(
        self, source: Layer, target: Layer, rows: int, target_is_agnostic: bool
    ) -> Layer | None:
        """Remap a layer that has `rows` outputs for each class, or for all classes together."""
        has_one_set = len(source["bias"]) == rows
        source_is_agnostic = has_one_set and (self.source_count > 1 or target_is_agnostic)
        if not (source_is_agnostic or self.share_a_class):
            return None
        # Where a class has no rows of its own, the classes' mean is a better start than noise.
        copies = len(target["bias"]) // rows
        mean = {
            key: torch.cat([tensor.unflatten(0, (-1, rows)).mean(0)] * copies)
            for key, tensor in source.items()
        }
        if source_is_agnostic or target_is_agnostic:
            return mean
        return {key: self._copy_rows(source[key], mean[key], rows=rows) for key in target}

    def _copy_rows(self, source: Tensor, start: Tensor, groups: int = 1, rows: int = 1) -> Tensor:
        """Return `start` with the known classes' rows from `source`, as (groups, classes, rows)."""
        result = start.to(source, copy=True).unflatten(0, (groups, -1, rows))
        for index, source_index in enumerate(self.source_indices):
            if source_index is not None:
                result[:, index] = source.unflatten(0, (groups, -1, rows))[:, source_index]
        return result.flatten(0, 2)


def match_classes(weights: Weights, cfg: CfgNode) -> ClassRows:
    """Match the model's classes to the file's: by name if both have names, else by position."""
    count, source_count = class_count(cfg), _count_classes(weights.heads)
    names, source_names = list(cfg.DATASETS.CLASSES), weights.classes
    if not source_names and _are_coco_classes(source_count, names):
        source_names = COCO_CLASSES

    indices: list[int | None]
    if names and source_names and len(source_names) == source_count:
        exact = {name: index for index, name in enumerate(source_names)}
        normalized = {normalize_class_name(name): index for name, index in exact.items()}
        indices = [exact.get(name, normalized.get(normalize_class_name(name))) for name in names]
    elif count == source_count:
        indices = list(range(count))
    else:
        indices = [None] * count
    return ClassRows(
        indices,
        source_count,
        cfg.MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG,
        cfg.MODEL.ROI_MASK_HEAD.CLS_AGNOSTIC_MASK,
    )


def _count_classes(heads: dict[str, Tensor]) -> int:
    """Return how many classes a detector's heads predict, or 0 if they have no class scores."""
    scores = [len(bias) for key, bias in heads.items() if key.endswith("cls_score.bias")]
    if not scores:
        return 0
    if "head.bbox_pred.bias" in heads:  # RetinaNet has each class for each anchor.
        return scores[0] * 4 // len(heads["head.bbox_pred.bias"])
    return scores[0] - 1  # Less the background.


def _are_coco_classes(source_count: int, names: list[str]) -> bool:
    """Return whether a file's unnamed classes are COCO's, as the 80 of Detectron2's zoo are."""
    if source_count != len(COCO_CLASSES):
        return False
    if len(names) != source_count:
        return True
    # The data has 80 classes too, and the file may have been trained on those.
    shared = {normalize_class_name(name) for name in names} & set(COCO_CLASSES)
    return len(shared) > source_count / 2
