"""Configs for models that the user's own trainer trains."""

from pathlib import Path
from typing import Any

from detectron2.config import CfgNode, get_cfg
from detectron2.data import DatasetCatalog, MetadataCatalog

from ..config.defaults import PREPROCESSING_KEYS, default_config, default_values
from ..config.load import load_config
from ..config.nodes import class_count, flatten, get_key, with_overrides
from ..config.values import UNSET_BY_DEFAULT
from ..modeling.builders import adapted_builder_name, check_resnet, find_resnet
from ..pretrained.weights import Weights
from ..utils.errors import UserError
from ..utils.logs import logger
from .starting_weights import open_starting_weights, with_preprocessing

#: Of this package's keys, those that start like these work under any trainer, or are filled in.
SUPPORTED_KEYS = (
    "MODEL.TRANSFER.",
    "MODEL.WEIGHTS_KEY",
    "DATASETS.CLASSES",
    "DATASETS.DIGEST",
    "DATASETS.KEYPOINTS",
)
#: Except for those that end like these, which need our solver.
SOLVER_KEY_ENDINGS = ("LR_FACTOR", "ALTERNATE", "PENALTY")


def plan_external_start(cfg: CfgNode) -> tuple[CfgNode, Weights | None]:
    """Open MODEL.WEIGHTS. Return `cfg` with their preprocessing and our builder, and them."""
    require_our_keys(cfg)
    resolved = load_config(cfg)
    check_resnet(resolved)
    weights = open_starting_weights(resolved)
    if weights and not weights.preprocessing:
        # The user's own config says it, as in stock Detectron2, also where it keeps a default.
        stated = {key: get_key(cfg, key) for key in PREPROCESSING_KEYS.values()}
        resolved = with_overrides(resolved, stated)
    resolved = with_preprocessing(resolved, weights)
    overrides = {key: get_key(resolved, key) for key in PREPROCESSING_KEYS.values()}
    overrides["MODEL.BACKBONE.NAME"] = adapted_builder_name(cfg.MODEL.BACKBONE.NAME)
    overrides["DATASETS.CLASSES"] = class_names(next(iter(cfg.DATASETS.TRAIN), None))
    return with_overrides(cfg, overrides), weights


def require_our_keys(cfg: CfgNode) -> None:
    if "TRANSFER" not in cfg.MODEL:
        raise UserError("Call add_repadapter_config(cfg) first, before merging your config file.")


def class_names(dataset: str | None) -> list[str]:
    """Return the class names in a dataset's metadata, or [] if it has none."""
    if dataset is None:
        return []
    metadata = MetadataCatalog.get(dataset)
    if not metadata.get("thing_classes") and dataset in DatasetCatalog:
        DatasetCatalog.get(dataset)  # register_coco_instances learns them only on loading.
    return list(metadata.get("thing_classes") or metadata.get("stuff_classes", []))


def config_from_model(model: Any) -> CfgNode:
    """Return a config with the preprocessing and the number of classes of a LazyConfig's model."""
    last_stage = find_resnet(model)[1].stages[-1]
    class_counts = (part.num_classes for part in model.modules() if hasattr(part, "num_classes"))
    overrides = {
        "MODEL.RESNETS.STRIDE_IN_1X1": last_stage[0].conv1.stride != (1, 1),
        "INPUT.FORMAT": getattr(model, "input_format", None) or "BGR",
        "MODEL.PIXEL_MEAN": model.pixel_mean.flatten().tolist(),
        "MODEL.PIXEL_STD": model.pixel_std.flatten().tolist(),
        "MODEL.ROI_HEADS.NUM_CLASSES": next(class_counts, 0),
    }
    return with_overrides(default_config(), overrides)


def with_class_names(cfg: CfgNode, dataset: str | None) -> CfgNode:
    """Return `cfg` with the class and keypoint names of `dataset`, or of its first training set.

    Classes that have no names there are numbered.
    """
    require_our_keys(cfg)
    dataset = dataset or next(iter(cfg.DATASETS.TRAIN), None)
    overrides = {"DATASETS.CLASSES": class_names(dataset) or numbered_classes(cfg)}
    if cfg.MODEL.KEYPOINT_ON and dataset:
        overrides["DATASETS.KEYPOINTS"] = list(
            MetadataCatalog.get(dataset).get("keypoint_names", [])
        )
    return with_overrides(cfg, overrides)


def numbered_classes(cfg: CfgNode) -> list[str]:
    return [str(index) for index in range(class_count(cfg))]


def read_external_config(file: str | Path) -> CfgNode:
    """Read a config as `DefaultTrainer` does, which takes no preprocessing from the weights."""
    cfg, defaults = load_config(file), default_values()
    overrides = {key: defaults[key] for key in UNSET_BY_DEFAULT if get_key(cfg, key) is None}
    overrides["DATASETS.CLASSES"] = numbered_classes(cfg)
    overrides["MODEL.BACKBONE.NAME"] = adapted_builder_name(cfg.MODEL.BACKBONE.NAME)
    return with_overrides(cfg, overrides)


def warn_of_ignored_keys(cfg: CfgNode) -> None:
    """Warn of this package's keys that are set, but that only its own trainer reads."""
    stock, defaults = dict(flatten(get_cfg())), default_values()
    changed = [
        key
        for key, value in flatten(cfg)
        if key in defaults and key not in stock and value != defaults[key]
    ]
    ignored = [
        key
        for key in changed
        if key.endswith(SOLVER_KEY_ENDINGS) or not key.startswith(SUPPORTED_KEYS)
    ]
    if cfg.MODEL.TRANSFER.METHOD == "l2sp":
        ignored.append("MODEL.TRANSFER.L2SP.WEIGHT")
    # Weights that `with_pretrained` has converted are already rescaled.
    is_converted = Path(cfg.MODEL.WEIGHTS).match("pretrained_*.pth")
    if cfg.MODEL.TRANSFER.FILTER_NORM and not is_converted:
        ignored.append("MODEL.TRANSFER.FILTER_NORM")
    if ignored:
        logger.warning(
            f"Only `repadapter train` reads {', '.join(ignored)}; this trainer will not."
        )
