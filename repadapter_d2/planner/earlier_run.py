"""Take over the images, heads and input settings of the run that a new run starts from."""

from pathlib import Path
from typing import NamedTuple

from detectron2.config import CfgNode

from ..config.dependent_keys import SIZE_KEYS
from ..config.load import UserConfig
from ..config.nodes import flatten, get_key, with_overrides
from ..config.values import UNSET_BY_DEFAULT
from ..data.catalog import label_requirements
from ..data.dataset_folder import names_a_folder
from ..data.splitting import ImageSplit
from ..runs.folder import RunFolder
from ..runs.load import ModelFile, parse_model_file
from ..runs.split import add_paths
from ..runs.split_recovery import recover_split
from ..runs.trained_model import TrainedModel
from .rules import Rules

#: Every MODEL key follows the earlier run, unless its name contains an entry of the next two lists.
#: These keys come from the machine, the data or the weights file.
DECIDED_ELSEWHERE = (
    *UNSET_BY_DEFAULT,
    "MODEL.CPU_KERNELS",
    "MODEL.MASK_ON",
    "MODEL.WEIGHTS",
    ".NUM_CLASSES",
    ".NUM_KEYPOINTS",
)
#: These keys change how a model trains, and not what it computes.
TRAINING_ONLY = (
    "MODEL.TRANSFER.",
    "MODEL.BACKBONE.FREEZE_AT",
    "MODEL.RESNETS.NORM",
    ".ANCHORS_PER_OBJECT",
    ".BATCH_SIZE_PER_IMAGE",
    ".GIOU_WEIGHT",
    ".IOU_TARGET",
    ".POSITIVE_FRACTION",
    "_TOPK_TRAIN",
)
#: How images and labels are read, and which fraction of them is held out.
DATA_KEYS = (
    "INPUT.PIXEL_RANGE",
    "INPUT.BANDS",
    "INPUT.TILE",
    "DATASETS.CROWDS_AS_OBJECTS",
    "DATASETS.IGNORED_CLASSES",
    "DATASETS.MASK_VALUES",
    "DATASETS.HOLDOUT",
)


class EarlierRun(NamedTuple):
    """The run that made the weights which a new run starts from."""

    cfg: CfgNode
    split: ImageSplit


def open_earlier_run(file: ModelFile | None, cfg: CfgNode) -> EarlierRun | None:
    """Return the config and split of the weights in `file`, if one of our runs made them."""
    if file is None or not file.has_config:
        return None
    model = parse_model_file(file)
    saved = model.cfg
    if file.is_merged:  # Merging turned each BN into a FrozenBN.
        norms = [key for key, value in flatten(saved) if value == "FrozenBN"]
        saved = with_overrides(saved, dict.fromkeys(norms, "BN"))
    return EarlierRun(saved, split_of(model, file.path, cfg))


def split_of(model: TrainedModel, weights_file: Path, cfg: CfgNode) -> ImageSplit:
    """Return the images that a model was trained and validated on. Every rank must call this.

    Args:
        cfg: names the data that is in use now, which may be an older run's own in another place.
    """
    if model.split is None:
        return recover_split(model.cfg.DATASETS, label_requirements(model.cfg), cfg.DATASETS)
    run = RunFolder(weights_file.parent)
    if not run.split.exists():  # The weights may be in the run's merged/.
        run = RunFolder(weights_file.parent.parent)
    return add_paths(model.split, run.split)


def changes_holdout(user: UserConfig, saved: CfgNode) -> bool:
    """Return whether the user asks for another fraction of validation images than the run had."""
    is_set = "DATASETS.HOLDOUT" in user.overridden_keys
    return is_set and user.cfg.DATASETS.HOLDOUT != saved.DATASETS.HOLDOUT


def keep_detector(rules: Rules, saved: CfgNode) -> None:
    """Use the earlier run's whole architecture, so that training starts from the same model."""
    excluded = [*DECIDED_ELSEWHERE, *TRAINING_ONLY]
    if not saved.MODEL.MASK_ON:  # If the user adds a mask head, the plan chooses it.
        excluded.append("MODEL.ROI_MASK_HEAD.")
    settings = {
        key: value
        for key, value in flatten(saved.MODEL, "MODEL.")
        if not any(part in key for part in excluded)
    }
    settings["TEST.KEYPOINT_OKS_SIGMAS"] = saved.TEST.KEYPOINT_OKS_SIGMAS
    rules.set_defaults(settings)


def keep_data_settings(rules: Rules, saved: CfgNode) -> None:
    """Read images as the earlier run did. A benchmark's recipe keeps its own settings."""
    if not names_a_folder(rules.cfg.DATASETS):
        return
    rules.set_defaults({key: value for key, value in flatten(saved) if key in DATA_KEYS})
    if saved.DATASETS.UNLABELLED_IMAGES == "skip":
        rules.set_defaults({"DATASETS.UNLABELLED_IMAGES": "skip"})
    if saved.INPUT.TILE:
        tile = saved.INPUT.TILE
        rules.set_defaults({"INPUT.TILE": tile}, "Tiles", f"{tile} px, as in your MODEL.WEIGHTS")


def keep_image_size(rules: Rules, saved: CfgNode) -> bool:
    """Use the earlier run's image size, unless the user set a size or tiles. Return if it did."""
    cfg = rules.cfg
    sets_size = not rules.overridden_keys.isdisjoint(SIZE_KEYS)
    if sets_size or cfg.INPUT.TILE != saved.INPUT.TILE or not names_a_folder(cfg.DATASETS):
        return False
    keys = (*SIZE_KEYS, *SIZE_KEYS.values(), "INPUT.MIN_SIZE_TRAIN_SAMPLING")
    reason = f"{saved.INPUT.MIN_SIZE_TEST} px on the short side, as in your MODEL.WEIGHTS"
    rules.set_defaults({key: get_key(saved, key) for key in keys}, "Size", reason)
    return True
