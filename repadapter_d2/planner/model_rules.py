"""The rules that choose the detector: its task, starting weights, heads and stages."""

from typing import Any

from detectron2.config import CfgNode
from detectron2.utils import comm

from ..config.dependent_keys import SIZE_KEYS, follow_length, largest_size
from ..config.load import load_config
from ..config.nodes import get_key
from ..pretrained.weights import Weights, depth
from .rules import Rules
from .size_rules import MAX_IMAGE_SIZE, MIN_COARSE_IMAGE_SIZE, MIN_OBJECT_SIZE
from .statistics import DatasetStatistics

MASK_CONFIG = "custom/mask_rcnn_R_18_FPN.yaml"
KEYPOINT_CONFIG = "custom/keypoint_rcnn_R_18_FPN.yaml"
CPU_CONFIG = "custom/faster_rcnn_R_18_FPN_cpu.yaml"
LIGHT_HEADS_CONFIG = "custom/faster_rcnn_R_50_FPN_cpu.yaml"
GPU_CONFIG = "custom/faster_rcnn_R_50_FPN_coco.yaml"
#: The keys that say which levels of features there are, and which head reads which.
LEVEL_KEYS = (
    "MODEL.RESNETS.OUT_FEATURES",
    "MODEL.FPN.IN_FEATURES",
    "MODEL.RPN.IN_FEATURES",
    "MODEL.ROI_HEADS.IN_FEATURES",
    "MODEL.ANCHOR_GENERATOR.",
)
#: The keys that a trained detector's weights depend on start with these.
ARCHITECTURE_PREFIXES = (
    *LEVEL_KEYS,
    "MODEL.RESNETS.",
    "MODEL.FPN.",
    "MODEL.ROI_BOX_HEAD.",
    "MODEL.ROI_BOX_CASCADE_HEAD.",
    "MODEL.ROI_MASK_HEAD.",
    "MODEL.ROI_KEYPOINT_HEAD.",
)
RESNET_SHAPE = ("MODEL.RESNETS.DEPTH", "MODEL.RESNETS.RES2_OUT_CHANNELS")
#: A user who sets one of these has said how the ResNet trains, from the first step.
METHOD_KEYS = (
    "MODEL.TRANSFER.",
    "MODEL.BACKBONE.FREEZE_AT",
    "MODEL.RESNETS.NORM",
    "SOLVER.FROZEN_ITERS",
)
#: The light heads start at a stride of 8, so small objects must be at least this many pixels wide.
LIGHT_HEADS_OBJECT_SIZE = 24
#: Small objects that are this wide even at the smallest image size need no stride under 16.
LARGE_OBJECT_SIZE = 32
LEVELS_FOR_LARGE_OBJECTS = {
    "MODEL.RESNETS.OUT_FEATURES": ["res4", "res5"],
    "MODEL.FPN.IN_FEATURES": ["res4", "res5"],
    "MODEL.RPN.IN_FEATURES": ["p4", "p5"],
    "MODEL.ROI_HEADS.IN_FEATURES": ["p4"],
}
CPU_PRECISE_BN_BATCHES = 16


def may_choose_masks(rules: Rules) -> bool:
    """Return whether the user left MODEL.MASK_ON open, in a detector that can have masks."""
    is_rcnn = rules.cfg.MODEL.META_ARCHITECTURE == "GeneralizedRCNN"
    return is_rcnn and "MODEL.MASK_ON" not in rules.overridden_keys


def choose_task(rules: Rules, has_masks: bool) -> None:
    """Train masks if the labels have them, and otherwise boxes."""
    if not may_choose_masks(rules):
        rules.reasons["Task"] = f"{'masks' if has_masks else 'boxes'}, as you set"
    elif has_masks:
        rules.set_defaults({"MODEL.MASK_ON": True}, "Task", "masks, as every object has one")
    else:
        rules.reasons["Task"] = "boxes, as not every object has a mask"


