"""Work out how many steps fit into the time that the user has."""

import bisect
import math

from detectron2.config import CfgNode

from ..config.load import UserConfig
from ..config.nodes import get_key
from .cost import Timings, TrainingCost
from .deadline import Deadline, PeriodicCost
from .facts import Facts
from .recipe import Choice, Schedule

#: Even 15% over, this stays under 25 minutes.
DEFAULT_MINUTES = 21
#: Without --minutes, a run ends after this many epochs, but not before this many steps.
MAX_EPOCHS, MIN_STEPS = 80, 1000
#: The fraction of its time by which a run may be early or late before its length is changed.
TOLERANCE = 0.05
#: The fraction of the time that checkpoints and validations may take, and their largest number.
CHECKPOINT_TIME_FRACTION, MAX_CHECKPOINTS = 0.06, 10
NO_STEP_LIMIT = 10**9
PERIOD_KEYS = ("SOLVER.CHECKPOINT_PERIOD", "TEST.EVAL_PERIOD")


def time_decides_length(user: UserConfig) -> bool:
    """Return whether the user gave --minutes, or neither a config file nor a length."""
    if user.minutes:
        return True
    sets_steps = "SOLVER.MAX_ITER" in user.overridden_keys and user.cfg.SOLVER.MAX_ITER > 0
    sets_epochs = {"SOLVER.EPOCHS", "SOLVER.MIN_ITER"} & user.overridden_keys
    return not (user.has_config_file or sets_steps or sets_epochs)


def minutes_of(user: UserConfig) -> float:
    return user.minutes or DEFAULT_MINUTES


def estimate_steps(facts: Facts, cfg: CfgNode, size: int) -> int:
    """Estimate how many steps fit at a short side of `size`, from the first measurement."""
    first = facts.measurements[0]
    timings = first.timings.scaled(size / first.key.size if first.key.size else 1)
    cost = training_cost(facts, cfg, timings, first.key.batch_size)
    seconds = first.seconds_left
    seconds -= min(max(0.1 * seconds, validation_seconds(facts, timings)), seconds / 2)
    return bisect.bisect(range(1, NO_STEP_LIMIT), seconds, key=cost.seconds)


def training_cost(facts: Facts, cfg: CfgNode, timings: Timings, batch_size: int) -> TrainingCost:
    images_per_step = batch_size // facts.machine.devices
    return TrainingCost.of(cfg, facts.training_images(cfg), images_per_step, timings)


def validation_seconds(facts: Facts, timings: Timings) -> float:
    return len(facts.data.scored) * timings.image / facts.machine.devices


def max_steps(facts: Facts, cfg: CfgNode) -> int:
    """Return the number of steps beyond which more time is not used."""
    if facts.user.minutes:
        return NO_STEP_LIMIT
    return int(max(MIN_STEPS, MAX_EPOCHS * facts.training_images(cfg) / cfg.SOLVER.IMS_PER_BATCH))


def fit_schedule(facts: Facts, cfg: CfgNode) -> Schedule:
    """Return the most steps that fit beside the checkpoints and validations."""
    last, minutes, most = facts.measurements[-1], minutes_of(facts.user), max_steps(facts, cfg)
    timings = last.timings
    cost = training_cost(facts, cfg, timings, cfg.SOLVER.IMS_PER_BATCH)
    seconds = last.seconds_left - 3 * timings.setup
    validating = validation_seconds(facts, timings)
    saving = 4 * timings.setup + cfg.TEST.PRECISE_BN.NUM_ITER * cost.seconds(1) / 4
    pause = saving + validating
    pauses = int(min(max(CHECKPOINT_TIME_FRACTION * seconds / pause, 1), MAX_CHECKPOINTS))
    for_training = max(seconds - pauses * pause, seconds / 2)
    steps = bisect.bisect(range(1, most + 1), for_training, key=cost.seconds)
    # The run ends three quarters into its last period. At the very end of it, a run that grew
    # by a few steps would be validated there, and again at its new end.
    period = max(math.ceil(steps / (pauses - 0.25)), 1)

    deadline, warnings = None, []
    if pause > seconds / 2:
        warnings.append(f"Validation takes {validating:.0f} s, so the run will be over time.")
    else:
        save_every, validate_every = (
            get_key(cfg, key) if facts.user_sets(key) else period for key in PERIOD_KEYS
        )
        periodic = [
            PeriodicCost(saving, (save_every, validate_every)),
            PeriodicCost(validating, (validate_every, 0)),
        ]
        end = last.taken_at + last.seconds_left
        deadline = Deadline(end, TOLERANCE * 60 * minutes, most, cost, periodic)
        if facts.user_sets(*PERIOD_KEYS):
            steps = deadline.longest_run(0, 1.0, end - seconds)
    if steps < 50:
        warnings.append(f"{minutes:g} minutes are too few to learn in. Raise --minutes.")

    steps, limit = max(steps, 1), f"what {minutes:g} minutes allow"
    if steps == most:
        limit = "enough for this much data"
    reason = f"{steps}, {limit} at a measured {cost.seconds(steps) / steps:.2f} s a step"
    return Schedule(
        steps, Choice(dict.fromkeys(PERIOD_KEYS, period), "Steps", reason), deadline, warnings
    )
