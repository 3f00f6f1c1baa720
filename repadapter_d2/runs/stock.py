"""A trained model in stock Detectron2's terms: what merged/ holds."""

from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode, get_cfg
from torch import Tensor

from ..config import as_builtins, derived, flatten
from ..methods import build_method
from ..modeling.builders import BATCH_NORMS, STOCK_BUILDERS, find_resnet
from ..pretrained.origin import RECORD_FORMAT, settings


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
    return {"format": RECORD_FORMAT, "classes": classes, "preprocessing": preprocessing}


def stock_settings(cfg: CfgNode, weights: Path | str = "") -> dict[str, Any]:
    """The stock keys that differ from Detectron2's defaults, so that every version reads them."""
    plain = {k: "FrozenBN" for k, v in flatten(cfg) if k.endswith(".NORM") and v in BATCH_NORMS}
    plain["MODEL.BACKBONE.NAME"] = STOCK_BUILDERS[cfg.MODEL.BACKBONE.NAME]
    plain |= {"MODEL.WEIGHTS": str(weights and Path(weights).absolute()), "MODEL.DEVICE": "cpu"}

    def changes(ours: dict[str, Any], stock: dict[str, Any]) -> dict[str, Any]:
        shared = {key: ours[key] for key in stock if key in ours and ours[key] != stock[key]}
        nested = {k: changes(v, stock[k]) if isinstance(v, dict) else v for k, v in shared.items()}
        return {key: value for key, value in nested.items() if value != {}}

    ours = as_builtins(derived(cfg, plain))
    deployed = {"MODEL": ours["MODEL"], "INPUT": ours["INPUT"]}
    deployed["TEST"] = {"DETECTIONS_PER_IMAGE": cfg.TEST.DETECTIONS_PER_IMAGE}
    return {**changes(deployed, as_builtins(get_cfg())), "VERSION": 2}
