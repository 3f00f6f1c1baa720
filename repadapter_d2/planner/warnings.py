"""Tell the user where a config does not suit the data: objects too small, thin or many."""

from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog

from ..config.load import UserConfig
from ..config.nodes import get_key
from .facts import DataFacts
from .statistics import object_counts

#: Objects of fewer pixels across are seldom found.
TOO_SMALL = 10
#: A mask head that cannot reach this IoU scores little mask AP.
TOO_THIN = 0.7
#: TEST.DETECTIONS_PER_IMAGE in Detectron2's configs, and in most of ours.
USUAL_MAX_DETECTIONS = 100


def config_warnings(cfg: CfgNode, labels: DataFacts) -> list[str]:
    """Return a message for each key that will keep the model from finding some objects."""
    warnings, keys = [], cfg.INPUT
    data = labels.statistics(keys.TILE)
    side = min(keys.MIN_SIZE_TEST, keys.MAX_SIZE_TEST / data.elongation) or data.short_side
    small_object = data.small_object * side
    if small_object < TOO_SMALL and side < data.short_side:
        warnings.append(
            f"At {side:.0f} px a quarter of the objects are under {small_object:.0f} px, too small "
            "to find. Train with --tile, or raise --image-size."
        )

    max_objects = labels.most_objects(keys.TILE)
    limit_keys = ["TEST.DETECTIONS_PER_IMAGE"]
    if cfg.MODEL.META_ARCHITECTURE != "RetinaNet":
        limit_keys.append("MODEL.RPN.POST_NMS_TOPK_TEST")
    for key in limit_keys:
        if 0 < (limit := get_key(cfg, key)) < max_objects:
            warnings.append(
                f"An image has {max_objects} objects, but {key} is {limit}, which limits AP. "
                "Raise it."
            )
    return warnings + (thin_mask_warnings(cfg, labels) if cfg.MODEL.MASK_ON else [])


def thin_mask_warnings(cfg: CfgNode, labels: DataFacts) -> list[str]:
    """Return a message if the mask head's output is too coarse for some class's objects."""
    size = 2 * cfg.MODEL.ROI_MASK_HEAD.POOLER_RESOLUTION
    index, iou = min(labels.mask_ious(size).items(), key=lambda item: item[1])
    if iou >= TOO_THIN:
        return []
    return [
        f"The masks of {labels.classes[index]!r} are so thin that at {size} x {size} even a "
        f"perfect model reaches a median IoU of only {iou:.2f}. Label long objects in shorter "
        "pieces, or raise MODEL.ROI_MASK_HEAD.POOLER_RESOLUTION, with DICE_WEIGHT 1 beside it."
    ]


def auto_config_notes(user: UserConfig, planned: CfgNode) -> list[str]:
    """Return what `check` adds with no config file: the needs that the planner meets by itself."""
    notes: list[str] = []
    if user.has_config_file:
        return notes
    if planned.INPUT.TILE and "INPUT.TILE" not in user.overridden_keys:
        notes.append(
            "The objects are too small for whole images. With no config, training takes tiles of "
            f"{planned.INPUT.TILE} px."
        )
    names = (*planned.DATASETS.TRAIN, *planned.DATASETS.TEST)
    records = [record for name in names for record in DatasetCatalog.get(name)]
    max_objects = object_counts(records, planned.INPUT.TILE).max()
    sets_limit = "TEST.DETECTIONS_PER_IMAGE" in user.overridden_keys
    if max_objects > USUAL_MAX_DETECTIONS and not sets_limit:
        notes.append(
            f"An image has {max_objects} objects, too many for the {USUAL_MAX_DETECTIONS} "
            "detections of most configs (TEST.DETECTIONS_PER_IMAGE). With no config, training "
            "allows for them."
        )
    return notes
