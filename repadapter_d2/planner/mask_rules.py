"""The rule that chooses the mask head."""

from typing import Any

import numpy as np
from detectron2.config import CfgNode

from .facts import Facts
from .recipe import NO_CHOICE, Choice
from .size_rules import lacks_finest_level

#: The sides that a mask head's output may have. Detectron2's own is the first.
MASK_SIZES = (28, 56, 112)
#: The output is enlarged if a quarter of the classes could not reach this IoU in it.
GOOD_MASK_IOU = 0.7
GROUP_NORM_GROUPS = 32


def choose_mask_head(facts: Facts, cfg: CfgNode) -> Choice:
    """Give a CPU's ResNet-50 a deep mask head, and thin objects a large one with a Dice loss."""
    model = cfg.MODEL
    if not model.MASK_ON:
        return NO_CHOICE

    def iou_at(size: int) -> float:
        return float(np.quantile([*facts.data.mask_ious(size).values()], 0.25))

    size = next((size for size in MASK_SIZES if iou_at(size) >= GOOD_MASK_IOU), MASK_SIZES[-1])
    is_thin = size > MASK_SIZES[0]
    settings: dict[str, Any] = {"MODEL.ROI_MASK_HEAD.DICE_WEIGHT": 1.0} if is_thin else {}
    if facts.earlier and facts.earlier.MODEL.MASK_ON:  # The head itself stays as it is.
        return Choice(settings)

    is_new = facts.earlier or not facts.has_pretrained_heads
    if is_new and facts.on_cpu and model.RESNETS.DEPTH >= 50:
        settings["MODEL.ROI_MASK_HEAD.NUM_CONV"] = 4
        if model.ROI_MASK_HEAD.CONV_DIM % GROUP_NORM_GROUPS == 0:
            settings["MODEL.ROI_MASK_HEAD.NORM"] = "GN"
    if not is_thin:
        return Choice(settings)
    settings["MODEL.ROI_MASK_HEAD.POOLER_RESOLUTION"] = size // 2
    # A long object's box would send it to a coarser level, where it is narrower than a pixel.
    if lacks_finest_level(cfg) and not facts.has_pretrained_heads:
        settings["MODEL.ROI_HEADS.IN_FEATURES"] = model.ROI_HEADS.IN_FEATURES[:1]
    reason = (
        f"{size} x {size} with a Dice loss, as the objects are thin: {MASK_SIZES[0]} x "
        f"{MASK_SIZES[0]} would limit their IoU to {iou_at(MASK_SIZES[0]):.2f}"
    )
    return Choice(settings, "Masks", reason)
