"""Fix the number of steps, and the keys that depend on it."""

import math

from detectron2.config import CfgNode

from ..config.load import UserConfig
from ..utils.errors import UserError


def apply_schedule(cfg: CfgNode, user: UserConfig, images: int, is_timed: bool = False) -> None:
    """Turn epochs into MAX_ITER if that is 0, and fit warm-up, step decay and PreciseBN to it.

    Args:
        images: the number of training images.
        is_timed: the time budget has just chosen MAX_ITER.
    """
    solver = cfg.SOLVER
    steps_per_epoch = images / solver.IMS_PER_BATCH
    from_epochs = solver.MAX_ITER == 0
    if from_epochs:
        solver.MAX_ITER = max(solver.MIN_ITER, math.ceil(solver.EPOCHS * steps_per_epoch))
    if solver.MAX_ITER < 1:
        raise UserError("SOLVER.MAX_ITER, or SOLVER.EPOCHS, must come to a step or more.")

    # The config's warm-up and decay were written for another length than the user's.
    if is_timed or (from_epochs and "SOLVER.EPOCHS" in user.overridden_keys):
        if user.lr_decay_fractions:
            milestones = {round(each * solver.MAX_ITER) for each in user.lr_decay_fractions}
            solver.STEPS = tuple(sorted(step for step in milestones if 0 < step < solver.MAX_ITER))
        if "SOLVER.WARMUP_ITERS" not in user.overridden_keys:
            solver.WARMUP_ITERS = min(solver.WARMUP_ITERS, solver.MAX_ITER // 10)
    # fvcore's schedulers are undefined at the last step.
    solver.WARMUP_ITERS = min(solver.WARMUP_ITERS, solver.MAX_ITER - 1)
    precise_bn = cfg.TEST.PRECISE_BN
    precise_bn.NUM_ITER = min(precise_bn.NUM_ITER, math.ceil(steps_per_epoch))
