"""Fit a config to this machine's devices and to the size of the data."""

import math
from pathlib import Path

from detectron2.config import CfgNode
from detectron2.engine import DefaultTrainer
from detectron2.utils import comm

from ..errors import UserError
from ..logs import logger
from ..methods import build_method
from ..modeling.builders import STOCK_BUILDERS, check_resnet, twin
from ..modeling.detector import available


def fit_to_machine(cfg: CfgNode) -> None:
    """Choose the device and what depends on it, and refuse what this package cannot train."""
    model = cfg.MODEL
    model.DEVICE = available(model.DEVICE)
    model.BACKBONE.NAME = twin(model.BACKBONE.NAME)
    kind, builder = model.META_ARCHITECTURE, model.BACKBONE.NAME
    if kind not in ("GeneralizedRCNN", "RetinaNet") or model.LOAD_PROPOSALS:
        raise UserError(
            f"This trainer drives R-CNNs with an RPN, and RetinaNet: not MODEL.META_ARCHITECTURE "
            f"{kind}, nor MODEL.LOAD_PROPOSALS. Train it with Detectron2's own trainer and the "
            "hook repadapter_d2.MergeHook, as docs/detectron2.md shows."
        )
    if builder not in STOCK_BUILDERS:
        raise UserError(
            f"MODEL.BACKBONE.NAME is {builder}; use one of {', '.join(STOCK_BUILDERS)}."
        )
    if kind == "RetinaNet" and (model.MASK_ON or model.KEYPOINT_ON):
        raise UserError("RetinaNet finds only boxes: MODEL.MASK_ON and KEYPOINT_ON must be False.")
    check_resnet(cfg)
    build_method(cfg)
    cfg.OUTPUT_DIR = str(Path(cfg.OUTPUT_DIR).expanduser().absolute())


def scale_to_devices(cfg: CfgNode) -> None:
    """Apply SOLVER.REFERENCE_WORLD_SIZE: the same images a device, and a linearly scaled rate."""
    solver, devices = cfg.SOLVER, comm.get_world_size()
    reference = solver.REFERENCE_WORLD_SIZE or devices
    if solver.IMS_PER_BATCH % reference:
        advice = " Set SOLVER.REFERENCE_WORLD_SIZE 0 to take the solver's keys as they are typed."
        raise UserError(
            f"SOLVER.IMS_PER_BATCH {solver.IMS_PER_BATCH} cannot be shared by {reference} "
            f"device(s).{advice if solver.REFERENCE_WORLD_SIZE else ''}"
        )
    if solver.IMS_PER_BATCH // reference % solver.ACCUMULATE:
        raise UserError(
            f"SOLVER.ACCUMULATE {solver.ACCUMULATE} must divide each device's share of "
            f"SOLVER.IMS_PER_BATCH {solver.IMS_PER_BATCH}."
        )
    if reference != devices:
        cfg.update(DefaultTrainer.auto_scale_workers(cfg, devices))
        logger.info(
            f"The recipe is for {reference} device(s) and runs on {devices}: its rate, steps and "
            "periods are scaled (SOLVER.REFERENCE_WORLD_SIZE 0 turns this off)."
        )


def fit_to_data(cfg: CfgNode, images: int) -> None:
    """Fix the length of the schedule and of each recalibration."""
    solver = cfg.SOLVER
    steps_an_epoch = images / solver.IMS_PER_BATCH
    if solver.MAX_ITER == 0:
        solver.MAX_ITER = max(solver.MIN_ITER, math.ceil(solver.EPOCHS * steps_an_epoch))
    if solver.MAX_ITER < 1:
        raise UserError("SOLVER.MAX_ITER, or SOLVER.EPOCHS, must come to a step or more.")
    # fvcore's schedulers are undefined at the last step.
    solver.WARMUP_ITERS = min(solver.WARMUP_ITERS, solver.MAX_ITER - 1)
    precise = cfg.TEST.PRECISE_BN
    precise.NUM_ITER = min(precise.NUM_ITER, math.ceil(steps_an_epoch))
