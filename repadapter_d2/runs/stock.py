"""A trained model in stock Detectron2's terms: what merged/ holds."""

from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode, get_cfg
from torch import Tensor

from ..config import as_builtins, default_config, derived, flatten
from ..methods import build_method
from ..modeling.builders import BATCH_NORMS, STOCK_BUILDERS, find_resnet
from ..pretrained.origin import RECORD_FORMAT, settings

#: What a record holds only where it applies, and the key that it comes from.
OPTIONAL = {"keypoints": "DATASETS.KEYPOINTS", "pixel_range": "INPUT.PIXEL_RANGE"}
OPTIONAL |= {"tile": "INPUT.TILE", "threshold": "TEST.THRESHOLD"}


def merged_state(model: Any, cfg: CfgNode) -> dict[str, Tensor]:
    """The stock model's state dict, with the ResNet folded in float64."""
    path, resnet = find_resnet(model)
    state = {f"{path}.{key}": value for key, value in build_method(cfg).merge(resnet).items()}
    for key, value in model.state_dict().items():
        if not key.startswith(f"{path}.") and not key.endswith("num_batches_tracked"):
            state[key] = value
    return state


def merged_file(model: Any, cfg: CfgNode) -> dict[str, Any]:
    """The content of model.pth."""
    return {"model": as_float32(merged_state(model, cfg)), "repadapter": record(cfg)}


def as_float32(state: dict[str, Tensor]) -> dict[str, Tensor]:
    layout = torch.contiguous_format
    return {
        k: v.to("cpu", torch.float32, copy=True, memory_format=layout) for k, v in state.items()
    }


def record(cfg: CfgNode) -> dict[str, Any]:
    """What the weights alone do not say."""
    classes, preprocessing = list(cfg.DATASETS.CLASSES), settings(as_builtins(cfg))
    about = {"format": RECORD_FORMAT, "classes": classes, "preprocessing": preprocessing}
    values = dict(flatten(as_builtins(cfg)))
    return about | {name: values[key] for name, key in OPTIONAL.items() if values[key]}


def stock_settings(cfg: CfgNode, weights: Path | str = "") -> dict[str, Any]:
    """The stock keys that differ from Detectron2's defaults, so that every version reads them.

    Another project's keys stay too.
    """
    plain = {k: "FrozenBN" for k, v in flatten(cfg) if k.endswith(".NORM") and v in BATCH_NORMS}
    plain.pop("MODEL.RETINANET.NORM", None)  # Its BN has statistics for each level.
    builder = cfg.MODEL.BACKBONE.NAME
    plain["MODEL.BACKBONE.NAME"] = STOCK_BUILDERS.get(builder, builder)
    plain |= {"MODEL.WEIGHTS": str(weights and Path(weights).absolute()), "MODEL.DEVICE": "cpu"}

    stock, ours = dict(flatten(as_builtins(get_cfg()))), dict(flatten(default_config()))
    kept = {"VERSION": 2}
    for key, value in flatten(as_builtins(derived(cfg, plain))):
        differs = value != stock[key] if key in stock else key not in ours
        if differs and key.startswith(("MODEL.", "INPUT.", "TEST.DETECTIONS_", "TEST.KEYPOINT_")):
            kept[key] = value
    return as_builtins(derived(CfgNode(), kept))
