"""Try a plan before anything is written: a few training steps and predictions."""

import copy
import dataclasses
import math
import statistics
import time
from collections.abc import Collection

import numpy as np
import torch
from detectron2.data import DatasetCatalog
from detectron2.utils import comm
from detectron2.utils.events import EventStorage

from ..config.defaults import default_values
from ..config.nodes import flatten, with_overrides
from ..evaluation.evaluate import build_evaluator
from ..planner.cost import Timings, timing_key
from ..planner.plan import Plan
from ..predict.model import InferenceModel
from ..standalone.tiling import tile_starts
from ..utils.comm import all_gather
from ..utils.errors import Diverged, UserError
from ..utils.logs import suppress_logs
from .memory import out_of_memory_before_training, with_more_positives
from .trainer import Trainer

#: Keys that start like these are checked before a dry run, so they cannot be why it fails.
CHECKED_PREFIXES = ("DATASETS.", "OUTPUT_DIR", "MODEL.WEIGHTS", "MODEL.DEVICE", "SEED")
#: Measuring the speed stops early after this long.
MAX_MEASURING_SECONDS = 30


def measure_speed(plan: Plan, overridden_keys: Collection[str]) -> Timings:
    """Time a few steps and predictions. Return the timings of the slowest rank."""
    plan = dataclasses.replace(plan, cfg=with_more_positives(plan.cfg))
    images = 48 if timing_key(plan.cfg).jitter else 24  # Each new input shape is slow once.
    steps = max(images // min(plan.cfg.SOLVER.IMS_PER_BATCH // comm.get_world_size(), 4), 6)
    of_each_rank = all_gather(dry_run(plan, overridden_keys, steps))
    return Timings(*map(max, zip(*of_each_rank, strict=True)))


def dry_run(plan: Plan, overridden_keys: Collection[str], steps: int = 1) -> Timings:
    """Run training steps and predictions, and report a bad config value as a UserError."""
    try:
        return run_steps(plan, steps)
    except torch.OutOfMemoryError as error:
        raise out_of_memory_before_training(plan.cfg) from error
    except Exception as error:
        if isinstance(error, UserError) and not isinstance(error, Diverged):
            raise
        defaults = default_values()
        settings = [
            f"{key} {value!r}"
            for key, value in flatten(plan.cfg)
            if key in overridden_keys and value != defaults.get(key)
            if not key.startswith(CHECKED_PREFIXES)
        ]
        if not settings:
            raise
        raise UserError(
            f"A dry run of one training step failed. {type(error).__name__}: {str(error)[:500]}\n"
            f"Check the keys that you set: {', '.join(settings)}"
        ) from error


@suppress_logs()
def run_steps(plan: Plan, steps: int) -> Timings:
    """Build a trainer that is then discarded, and time its steps and predictions."""
    cfg = with_overrides(plan.cfg, {"DATALOADER.NUM_WORKERS": 0, "TEST.PRECISE_BN.NUM_ITER": 1})
    started = time.perf_counter()
    # A copy, since the optimizer would change the checkpoint's momentum in place.
    dry_run_plan = dataclasses.replace(plan, cfg=cfg, checkpoint=copy.deepcopy(plan.checkpoint))
    trainer = Trainer(dry_run_plan, scale_loss=False)
    setup_seconds = time.perf_counter() - started
    feature_seconds = [0.0]  # The time spent on cached features so far, after each step.
    with trainer.data.stream("training") as trainer.batches, EventStorage() as trainer.storage:
        for step in range(steps):
            trainer.run_step()
            frozen = trainer.frozen_backbone
            feature_seconds.append(frozen.seconds if frozen else 0.0)
            if step >= 3 and max(all_gather(time.perf_counter() - started)) > MAX_MEASURING_SECONDS:
                break

    seconds = [value for value, _ in trainer.storage.history("time").values()]
    seconds = list(np.subtract(seconds, np.diff(feature_seconds)))
    if cfg.MODEL.DEVICE != "cpu" and plan.cfg.DATALOADER.NUM_WORKERS > 0:
        # Workers will load while the GPU computes. On a CPU they take their time from training.
        workers = plan.cfg.DATALOADER.NUM_WORKERS
        loading = [value for value, _ in trainer.storage.history("data_time").values()]
        seconds = [
            max(whole - load, load / workers) for whole, load in zip(seconds, loading, strict=True)
        ]
    # The first steps are slow, while memory is allocated and kernels are chosen.
    step_seconds = float(statistics.mean(seconds[len(seconds) // 3 :]))
    timings = Timings(step_seconds, time_predictions(trainer, min(steps, 3)), setup_seconds)
    if frozen and frozen.computed:
        return timings._replace(
            features=frozen.seconds / frozen.computed, feature_bytes=frozen.bytes / frozen.computed
        )
    return timings


def time_predictions(trainer: Trainer, images: int) -> float:
    """Predict and score up to `images` of each dataset. Return the median seconds for one."""
    cfg, tile = trainer.cfg, trainer.cfg.INPUT.TILE
    model = InferenceModel(trainer.model.eval(), cfg)
    datasets = [
        (DatasetCatalog.get(name), build_evaluator(cfg, name)) for name in cfg.DATASETS.TEST
    ]
    seconds = []
    for records, evaluator in datasets or [(trainer.data.records, None)]:
        for index in range(min(images, len(records))):
            pixels, tiles = model.mapper.read(records[index]), 1
            if tile:  # One tile stands for all.
                tiles = math.prod(len(tile_starts(length, tile)) for length in pixels.shape[:2])
                pixels = pixels[:tile, :tile]
            started = time.perf_counter()
            instances = model(pixels)
            if evaluator and not tile:
                evaluator.process([records[index]], [{"instances": instances}])
            seconds.append((time.perf_counter() - started) * tiles)
    return statistics.median(seconds)
