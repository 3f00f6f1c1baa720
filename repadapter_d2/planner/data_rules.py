"""The rules that follow from the labels alone: limits on detections, flips and rotations."""

import numpy as np
from detectron2.data import MetadataCatalog

from ..config.nodes import get_key
from ..data.mapper import Mapper
from ..data.mirroring import mirrored_classes, unmirrorable_classes
from ..data.samples import Record
from .rotation import looks_rotation_invariant
from .rules import Rules
from .statistics import object_counts, overlap_fractions

#: Detections of two classes with a higher IoU are taken for one object, unless over this fraction
#: of some class's labels overlap another class like that.
SAME_OBJECT_IOU, MAX_OVERLAP_FRACTION = 0.7, 0.02


def choose_detection_limits(rules: Rules, train: list[Record], scored: list[Record]) -> None:
    """Raise the numbers of proposals and detections to suit crowded images."""
    tile = rules.cfg.INPUT.TILE
    most = int(object_counts(train + scored, tile).max())
    # One crowded image must not slow every training step, whose proposals are only sampled from.
    usual = int(np.quantile(object_counts(train, tile), 0.9))
    needed = {"TEST.DETECTIONS_PER_IMAGE": 2 * most}
    for phase, objects in (("TRAIN", usual), ("TEST", most)):
        needed[f"MODEL.RPN.POST_NMS_TOPK_{phase}"] = 4 * objects
        needed[f"MODEL.RPN.PRE_NMS_TOPK_{phase}"] = 8 * objects
    limits = {key: max(get_key(rules.cfg, key), value) for key, value in needed.items()}
    reason = (
        f"{limits['MODEL.RPN.POST_NMS_TOPK_TEST']} proposals and "
        f"{limits['TEST.DETECTIONS_PER_IMAGE']} detections, for up to {most} objects"
    )
    rules.set_defaults(limits, "Limits", reason)


def choose_cross_class_nms(rules: Rules, records: list[Record]) -> None:
    """Keep one detection for each object, unless the labels give some objects two classes."""
    classes = rules.cfg.DATASETS.CLASSES
    if len(classes) < 2:
        return
    fractions = overlap_fractions(records, SAME_OBJECT_IOU)
    if overlapped := [index for index in fractions if fractions[index] > MAX_OVERLAP_FRACTION]:
        name = classes[overlapped[0]]
        rules.reasons["NMS"] = f"within each class, as {name!r} overlaps others in the labels"
    else:
        reason = "across classes too, as labels of two classes seldom overlap"
        rules.set_defaults({"TEST.CROSS_CLASS_NMS": SAME_OBJECT_IOU}, "NMS", reason)


def choose_flip(rules: Rules) -> None:
    """Turn the flip off if it would teach a wrong class, or say which classes it swaps."""
    classes = rules.cfg.DATASETS.CLASSES
    if rules.cfg.INPUT.RANDOM_FLIP == "none":
        return
    metadata = MetadataCatalog.get(rules.cfg.DATASETS.TRAIN[0])
    pairs = enumerate(mirrored_classes(classes))
    swaps = [f"{classes[one]!r} with {classes[other]!r}" for one, other in pairs if one < other]
    if names := unmirrorable_classes(classes):
        reason = f"none, as {names[0]!r} is no longer itself in a mirror"
        rules.set_defaults({"INPUT.RANDOM_FLIP": "none"}, "Flip", reason)
    elif rules.cfg.MODEL.KEYPOINT_ON and not metadata.get("keypoint_flip_map"):
        reason = "none, as the keypoints' names do not say which are left and which right"
        rules.set_defaults({"INPUT.RANDOM_FLIP": "none"}, "Flip", reason)
    elif swaps:
        rules.reasons["Flip"] = f"a mirrored image swaps {', '.join(swaps)}"


def choose_rotations(rules: Rules, records: list[Record]) -> None:
    """Add vertical flips and 90° rotations if every class looks the same when rotated."""
    classes = rules.cfg.DATASETS.CLASSES
    if unmirrorable_classes(classes) or mirrored_classes(classes) != list(range(len(classes))):
        return
    if looks_rotation_invariant(records, Mapper(rules.cfg, False).read):
        rules.set_defaults(
            {"INPUT.VERTICAL_FLIP": True, "INPUT.QUARTER_TURNS": True},
            "Rotation",
            "vertical flips and 90° rotations, as every class looks the same when rotated",
        )
