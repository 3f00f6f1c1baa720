"""Work out how many steps fit into the time that the user has."""

import bisect
import dataclasses
import math
import time
from collections.abc import Callable
from typing import NamedTuple

from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog
from detectron2.utils import comm

from ..config.load import UserConfig
from ..config.nodes import with_overrides
from ..utils.comm import all_gather
from ..utils.logs import logger
from .cost import TimingKey, Timings, TrainingCost, timing_key

#: Even 15% over, this stays under 25 minutes.
DEFAULT_MINUTES = 21
#: Without --minutes, a run ends after this many epochs, but not before this many steps.
MAX_EPOCHS, MIN_STEPS = 80, 1000
#: The fraction of its time by which a run may be early or late before its length is changed.
TOLERANCE = 0.05
#: The fraction of the time that checkpoints and validations may take, and their largest number.
CHECKPOINT_TIME_FRACTION, MAX_CHECKPOINTS = 0.06, 10
NO_STEP_LIMIT = 10**9


class PeriodicCost(NamedTuple):
    """Work that is done at the last step, and at every multiple of either period."""

    seconds: float
    periods: tuple[int, int]

    def between(self, done: int, length: int) -> float:
        """Return its total time after step `done`, in a run of `length` steps."""
        times = count_multiples(self.periods, length - 1) - count_multiples(self.periods, done)
        return self.seconds * (times + 1)


class Deadline(NamedTuple):
    #: On the monotonic clock, give or take `tolerance` seconds.
    at: float
    tolerance: float
    max_steps: int
    training: TrainingCost
    pauses: list[PeriodicCost]

    def slowdown(self, done: int, recent_seconds: list[float]) -> float:
        """Return the time that the last of `done` steps took, over the time planned for them."""
        planned = self.training.seconds(done) - self.training.seconds(done - len(recent_seconds))
        return sum(recent_seconds) / planned

    def seconds_left(self, done: int, length: int, slowdown: float) -> float:
        """Return the time from step `done` to the end of a run of `length` steps."""
        steps = self.training.seconds(length) - self.training.seconds(done)
        return slowdown * (steps + sum(each.between(done, length) for each in self.pauses))

    def longest_run(self, done: int, slowdown: float, now: float) -> int:
        """Return the largest MAX_ITER that ends in time, when `done` steps are done at `now`."""
        lengths = range(done + 1, self.max_steps + 1)
        return done + bisect.bisect(
            lengths, self.at - now, key=lambda length: self.seconds_left(done, length, slowdown)
        )


class Schedule(NamedTuple):
    steps: int
    #: For checkpoints and validation.
    period: int
    #: None if validation alone takes too long for the run to end in time.
    deadline: Deadline | None
    reason: str


def count_multiples(periods: tuple[int, int], end: int) -> int:
    """Count the steps up to `end` that are a multiple of either period. A period of 0 has none."""
    first, second, both = (
        end // period if period else 0 for period in (*periods, math.lcm(*periods))
    )
    return first + second - both


def time_decides_length(user: UserConfig) -> bool:
    """Return whether the user gave --minutes, or neither a config file nor a length."""
    if user.minutes:
        return True
    sets_steps = "SOLVER.MAX_ITER" in user.overridden_keys and user.cfg.SOLVER.MAX_ITER > 0
    sets_epochs = {"SOLVER.EPOCHS", "SOLVER.MIN_ITER"} & user.overridden_keys
    return not (user.has_config_file or sets_steps or sets_epochs)


