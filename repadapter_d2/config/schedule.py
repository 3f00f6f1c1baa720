"""A run's number of steps, and the keys that depend on it."""

import math
from typing import Any

from detectron2.config import CfgNode

from ..utils.errors import UserError
from .load import UserConfig
from .nodes import with_overrides


def configured_steps(cfg: CfgNode, images: int) -> int:
    """Return MAX_ITER or, if that is 0, the steps that EPOCHS over this many images take."""
    solver = cfg.SOLVER
    steps_per_epoch = images / solver.IMS_PER_BATCH
    return solver.MAX_ITER or max(solver.MIN_ITER, math.ceil(solver.EPOCHS * steps_per_epoch))


def with_length(cfg: CfgNode, user: UserConfig, images: int, timed_steps: int = 0) -> CfgNode:
    """Return the config with its MAX_ITER, and with warm-up, step decay and PreciseBN to fit.

    Args:
        images: the number of training images.
        timed_steps: what a time budget allows, in place of the config's own length.
    """
    solver, steps = cfg.SOLVER, timed_steps or configured_steps(cfg, images)
    if steps < 1:
        raise UserError("SOLVER.MAX_ITER, or SOLVER.EPOCHS, must come to a step or more.")
    settings: dict[str, Any] = {"SOLVER.MAX_ITER": steps}
    # fvcore's schedulers are undefined at the last step.
    longest_warmup = steps - 1

    # The config's warm-up and decay were written for another length than the user's.
    if timed_steps or (not solver.MAX_ITER and "SOLVER.EPOCHS" in user.overridden_keys):
        if user.lr_decay_fractions:
            milestones = {round(each * steps) for each in user.lr_decay_fractions}
            settings["SOLVER.STEPS"] = tuple(sorted(x for x in milestones if 0 < x < steps))
        if "SOLVER.WARMUP_ITERS" not in user.overridden_keys:
            longest_warmup = steps // 10
    settings["SOLVER.WARMUP_ITERS"] = min(solver.WARMUP_ITERS, longest_warmup)
    batches = math.ceil(images / solver.IMS_PER_BATCH)
    settings["TEST.PRECISE_BN.NUM_ITER"] = min(cfg.TEST.PRECISE_BN.NUM_ITER, batches)
    return with_overrides(cfg, settings)
