"""Fit a config to this machine, and refuse a detector that this package cannot train."""

from pathlib import Path

from detectron2.config import CfgNode

from ..config.nodes import with_overrides
from ..methods.base import build_method
from ..utils.errors import UserError
from .builders import STOCK_BUILDERS, adapted_builder_name, check_resnet
from .detector import resolve_device


def for_this_machine(cfg: CfgNode) -> CfgNode:
    """Return the checked config with its device, our builder and an absolute OUTPUT_DIR."""
    settings = {
        "MODEL.DEVICE": resolve_device(cfg.MODEL.DEVICE),
        "MODEL.BACKBONE.NAME": adapted_builder_name(cfg.MODEL.BACKBONE.NAME),
        "OUTPUT_DIR": str(Path(cfg.OUTPUT_DIR).expanduser().absolute()),
    }
    cfg = with_overrides(cfg, settings)
    check_model(cfg)
    return cfg


def check_model(cfg: CfgNode) -> None:
    """Refuse a detector, backbone or transfer method that this trainer cannot train."""
    model = cfg.MODEL
    architecture, builder = model.META_ARCHITECTURE, model.BACKBONE.NAME
    if architecture not in ("GeneralizedRCNN", "RetinaNet") or model.LOAD_PROPOSALS:
        raise UserError(
            "This trainer supports R-CNNs with an RPN, and RetinaNet: not MODEL.META_ARCHITECTURE "
            f"{architecture}, nor MODEL.LOAD_PROPOSALS. Train it with Detectron2's own trainer "
            "and the hook repadapter_d2.MergeHook, as docs/detectron2.md shows."
        )
    if builder not in STOCK_BUILDERS:
        raise UserError(
            f"MODEL.BACKBONE.NAME is {builder}; use one of {', '.join(STOCK_BUILDERS)}."
        )
    if architecture == "RetinaNet" and (model.MASK_ON or model.KEYPOINT_ON):
        raise UserError("RetinaNet finds only boxes: MODEL.MASK_ON and KEYPOINT_ON must be False.")
    if cfg.SOLVER.FROZEN_ITERS and model.RESNETS.NORM != "FrozenBN":
        raise UserError("SOLVER.FROZEN_ITERS needs fixed statistics: MODEL.RESNETS.NORM FrozenBN.")
    check_resnet(cfg)
    build_method(cfg)