def may_start_frozen(rules: Rules) -> bool:
    """Return whether a CPU trains, and the user left the method open or asked to start frozen."""
    cfg = rules.cfg
    asks_for_it = cfg.MODEL.TRANSFER.METHOD == "frozen" or cfg.SOLVER.FROZEN_ITERS > 0
    return cfg.MODEL.DEVICE == "cpu" and (asks_for_it or not rules.user_sets(*METHOD_KEYS))


def is_plain_rcnn_on_cpu(cfg: CfgNode) -> bool:
    """Return whether a CPU trains Faster or Mask R-CNN, on whole images and with no keypoints."""
    is_rcnn = cfg.MODEL.META_ARCHITECTURE == "GeneralizedRCNN"
    return is_rcnn and cfg.MODEL.DEVICE == "cpu" and not (cfg.MODEL.KEYPOINT_ON or cfg.INPUT.TILE)


def suits_resnet_50(rules: Rules, data: DatasetStatistics) -> bool:
    """Return whether a CPU has time for a ResNet-50: it must start frozen, or have light heads."""
    if not is_plain_rcnn_on_cpu(rules.cfg):
        return False
    return may_start_frozen(rules) or suits_light_heads(rules, data)


def suits_light_heads(rules: Rules, data: DatasetStatistics) -> bool:
    """Return whether a CPU should train light heads, which lack the level for small objects."""
    cfg = rules.cfg
    if not is_plain_rcnn_on_cpu(cfg) or rules.user_sets(*LEVEL_KEYS):
        return False
    for key in rules.overridden_keys & SIZE_KEYS.keys():
        if 0 < data.small_object * largest_size(get_key(cfg, key)) < MIN_OBJECT_SIZE:
            return False
    return data.small_object * min(data.short_side, MAX_IMAGE_SIZE) >= LIGHT_HEADS_OBJECT_SIZE


def choose_light_heads(rules: Rules, data: DatasetStatistics) -> None:
    """Use the light heads, on only those levels that the objects need."""
    prefixes = (*LEVEL_KEYS, "MODEL.FPN.", "MODEL.RPN.", "MODEL.ROI_BOX_HEAD.")
    rules.copy_keys(load_config(LIGHT_HEADS_CONFIG), prefixes)
    small_object = data.small_object * min(data.short_side, MIN_COARSE_IMAGE_SIZE)
    # Masks need the finer level's detail, and a smaller image size would shrink the objects.
    may_drop_level = not rules.cfg.MODEL.MASK_ON and not rules.user_sets(*SIZE_KEYS)
    if may_drop_level and small_object >= LARGE_OBJECT_SIZE:
        reason = "p4 and p5, as the objects are large"
        rules.set_defaults(LEVELS_FOR_LARGE_OBJECTS, "Levels", reason)


def choose_model(rules: Rules, data: DatasetStatistics, minutes: float | None) -> None:
    """Choose the starting weights and the recipe, for the device and the size of the objects."""
    cfg = rules.cfg
    if cfg.MODEL.MASK_ON:
        rules.copy_keys(load_config(MASK_CONFIG), ("MODEL.ROI_HEADS.",))
    if cfg.MODEL.DEVICE == "cpu":
        prefixes = ["MODEL.RPN.", "MODEL.ROI_BOX_HEAD.", "DATALOADER.NUM_WORKERS"]
        if cfg.MODEL.WEIGHTS:  # Only pretrained layers are worth freezing.
            prefixes.append("MODEL.BACKBONE.FREEZE_AT")
        rules.copy_keys(load_config(CPU_CONFIG), tuple(prefixes))
        if cfg.MODEL.KEYPOINT_ON:
            keypoint_prefixes = ("MODEL.ROI_HEADS.", "MODEL.ROI_KEYPOINT_HEAD.")
            rules.copy_keys(load_config(KEYPOINT_CONFIG), keypoint_prefixes)
        if not rules.user_sets("MODEL.RESNETS.NORM"):  # Only the FPN has statistics to estimate.
            rules.set_defaults({"TEST.PRECISE_BN.NUM_ITER": CPU_PRECISE_BN_BATCHES})
        rules.reasons["Model"] = "ResNet-18 with narrow heads, which a CPU trains in time"
        if suits_resnet_50(rules, data) and not rules.user_sets("MODEL.WEIGHTS", *RESNET_SHAPE):
            cfg.MODEL.WEIGHTS = load_config(LIGHT_HEADS_CONFIG).MODEL.WEIGHTS
    else:
        rules.copy_keys(load_config(GPU_CONFIG), ("MODEL.", "SOLVER."))
        follow_length(cfg, rules.overridden_keys, minutes)
        rules.reasons["Model"] = "ResNet-50 with full heads, for a GPU"
    set_batch_size(rules, 2)