class TimeBudget:
    """The time for a run, and the measured speed of the config that is being planned.

    Args:
        cfg: read as it stands at each call, and never changed.
        images: the number of training images.
        minutes: all of which are used. With None, a small dataset ends before DEFAULT_MINUTES.
        started: when planning began, on the monotonic clock.
        measure: times a few steps of a config.
    """

    def __init__(
        self,
        cfg: CfgNode,
        images: int,
        minutes: float | None,
        started: float,
        measure: Callable[[CfgNode], Timings],
    ) -> None:
        self.cfg, self.images, self.started, self.measure = cfg, images, started, measure
        self.minutes, self.uses_all_time = minutes or DEFAULT_MINUTES, minutes is not None
        self.measured: dict[TimingKey, Timings] = {}

    def seconds_left(self) -> float:
        """Return the time for training. Downloads and checks take at most half of it away."""
        spent = max(all_gather(time.monotonic() - self.started))
        return max(60 * self.minutes - spent, 30 * self.minutes)

    def timings(self) -> Timings:
        """Return the speed of the config as it stands, and measure it if that is not yet known."""
        key = timing_key(self.cfg)
        if key not in self.measured:
            self.measured[key] = self.measure(with_overrides(self.cfg, {"SOLVER.MAX_ITER": 10**6}))
        return self.measured[key]

    def estimate_steps(self, size: int, with_flips: bool = True) -> int:
        """Estimate how many steps fit at a short side of `size`, from the first measurement."""
        if not self.measured:
            self.timings()
        key, timings = next(iter(self.measured.items()))
        timings = timings.scaled(size / key.size if key.size else 1)
        cost = TrainingCost.of(self.cfg, self.images, timings)
        if not with_flips:
            cost = dataclasses.replace(cost, views=1)
        seconds = self.seconds_left()
        seconds -= min(max(0.1 * seconds, self.validation_seconds(timings)), seconds / 2)
        return bisect.bisect(range(1, NO_STEP_LIMIT), seconds, key=cost.seconds)

    def validation_seconds(self, timings: Timings) -> float:
        images = sum(len(DatasetCatalog.get(name)) for name in self.cfg.DATASETS.TEST)
        return images * timings.image / comm.get_world_size()

    def max_steps(self) -> int:
        """Return the number of steps beyond which more time is not used."""
        if self.uses_all_time:
            return NO_STEP_LIMIT
        return int(max(MIN_STEPS, MAX_EPOCHS * self.images / self.cfg.SOLVER.IMS_PER_BATCH))

    def fit_schedule(self, checkpoint_period: int | None, eval_period: int | None) -> Schedule:
        """Return the most steps that fit beside the checkpoints and validations.

        The periods are the user's, or None to have them chosen.
        """
        cfg, timings, max_steps = self.cfg, self.timings(), self.max_steps()
        cost = TrainingCost.of(cfg, self.images, timings)
        seconds = self.seconds_left() - 3 * timings.setup
        validating = self.validation_seconds(timings)
        saving = 4 * timings.setup + cfg.TEST.PRECISE_BN.NUM_ITER * cost.seconds(1) / 4
        pause = saving + validating
        pauses = int(min(max(CHECKPOINT_TIME_FRACTION * seconds / pause, 1), MAX_CHECKPOINTS))
        for_training = max(seconds - pauses * pause, seconds / 2)
        steps = bisect.bisect(range(1, max_steps + 1), for_training, key=cost.seconds)
        # The run ends three quarters into its last period. At the very end of it, a run that grew
        # by a few steps would be validated there, and again at its new end.
        period = max(math.ceil(steps / (pauses - 0.25)), 1)

        deadline = None
        if pause > seconds / 2:
            logger.warning(f"Validation takes {validating:.0f} s, so the run will be over time.")
        else:
            save_every = period if checkpoint_period is None else checkpoint_period
            validate_every = period if eval_period is None else eval_period
            periodic = [
                PeriodicCost(saving, (save_every, validate_every)),
                PeriodicCost(validating, (validate_every, 0)),
            ]
            end = time.monotonic() + self.seconds_left()
            deadline = Deadline(end, TOLERANCE * 60 * self.minutes, max_steps, cost, periodic)
            if checkpoint_period is not None or eval_period is not None:
                steps = deadline.longest_run(0, 1.0, end - seconds)
        if steps < 50:
            logger.warning(f"{self.minutes:g} minutes are too few to learn in. Raise --minutes.")

        steps, limit = max(steps, 1), f"what {self.minutes:g} minutes allow"
        if steps == max_steps:
            limit = "enough for this much data"
        reason = f"{steps}, {limit} at a measured {cost.seconds(steps) / steps:.2f} s a step"
        return Schedule(steps, period, deadline, reason)
