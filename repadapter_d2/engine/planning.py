"""Fit a config to this machine, the data and the run being resumed, or refuse it."""

import logging
import math
from pathlib import Path
from typing import Any

import torch
import yaml
from detectron2.config import CfgNode
from detectron2.engine import DefaultTrainer
from detectron2.utils import comm

from ..config import default_config
from ..errors import UserError
from ..export.merged import HEAD_NORMS
from ..methods import build_method
from ..modeling.builders import STOCK_BUILDERS, check_resnet
from .configuration import FROM_WEIGHTS, assign, flatten

logger = logging.getLogger(__name__)

#: A resumed run is the same model, so keys that start like these may not change.
FIXED_ON_RESUME = (
    *FROM_WEIGHTS,
    *("MODEL.TRANSFER.", "MODEL.RESNETS.", "MODEL.BACKBONE.", "MODEL.FPN.", "MODEL.MASK_ON"),
    "SOLVER.OPTIMIZER",
)
#: These change nothing that is learned.
FREE_ON_RESUME = (
    *("OUTPUT_DIR", "MODEL.DEVICE", "MODEL.WEIGHTS", "MODEL.TRANSFER.REP_ADAPTER.FUSE"),
    *("SOLVER.CHECKPOINT_PERIOD", "SOLVER.KEEP_CHECKPOINTS", "TEST.EVAL_PERIOD"),
    "DATALOADER.NUM_WORKERS",
)


def fit_to_machine(cfg: CfgNode) -> None:
    """Choose the device and what depends on it, and refuse what this package cannot train."""
    model = cfg.MODEL
    model.DEVICE = model.DEVICE or ("cuda" if torch.cuda.is_available() else "cpu")
    if model.DEVICE != "cpu" and not (
        model.DEVICE.startswith("cuda") and torch.cuda.is_available()
    ):
        raise UserError(f"MODEL.DEVICE {model.DEVICE} is not available. Add MODEL.DEVICE cpu.")
    if model.DEVICE == "cpu":
        # PyTorch's SyncBatchNorm needs CUDA.
        for node in (model.RESNETS, *(model[part] for part in HEAD_NORMS)):
            if node.NORM in ("SyncBN", "nnSyncBN"):
                node.NORM = "naiveSyncBN_N"

    ours = {stock: name for name, stock in STOCK_BUILDERS.items()}
    model.BACKBONE.NAME = ours.get(model.BACKBONE.NAME, model.BACKBONE.NAME)
    if model.META_ARCHITECTURE != "GeneralizedRCNN" or model.BACKBONE.NAME not in STOCK_BUILDERS:
        raise UserError(
            f"This trainer drives Faster and Mask R-CNN on a ResNet, not {model.META_ARCHITECTURE} "
            f"on {model.BACKBONE.NAME} (MODEL.META_ARCHITECTURE, MODEL.BACKBONE.NAME)."
        )
    if model.KEYPOINT_ON or model.LOAD_PROPOSALS:
        raise UserError("MODEL.KEYPOINT_ON and MODEL.LOAD_PROPOSALS are not supported.")
    check_resnet(cfg)
    build_method(cfg)
    cfg.OUTPUT_DIR = str(Path(cfg.OUTPUT_DIR).expanduser().absolute())


def scale_to_devices(cfg: CfgNode) -> None:
    """Apply SOLVER.REFERENCE_WORLD_SIZE: the same images a device, and a linearly scaled rate."""
    solver, devices = cfg.SOLVER, comm.get_world_size()
    reference = solver.REFERENCE_WORLD_SIZE or devices
    if solver.IMS_PER_BATCH < 1 or solver.IMS_PER_BATCH % reference:
        advice = " Set SOLVER.REFERENCE_WORLD_SIZE 0 to take the solver's keys as they are typed."
        raise UserError(
            f"SOLVER.IMS_PER_BATCH {solver.IMS_PER_BATCH} cannot be shared by {reference} "
            f"device(s).{advice if solver.REFERENCE_WORLD_SIZE else ''}"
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
    if solver.MAX_ITER < 1 or not solver.BASE_LR > 0:
        raise UserError("SOLVER.MAX_ITER must come to 1 or more, and SOLVER.BASE_LR be above 0.")
    # fvcore's schedulers are undefined at the last step.
    solver.WARMUP_ITERS = min(solver.WARMUP_ITERS, solver.MAX_ITER - 1)
    precise = cfg.TEST.PRECISE_BN
    precise.NUM_ITER = min(precise.NUM_ITER, math.ceil(steps_an_epoch))


def inherit(cfg: CfgNode, saved: CfgNode) -> None:
    """Take from the run being resumed what its weights and data decided."""
    before, now = dict(flatten(saved)), dict(flatten(cfg))
    for key in FROM_WEIGHTS:
        if now[key] is None:
            assign(cfg, key, before[key])
    cfg.DATASETS.CLASSES = saved.DATASETS.CLASSES
    if not cfg.DATASETS.TRAIN and not cfg.DATASETS.DIR and not cfg.DATASETS.TRAIN_ANNOTATIONS:
        for key, default in default_config().DATASETS.items():
            if cfg.DATASETS[key] == default:
                cfg.DATASETS[key] = saved.DATASETS[key]


def compare_with_saved(cfg: CfgNode, saved: CfgNode, only: tuple[str, ...] = ("",)) -> None:
    """Refuse a change of model, and report other changes, among keys that start like `only`."""
    before, now = (dict(flatten(as_builtins(node))) for node in (saved, cfg))
    changed = {
        key: f"{key}: {before[key]!r} -> {value!r}"
        for key, value in now.items()
        if value != before[key] and key.startswith(only) and not key.startswith(FREE_ON_RESUME)
    }
    if refused := [text for key, text in changed.items() if key.startswith(FIXED_ON_RESUME)]:
        head = "The checkpoint is of another model. Use its run's config.yaml, or undo:"
        raise UserError("\n  ".join([head, *refused]))
    if changed:
        head = "The config differs from the run's, and the new values apply:"
        logger.warning("\n  ".join([head, *changed.values()]))


def as_builtins(cfg: CfgNode) -> dict[str, Any]:
    return yaml.safe_load(cfg.dump())
