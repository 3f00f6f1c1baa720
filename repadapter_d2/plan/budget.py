"""Fit the image size and the schedule to the time that the user has."""

import bisect
import math
import time
from collections.abc import Callable
from typing import NamedTuple

from detectron2.data import DatasetCatalog
from detectron2.utils import comm

from ..data.fingerprint import Fingerprint
from ..logs import logger
from ..ranks import all_gather
from .recipe import FEWEST_STEPS, MOST_EPOCHS, Recipe

#: Even 15% over, this stays under 25 minutes.
DEFAULT_MINUTES = 21
#: Larger images pay only with more steps: about this many for each pixel of the short side.
STEPS_A_PIXEL = 5
#: The share of its minutes by which a run may be early or late before its length changes.
SLACK = 0.05


class Pace(NamedTuple):
    """In seconds."""

    step: float
    image: float
    building: float


class Deadline(NamedTuple):
    #: On the monotonic clock, give or take `slack` seconds.
    at: float
    slack: float
    most_steps: int
    #: For saving and for scoring: how many steps' time it takes, and its periods.
    stops: list[tuple[float, tuple[int, int]]]

    def length(self, done: int, pace: float, now: float) -> int:
        """The longest run that ends in time, from `done` steps on at `pace` seconds each."""

        def cost(length: int) -> float:
            return (
                length
                - done
                + sum(
                    each * (1 + multiples(periods, length - 1) - multiples(periods, done))
                    for each, periods in self.stops
                )
            )

        lengths = range(done + 1, self.most_steps + 1)
        return done + bisect.bisect(lengths, (self.at - now) / pace, key=cost)


def multiples(periods: tuple[int, int], end: int) -> int:
    """How many steps up to `end` are due by either period. One of 0 never is."""
    a, b, both = (end // period if period else 0 for period in (*periods, math.lcm(*periods)))
    return a + b - both


class Budget:
    def __init__(self, minutes: float | None, measure: Callable[[], Pace], started: float) -> None:
        """`measure` times the config as it stands."""
        self.minutes, self.fills = minutes or DEFAULT_MINUTES, minutes is not None
        self.measure, self.started = measure, started
        #: Set if time decides the number of steps.
        self.deadline: Deadline | None = None

    def seconds_left(self) -> float:
        """Slow downloads and checks take at most half of the time away from training."""
        spent = max(all_gather(time.monotonic() - self.started))
        return max(60 * self.minutes - spent, 30 * self.minutes)

    def plan_unaided(self, recipe: Recipe, data: Fingerprint) -> None:
        cfg = recipe.cfg
        size, wanted = recipe.sizes(data)
        recipe.choose_size(data, size)
        pace, measured = self.measure(), size
        timed = "SOLVER.MAX_ITER" not in recipe.given or not cfg.SOLVER.MAX_ITER
        timed &= self.fills or not {"SOLVER.EPOCHS", "SOLVER.MIN_ITER"} & {*recipe.given}

        def steps_at(size: int) -> float:
            # Much of a step does not grow with the pixels, so its time follows the side.
            return 0.9 * self.seconds_left() / (pace.step * size / measured)

        while size < wanted and (not timed or steps_at(size + 32) >= STEPS_A_PIXEL * (size + 32)):
            size += 32
        recipe.choose_size(data, size, f"; {wanted} px would leave too few steps" * (size < wanted))
        if not timed:
            recipe.reasons["Steps"] = "as you set them"
            recipe.choose_jitter(
                cfg.SOLVER.MAX_ITER * cfg.SOLVER.IMS_PER_BATCH / data.images or cfg.SOLVER.EPOCHS
            )
            return
        an_epoch = data.images / cfg.SOLVER.IMS_PER_BATCH
        most = float("inf") if self.fills else max(FEWEST_STEPS, MOST_EPOCHS * an_epoch)
        recipe.choose_jitter(min(most, steps_at(size)) / an_epoch)
        if size != measured or cfg.INPUT.SCALE_JITTER:
            pace = self.measure()
        self.schedule(recipe, pace, most)
        recipe.choose_jitter(cfg.SOLVER.MAX_ITER / an_epoch)  # Now by the steps as measured.

    def schedule(self, recipe: Recipe, pace: Pace, most: float = float("inf")) -> None:
        """Take the steps that fit beside the checkpoints and validations."""
        cfg, seconds = recipe.cfg, self.seconds_left() - 3 * pace.building
        images = sum(len(DatasetCatalog.get(name)) for name in cfg.DATASETS.TEST)
        scoring = images * pace.image / comm.get_world_size()
        saving = 4 * pace.building + cfg.TEST.PRECISE_BN.NUM_ITER * pace.step / 4
        stops = int(min(max(0.06 * seconds / (saving + scoring), 1), 10))
        steps = int(min(most, max(seconds - stops * (saving + scoring), seconds / 2) / pace.step))
        periods = dict.fromkeys(
            ["SOLVER.CHECKPOINT_PERIOD", "TEST.EVAL_PERIOD"], -(-steps // stops)
        )
        recipe.suggest({key: max(period, 1) for key, period in periods.items()})
        if saving + scoring > seconds / 2:
            logger.warning(f"Validating takes {scoring:.0f} s, so the run will exceed its minutes.")
        else:
            saves, scores = cfg.SOLVER.CHECKPOINT_PERIOD, cfg.TEST.EVAL_PERIOD
            costs = [(saving / pace.step, (saves, scores)), (scoring / pace.step, (scores, 0))]
            now, slack = time.monotonic(), SLACK * 60 * self.minutes
            at = now + self.seconds_left()
            self.deadline = Deadline(at, slack, int(min(most, 10**9)), costs)
            if periods.keys() & {*recipe.given}:
                steps = self.deadline.length(0, pace.step, at - seconds)
        if steps < 50:
            logger.warning(f"{self.minutes:g} minutes are too few to learn in. Raise --minutes.")
        cfg.SOLVER.MAX_ITER = steps = max(steps, 1)
        cfg.SOLVER.LENGTHS = []
        recipe.suggest({"SOLVER.WARMUP_ITERS": min(cfg.SOLVER.WARMUP_ITERS, steps // 10)})
        limit = (
            "enough for this much data"
            if steps == int(min(most, 1e18))
            else f"what {self.minutes:g} minutes allow"
        )
        recipe.reasons["Steps"] = f"{steps}, {limit} at a measured {pace.step:.2f} s a step"
