"""From a request to a plan: the resolved config, the checked data and the opened weights."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.utils import comm

from .. import pretrained
from ..config import assign, default_config, derived, flatten, thawed
from ..data import prepare_data
from ..errors import UserError
from ..logs import logger, muted
from ..modeling.builders import twin
from ..runs.checkpoint import Checkpoint
from ..runs.folder import RunFolder
from ..runs.opening import PLAIN, Stored
from .machine import fit_to_data, fit_to_machine, scale_to_devices
from .ranges import check_ranges
from .request import UNDECIDED, given_keys, load_config
from .resuming import checkpoint_to_resume, compare_with_saved, inherit


@dataclass(frozen=True)
class Plan:
    #: Frozen. Its DATASETS name the checked data, which is in Detectron2's catalog.
    cfg: CfgNode
    #: What the model starts from: a checkpoint, or else weights, or else nothing.
    checkpoint: Checkpoint | None
    weights: pretrained.Weights | None
    augmentations: Sequence[Any] = ()


def plan_training(request: CfgNode, resume: bool, augmentations: Sequence[Any]) -> Plan:
    """`request` comes from `load_config`."""
    cfg, given = thawed(request), given_keys(request)
    check_ranges(cfg)
    resumed = checkpoint_to_resume(RunFolder(cfg.OUTPUT_DIR), resume)
    scale_to_devices(cfg)
    if resumed:
        saved = resumed.cfg.clone()
        before, now = saved.SOLVER.REFERENCE_WORLD_SIZE, comm.get_world_size()
        if before and (
            cfg.SOLVER.REFERENCE_WORLD_SIZE or "SOLVER.REFERENCE_WORLD_SIZE" not in given
        ):
            with muted():
                scale_to_devices(saved)
            resumed.step = round(resumed.step * before / now)  # Other devices count other steps.
        inherit(cfg, saved, given)
        scale_to_devices(cfg)  # Now only a check that the run's batch suits these devices.
    fit_to_machine(cfg)
    weights = None if resumed else starting_weights(cfg)
    fit_to_data(cfg, prepare_data(cfg))
    if resumed:
        compare_with_saved(cfg, resumed.cfg)
        if resumed.step > cfg.SOLVER.MAX_ITER:
            raise UserError(f"The run is at step {resumed.step}, past SOLVER.MAX_ITER.")
    if cfg.SEED < 0:
        cfg.SEED = comm.all_gather(secrets.randbits(31))[0]
    cfg.freeze()
    return Plan(cfg, resumed, weights, augmentations)


def starting_weights(cfg: CfgNode) -> pretrained.Weights | None:
    """Open MODEL.WEIGHTS, and set the preprocessing that it calls for."""
    weights = None
    if cfg.MODEL.WEIGHTS:
        weights = Stored(cfg.MODEL.WEIGHTS).weights(cfg)
        pretrained.check_trunk(weights, cfg)
    else:
        logger.warning("MODEL.WEIGHTS is empty, so the backbone starts at random.")
    pretrained.set_preprocessing(cfg, weights)
    return weights


def plan_scoring(request: CfgNode, source: str = "") -> Plan:
    """To score `source`, else the last checkpoint in OUTPUT_DIR, else MODEL.WEIGHTS."""
    cfg, given = thawed(request), given_keys(request)
    check_ranges(cfg)
    source = source or str(RunFolder(cfg.OUTPUT_DIR).last_checkpoint() or cfg.MODEL.WEIGHTS)
    if not source:
        raise UserError(f"Nothing to score: no checkpoint in {cfg.OUTPUT_DIR}, no MODEL.WEIGHTS.")
    stored = Stored(source)
    checkpoint = stored.model() if stored.is_checkpoint or stored.is_merged else None
    weights = None
    if checkpoint:
        # The weights dictate the backbone.
        fixed = ("MODEL.TRANSFER.", "MODEL.RESNETS.", "MODEL.BACKBONE.")
        kept = {key for key in given if not key.startswith(fixed)}
        inherit(cfg, checkpoint.cfg, kept)
    else:
        weights = stored.weights(cfg)
        if not weights.heads:
            raise UserError(f"{source} holds only a backbone. Score a checkpoint or a merged/.")
        for key, value in PLAIN.items():
            assign(cfg, key, value)
        cfg.DATASETS.CLASSES = weights.classes or cfg.DATASETS.CLASSES
        pretrained.set_preprocessing(cfg, weights)
    cfg.MODEL.WEIGHTS = source
    fit_to_machine(cfg)
    prepare_data(cfg, training=False)
    if checkpoint and stored.is_checkpoint:
        compare_with_saved(cfg, checkpoint.cfg, only=("MODEL.", "INPUT."))
    cfg.freeze()
    return Plan(cfg, checkpoint, weights)


def plan_recalibration(checkpoint: Checkpoint, data: CfgNode | None) -> CfgNode:
    """A run's config with its training data ready. `data` says where that is, if it has moved."""
    cfg = thawed(checkpoint.cfg)
    if data is not None and data.DIR and not Path(cfg.DATASETS.DIR).is_dir():
        cfg.DATASETS = thawed(data)
    cfg.SOLVER.IMS_PER_BATCH = (
        cfg.SOLVER.IMS_PER_BATCH // checkpoint.devices * comm.get_world_size()
    )
    prepare_data(cfg)
    cfg.freeze()
    return cfg


def another_trainers_config(file: str | Path) -> CfgNode:
    """As a stock `DefaultTrainer` read it, which takes no preprocessing from the weights."""
    cfg = load_config(file)
    now, defaults = dict(flatten(cfg)), dict(flatten(default_config()))
    changes = {key: defaults[key] for key in UNDECIDED if now[key] is None}
    changes["DATASETS.CLASSES"] = [str(index) for index in range(cfg.MODEL.ROI_HEADS.NUM_CLASSES)]
    return derived(cfg, changes | {"MODEL.BACKBONE.NAME": twin(cfg.MODEL.BACKBONE.NAME)})
