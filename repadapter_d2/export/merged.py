"""The merged/ folder: a detector that stock Detectron2 builds and loads by itself."""

import copy
import logging
import shutil
from pathlib import Path
from typing import Any

import torch
import yaml
from detectron2.config import CfgNode, get_cfg
from detectron2.modeling import build_model
from torch import Tensor

from ..errors import UserError
from ..files import serialised, write_atomically, write_json
from ..methods import build_method
from ..modeling.builders import BATCH_NORMS, STOCK_BUILDERS, find_resnet

logger = logging.getLogger(__name__)

FORMAT = 1
TOLERANCE = 1e-4
HEAD_NORMS = ("FPN", "ROI_BOX_HEAD", "ROI_MASK_HEAD")


def write_merged(model: Any, cfg: CfgNode, image: Tensor, folder: Path) -> float:
    """Merge a model that is on the CPU, verify the result, and return its relative error."""
    content = merged_file(model, cfg)
    config = yaml.safe_dump(stock_settings(cfg, folder / "model.pth"), default_flow_style=None)
    error = verify(
        model, stock_detector(stock_config(yaml.safe_load(config)), content["model"]), image
    )

    # A new folder appears whole. In a run's own, only the weights change, in one rename.
    target = folder if folder.exists() else folder.with_name(f".{folder.name}.partial")
    try:
        write_atomically(target / "config.yaml", config)
        write_json(target / "classes.json", cfg.DATASETS.CLASSES)
        write_atomically(target / "model.pth", serialised(content))
        if target != folder:
            target.rename(folder)
    finally:
        if target != folder:
            shutil.rmtree(target, ignore_errors=True)
    return error


def merged_file(model: Any, cfg: CfgNode) -> dict[str, Any]:
    """The content of model.pth."""
    path, resnet = find_resnet(model)
    state = {f"{path}.{key}": value for key, value in build_method(cfg).merge(resnet).items()}
    for key, value in model.state_dict().items():
        if not key.startswith(f"{path}.") and not key.endswith("num_batches_tracked"):
            state[key] = value
    layout = torch.contiguous_format
    state = {k: v.to(torch.float32, copy=True, memory_format=layout) for k, v in state.items()}
    return {"model": state, "repadapter": record(cfg)}


def record(cfg: CfgNode) -> dict[str, Any]:
    """What the weights alone do not say."""
    preprocessing = {
        "format": cfg.INPUT.FORMAT,
        "mean": list(cfg.MODEL.PIXEL_MEAN),
        "std": list(cfg.MODEL.PIXEL_STD),
        "stride_in_1x1": cfg.MODEL.RESNETS.STRIDE_IN_1X1,
    }
    return {"format": FORMAT, "classes": list(cfg.DATASETS.CLASSES), "preprocessing": preprocessing}


def stock_settings(cfg: CfgNode, weights: Path | str = "") -> dict[str, Any]:
    """The stock keys that differ from Detectron2's defaults, so that every version reads them."""
    cfg = cfg.clone()
    model = cfg.MODEL
    model.WEIGHTS = weights and str(Path(weights).absolute())
    model.BACKBONE.NAME = STOCK_BUILDERS[model.BACKBONE.NAME]
    model.RESNETS.NORM = "FrozenBN"
    for part in HEAD_NORMS:
        if model[part].NORM in BATCH_NORMS:
            model[part].NORM = "FrozenBN"
    cfg.TEST = CfgNode({"DETECTIONS_PER_IMAGE": cfg.TEST.DETECTIONS_PER_IMAGE})

    def changes(ours: dict[str, Any], stock: dict[str, Any]) -> dict[str, Any]:
        shared = {key: ours[key] for key in stock if key in ours and ours[key] != stock[key]}
        nested = {k: changes(v, stock[k]) if isinstance(v, dict) else v for k, v in shared.items()}
        return {key: value for key, value in nested.items() if value != {}}

    ours, stock = (yaml.safe_load(node.dump()) for node in (cfg, get_cfg()))
    settings = changes({key: ours[key] for key in ("MODEL", "INPUT", "TEST")}, stock)
    return {**settings, "VERSION": 2}


def stock_config(settings: dict[str, Any]) -> CfgNode:
    cfg = get_cfg()
    cfg.merge_from_other_cfg(CfgNode(settings))
    return cfg


def stock_detector(cfg: CfgNode, state: dict[str, Tensor]) -> Any:
    """Detectron2's own model, strictly loaded."""
    model = build_model(cfg)
    model.load_state_dict(state)
    return model.eval()


@torch.no_grad()
def verify(model: Any, stock: Any, image: Tensor) -> float:
    """The largest relative error of any feature map on `image`."""
    ours, theirs = (m.preprocess_image([{"image": image}]).tensor for m in (model, stock))
    return checked_error(stock.backbone(theirs), model.backbone, ours)


def checked_error(exported: dict[str, Tensor], trained: Any, x: Tensor) -> float:
    """The largest relative error of `exported` against `trained(x)`, if rounding explains it."""
    expected = trained(x)
    error = relative_error(exported, expected)
    if not error <= TOLERANCE:
        # A barely trained network can amplify float32 rounding this far by itself.
        rounding = relative_error(expected, copy.deepcopy(trained).double()(x.double()))
        if not error <= 10 * rounding:
            raise UserError(
                f"The merged model's features differ from the trained model's by {error:.1e} "
                f"(relative; the limit is {TOLERANCE}), so it was not written."
            )
        logger.warning(f"Float32 rounding alone moves this model's features by {rounding:.1e}.")
    return error


def relative_error(actual: dict[str, Tensor], expected: dict[str, Tensor]) -> float:
    pairs = ((value.double(), expected[name].double()) for name, value in actual.items())
    return float(torch.stack([(a - b).norm() / b.norm().clamp(min=1e-30) for a, b in pairs]).max())