def set_batch_size(rules: Rules, images_per_device: int) -> None:
    # SOLVER.ACCUMULATE splits the batch to save memory, so it enlarges it only if it must.
    parts = rules.cfg.SOLVER.ACCUMULATE
    images = max(images_per_device // parts, 1) * parts
    rules.set_defaults({"SOLVER.IMS_PER_BATCH": images * comm.get_world_size()})


def follow_weights(
    rules: Rules, weights: Weights, data: DatasetStatistics, from_earlier_run: bool
) -> None:
    """Take the depth of the weights, and the heads that they have or that suit them.

    Args:
        from_earlier_run: one of our runs made them, whose architecture `keep_detector` has set.
    """
    cfg = rules.cfg
    rules.has_pretrained_heads = bool(weights.heads)
    layers = depth(weights.backbone) or cfg.MODEL.RESNETS.DEPTH
    source = "your MODEL.WEIGHTS" if rules.user_sets("MODEL.WEIGHTS") else "COCO"
    heads = ""
    if weights.heads:
        heads = " and its heads"
        if not from_earlier_run:
            rules.copy_keys(load_config(GPU_CONFIG), ARCHITECTURE_PREFIXES)
        # The learning rate suits the heads' width, on whichever device they were made.
        recipe = GPU_CONFIG if cfg.MODEL.FPN.OUT_CHANNELS >= 256 else CPU_CONFIG
        rules.copy_keys(load_config(recipe), ("SOLVER.BASE_LR", "SOLVER.BACKBONE_LR_FACTOR"))
    elif layers >= 50 and suits_light_heads(rules, data):
        heads = " with new, light heads"
        choose_light_heads(rules, data)
    if not from_earlier_run:
        width = 64 if layers < 50 else 256
        rules.set_defaults(
            {"MODEL.RESNETS.DEPTH": layers, "MODEL.RESNETS.RES2_OUT_CHANNELS": width}
        )
    if heads or layers >= 50 or rules.user_sets("MODEL.WEIGHTS"):
        rules.reasons["Model"] = f"ResNet-{layers}{heads}, starting from {source}"


def choose_stages(rules: Rules, weights: Weights | None) -> None:
    """Use Cascade R-CNN if the pretrained heads are one or, with new heads, on a CPU."""
    model = rules.cfg.MODEL
    heads, on_cpu = model.ROI_HEADS, model.DEVICE == "cpu"
    if weights and weights.heads:
        wanted = any(key.startswith("roi_heads.box_predictor.1.") for key in weights.heads)
        reason = "as in the weights"
    else:
        wanted = on_cpu and not model.KEYPOINT_ON
        reason = "which fits boxes more tightly"
    excluding_keys = {"MODEL.ROI_HEADS.NAME", "MODEL.ROI_BOX_HEAD.BBOX_REG_WEIGHTS"}
    is_possible = (
        model.META_ARCHITECTURE == "GeneralizedRCNN"
        and not excluding_keys & rules.overridden_keys
        and model.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG
        and list(heads.IOU_THRESHOLDS) == [model.ROI_BOX_CASCADE_HEAD.IOUS[0]]
    )
    if not (wanted and is_possible):
        return
    cascade: dict[str, Any] = {"MODEL.ROI_HEADS.NAME": "CascadeROIHeads"}
    if on_cpu:
        # Each ROI goes through every stage, so take few, of which half may be positives.
        cascade["MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE"] = 64
        cascade["MODEL.ROI_HEADS.POSITIVE_FRACTION"] = 0.5
    rules.set_defaults(cascade, "Stages", f"a cascade of box heads, {reason}")
