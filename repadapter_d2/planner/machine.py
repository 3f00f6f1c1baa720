"""Fit a config to this machine's devices."""

from pathlib import Path

from detectron2.config import CfgNode
from detectron2.engine import DefaultTrainer
from detectron2.utils import comm

from ..methods.base import build_method
from ..modeling.builders import STOCK_BUILDERS, adapted_builder_name, check_resnet
from ..modeling.detector import resolve_device
from ..utils.errors import UserError
from ..utils.logs import logger


def apply_machine(cfg: CfgNode) -> None:
    """Set the device, our backbone builder and an absolute OUTPUT_DIR, and check the model."""
    cfg.MODEL.DEVICE = resolve_device(cfg.MODEL.DEVICE)
    cfg.MODEL.BACKBONE.NAME = adapted_builder_name(cfg.MODEL.BACKBONE.NAME)
    cfg.OUTPUT_DIR = str(Path(cfg.OUTPUT_DIR).expanduser().absolute())
    check_model(cfg)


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


def scale_to_devices(cfg: CfgNode) -> None:
    """Apply SOLVER.REFERENCE_WORLD_SIZE: keep the images per device, and scale the schedule."""
    solver, devices = cfg.SOLVER, comm.get_world_size()
    reference = solver.REFERENCE_WORLD_SIZE or devices
    if solver.IMS_PER_BATCH % reference:
        message = (
            f"SOLVER.IMS_PER_BATCH {solver.IMS_PER_BATCH} cannot be shared by {reference} "
            "device(s)."
        )
        if solver.REFERENCE_WORLD_SIZE:
            message += " Set SOLVER.REFERENCE_WORLD_SIZE 0 to use the solver's keys as typed."
        raise UserError(message)
    if solver.IMS_PER_BATCH // reference % solver.ACCUMULATE:
        raise UserError(
            f"SOLVER.ACCUMULATE {solver.ACCUMULATE} must divide each device's part of "
            f"SOLVER.IMS_PER_BATCH {solver.IMS_PER_BATCH}."
        )
    if reference != devices:
        cfg.update(DefaultTrainer.auto_scale_workers(cfg, devices))
        logger.info(
            f"The config is for {reference} device(s) and runs on {devices}, so its batch size, "
            "learning rate and steps are scaled (SOLVER.REFERENCE_WORLD_SIZE 0 turns this off)."
        )
