"""Configs for the user's own trainer."""

from typing import Any

from detectron2.config import CfgNode, get_cfg
from detectron2.data import DatasetCatalog, MetadataCatalog

from ..config import class_count, default_config, derived, flatten
from ..errors import UserError
from ..logs import logger
from ..modeling.builders import check_resnet, find_resnet, twin
from ..pretrained import Weights
from .decide import starting_weights
from .request import UNDECIDED, load_config

#: Of this package's keys, those that work under any trainer, or that it fills in.
HEEDED = (
    "MODEL.TRANSFER.",
    "MODEL.WEIGHTS_",
    "DATASETS.CLASSES",
    "DATASETS.DIGEST",
    "DATASETS.KEYPOINTS",
)
UNHEEDED = ("LR_FACTOR", "ALTERNATE", "PENALTY", "FILTER_NORM")


def plan_start(cfg: CfgNode) -> tuple[CfgNode, Weights | None]:
    """The opened MODEL.WEIGHTS, and `cfg` with their preprocessing and our builder."""
    require_our_keys(cfg)
    request = load_config(cfg)
    check_resnet(request)
    weights = starting_weights(request)
    changes = {key: value for key, value in flatten(request) if key in UNDECIDED}
    changes |= {"MODEL.BACKBONE.NAME": twin(cfg.MODEL.BACKBONE.NAME)}
    changes |= {
        "MODEL.DEVICE": cfg.MODEL.DEVICE,
        "DATASETS.CLASSES": class_names(cfg.DATASETS.TRAIN),
    }
    planned = derived(cfg, changes)
    warn_of_ignored_keys(planned, heeded="MODEL.TRANSFER.FILTER_NORM")
    return planned, weights


def require_our_keys(cfg: CfgNode) -> None:
    if "TRANSFER" not in cfg.MODEL:
        raise UserError("Call add_repadapter_config(cfg) first, before merging your config file.")


def class_names(datasets: Any) -> list[str]:
    for name in datasets:
        metadata = MetadataCatalog.get(name)
        if not metadata.get("thing_classes") and name in DatasetCatalog:
            DatasetCatalog.get(name)  # register_coco_instances learns them only on loading.
        return list(metadata.get("thing_classes") or metadata.get("stuff_classes", []))
    return []


def config_of(model: Any, cfg: CfgNode | None, dataset: str | None) -> CfgNode:
    """The trainer's config with its class names or, under LazyConfig, what the model shows."""
    if cfg is None:
        first = find_resnet(model)[1].stages[-1][0]
        shown = {"MODEL.RESNETS.STRIDE_IN_1X1": first.conv1.stride != (1, 1)}
        shown["INPUT.FORMAT"] = getattr(model, "input_format", None) or "BGR"
        shown["MODEL.PIXEL_MEAN"] = model.pixel_mean.flatten().tolist()
        shown["MODEL.PIXEL_STD"] = model.pixel_std.flatten().tolist()
        counts = [part.num_classes for part in model.modules() if hasattr(part, "num_classes")]
        cfg = derived(default_config(), shown | {"MODEL.ROI_HEADS.NUM_CLASSES": [*counts, 0][0]})
    require_our_keys(cfg)
    datasets = [dataset] if dataset else cfg.DATASETS.TRAIN
    names = {"DATASETS.CLASSES": class_names(datasets) or list(map(str, range(class_count(cfg))))}
    if cfg.MODEL.KEYPOINT_ON and datasets:
        names["DATASETS.KEYPOINTS"] = list(
            MetadataCatalog.get(datasets[0]).get("keypoint_names", [])
        )
    return derived(cfg, names)


def warn_of_ignored_keys(cfg: CfgNode, heeded: str = "") -> None:
    """Once for a config and its copies."""
    stock, defaults = dict(flatten(get_cfg())), dict(flatten(default_config()))
    ours = [k for k, value in flatten(cfg) if k not in stock and value != defaults.get(k, value)]
    ignored = [
        k for k in ours if (k.endswith(UNHEEDED) or not k.startswith(HEEDED)) and k != heeded
    ]
    ignored += ["MODEL.TRANSFER.L2SP.WEIGHT"] * (cfg.MODEL.TRANSFER.METHOD == "l2sp")
    if ignored and not vars(cfg).get("warned"):
        logger.warning(
            f"Only `repadapter train` reads {', '.join(ignored)}; this trainer will not."
        )
    vars(cfg)["warned"] = True
