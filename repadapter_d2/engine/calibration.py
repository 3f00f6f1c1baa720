"""Recalibrating BN statistics before a model is scored or merged."""

from collections.abc import Iterator
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.utils import comm
from detectron2.utils.events import EventStorage
from fvcore.nn.precise_bn import get_bn_modules, update_bn_stats

from ..data.batches import Batches
from ..layers.norms import pool_moments
from ..logs import logger
from ..modeling.detector import backbone_input
from ..plan.afterwards import plan_recalibration
from ..runs.checkpoint import Checkpoint


@torch.no_grad()
def recalibrate(model: Any, batches: Iterator[list[dict]], steps: int) -> None:
    """Re-estimate every batch statistic on `steps` batches a rank, and pool them over ranks.

    With no steps the running averages are only pooled.
    """
    norms = get_bn_modules(model)
    if norms and steps > 0:
        if len(get_bn_modules(model.backbone)) == len(norms):
            images = (backbone_input(model, [x["image"] for x in batch]) for batch in batches)
            update_bn_stats(model.backbone, images, steps)
        else:
            with EventStorage():  # The heads' own metrics stay out of the run's.
                update_bn_stats(model, batches, steps)
    if comm.get_world_size() > 1:
        for norm in norms:
            mean, var, _ = pool_moments(norm.running_mean, norm.running_var, 1)
            norm.running_mean.copy_(mean)
            norm.running_var.copy_(var)


def recalibrate_at(step: int, model: Any, batches: Batches, precise: CfgNode) -> None:
    """From a stream of its own, so that checkpoints leave the order of training alone."""
    if get_bn_modules(model):
        with batches.stream(f"calibration {step}") as stream:
            recalibrate(model, stream, precise.NUM_ITER * precise.ENABLED)


def calibrated(checkpoint: Checkpoint, device: str | None = None, data: Any = None) -> Checkpoint:
    """Recalibrate, in memory, a checkpoint that an interrupted run saved in haste."""
    precise = checkpoint.cfg.TEST.PRECISE_BN
    if not checkpoint.calibrated and precise.ENABLED:
        logger.info("Recalibrating the interrupted run's statistics on its training data.")
        batches = Batches(plan_recalibration(checkpoint, data))
        model, _ = checkpoint.detector(device)
        recalibrate_at(checkpoint.step, model.train(), batches, precise)
        checkpoint.model = model.state_dict()
    return checkpoint
