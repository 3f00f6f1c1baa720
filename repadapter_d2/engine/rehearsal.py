"""Try a plan out before anything is written: a training step and a prediction."""

import copy
import dataclasses
import math
import statistics
import time
import traceback
from typing import Any

from detectron2.data import DatasetCatalog
from detectron2.utils import comm
from detectron2.utils.events import EventStorage

from ..config import default_config, derived, flatten
from ..errors import Diverged, UserError
from ..evaluation import build_evaluator
from ..evaluation.spotting import Spotter
from ..evaluation.tiles import starts
from ..logs import muted
from ..plan.budget import Pace
from ..plan.decide import Plan
from ..ranks import all_gather
from .loop import Trainer

#: Checked by the time of a trial, or without a part in it.
INNOCENT = ("DATASETS.", "OUTPUT_DIR", "MODEL.WEIGHTS", "MODEL.DEVICE", "SEED", "SOLVER.MAX_ITER")


def timed(plan: Plan, given: dict[str, Any]) -> Pace:
    """The slowest rank's pace."""
    # A trained RPN gives more positives, which cost the mask head's time. A lower bar does too.
    model = plan.cfg.MODEL
    if model.MASK_ON and list(model.ROI_HEADS.IOU_THRESHOLDS) == [0.5]:
        eager = {
            "MODEL.ROI_HEADS.IOU_THRESHOLDS": [0.25],
            "MODEL.ROI_BOX_CASCADE_HEAD.IOUS": (0.25, *model.ROI_BOX_CASCADE_HEAD.IOUS[1:]),
        }
        plan = dataclasses.replace(plan, cfg=derived(plan.cfg, eager))
    steps = 24 if plan.cfg.INPUT.SCALE_JITTER else 12  # Each new shape is slow once.
    return Pace(*map(max, zip(*all_gather(rehearse(plan, given, steps)), strict=True)))


def rehearse(plan: Plan, given: dict[str, Any], steps: int = 1) -> Pace:
    """A failure that undoing the user's keys cures is a mistake. Any other is a bug."""
    try:
        return trial(plan, {}, steps)
    except Exception as error:
        if isinstance(error, UserError) and not isinstance(error, Diverged):
            raise
        now, defaults = dict(flatten(plan.cfg)), dict(flatten(default_config()))
        undone = {k: defaults.get(k) if v is None else v for k, v in reversed(given.items())}
        undone = {k: v for k, v in undone.items() if v != now[k] and not k.startswith(INNOCENT)}
        cause, trace = f"{type(error).__name__}: {error}", traceback.format_exc()
        # A switch can cure a fault too, by leaving its part out. So keys that the error names lead.
        likely = sorted(undone, key=lambda key: -evidence(key, now[key], cause, trace))
        if comm.get_world_size() > 1:  # Other ranks may be waiting in the step, so no second try.
            if not likely or evidence(likely[0], now[likely[0]], cause, trace) < 4:
                raise
            raise UserError(f"A trial step fails, it seems for {likely[0]}. {cause}") from error
        for keys in [*([key] for key in likely), [k for k in likely if ".RESNETS." not in k]]:
            try:
                trial(plan, {key: undone[key] for key in keys})
            except Exception:
                continue
            values = ", ".join(f"{key} {now[key]!r}" for key in keys)
            raise UserError(f"A trial step fails with {values}. {cause[:500]}") from error
        raise


def evidence(key: str, value: Any, cause: str, trace: str) -> int:
    named = isinstance(value, str) and value and value in cause
    return 4 * bool(named) + 2 * (key.rpartition(".")[2].lower() in trace.lower()) - (value is True)


@muted()
def trial(plan: Plan, changes: dict[str, Any], steps: int = 1) -> Pace:
    cfg = derived(plan.cfg, changes | {"DATALOADER.NUM_WORKERS": 0, "TEST.PRECISE_BN.NUM_ITER": 1})
    started = time.perf_counter()
    # The optimizer would share its moments with the checkpoint.
    trainer = Trainer(dataclasses.replace(plan, cfg=cfg, checkpoint=copy.deepcopy(plan.checkpoint)))
    building = time.perf_counter() - started
    with trainer.data.stream("training") as trainer.batches, EventStorage() as trainer.storage:
        for step in range(steps):
            trainer.run_step()
            # Slow steps need few samples, and would use up the time that they are to measure.
            if step >= 3 and max(all_gather(time.perf_counter() - started)) > 30:
                break
    # Workers hide the loading from a GPU. On a CPU they take their time from training.
    hidden = cfg.MODEL.DEVICE != "cpu" and plan.cfg.DATALOADER.NUM_WORKERS > 0
    whole, data = (trainer.storage.history(name).values() for name in ("time", "data_time"))
    seconds = [a[0] - hidden * b[0] for a, b in zip(whole, data, strict=True)]

    spot = Spotter(trainer.model.eval(), cfg)
    tests = [(build_evaluator(cfg, name), DatasetCatalog.get(name)) for name in cfg.DATASETS.TEST]
    times = []
    for evaluator, records in tests or [(None, trainer.data.records)]:
        for record in (records[index] for index in range(min(steps, 3, len(records)))):
            pixels, tile = spot.mapper.read(record), cfg.INPUT.TILE
            tiles = (
                math.prod(len(starts(length, tile)) for length in pixels.shape[:2]) if tile else 1
            )
            started = time.perf_counter()
            found = spot(pixels[: tile or None, : tile or None])
            if evaluator and not tile:
                evaluator.process([record], [{"instances": found}])
            times.append((time.perf_counter() - started) * tiles)
    # The first steps are slow, while memory is claimed and kernels are chosen.
    return Pace(statistics.mean(seconds[len(seconds) // 3 :]), statistics.median(times), building)
