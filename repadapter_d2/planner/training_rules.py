"""The rules that choose how to train: the phases, the augmentation and the number of steps."""

import math
import os
from pathlib import Path

from detectron2.utils import comm

from ..config.dependent_keys import largest_size
from ..config.load import load_config
from ..config.nodes import get_key
from ..pretrained.weights import Weights
from .cost import features_are_reused
from .model_rules import LIGHT_HEADS_CONFIG, METHOD_KEYS, may_start_frozen, set_batch_size
from .rules import Rules
from .time_budget import Deadline, TimeBudget

#: From this many epochs on, a model would overfit without augmentation.
AUGMENTATION_EPOCHS = 8
JITTER = 0.2
NO_FLIPS = {"INPUT.RANDOM_FLIP": "none", "INPUT.VERTICAL_FLIP": False, "INPUT.QUARTER_TURNS": False}
#: New heads have learned most of what frozen features offer after this many steps and epochs.
FROZEN_STEPS, FROZEN_EPOCHS = 800, 8
#: A shorter second phase may not win back what it loses by raising the learning rate again.
MIN_ADAPTING_STEPS, MIN_ADAPTING_EPOCHS = 300, 2
MEMORY_LIMIT = Path("/sys/fs/cgroup/memory.max")


def choose_frozen_start(rules: Rules, weights: Weights | None) -> bool:
    """On a CPU, freeze a deep, pretrained ResNet and cache its features. Return whether it did.

    `choose_phases` may let it train later on, once the image size and the speed are known.
    """
    cfg = rules.cfg
    if not (weights and cfg.MODEL.RESNETS.DEPTH >= 50 and may_start_frozen(rules)):
        return False
    if not rules.user_sets(*METHOD_KEYS):
        cfg.MODEL.TRANSFER.METHOD = "frozen"
    recipe = load_config(LIGHT_HEADS_CONFIG)
    rules.copy_keys(recipe, ("MODEL.BACKBONE.FREEZE_AT", "SOLVER.WARMUP_ITERS", "TEST.PRECISE_BN."))
    set_batch_size(rules, recipe.SOLVER.IMS_PER_BATCH)
    quarter_of_memory = usable_memory() // 4 // 2**20 // comm.get_world_size()
    # A crop never recurs, so tiles would fill the cache for nothing.
    megabytes = 0 if cfg.INPUT.TILE else min(recipe.SOLVER.FEATURE_CACHE_MB, quarter_of_memory)
    rules.set_defaults({"SOLVER.FEATURE_CACHE_MB": megabytes})
    return True


def usable_memory() -> int:
    """Return the bytes of memory that this process may use, in a container too."""
    if not hasattr(os, "sysconf"):  # Windows
        return 8 * 2**30
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if MEMORY_LIMIT.is_file() and (limit := MEMORY_LIMIT.read_text().strip()) != "max":
        return min(memory, int(limit))
    return memory


def expected_steps(rules: Rules, images: int, budget: TimeBudget | None) -> float:
    """Return about how many steps the config, as it stands, will train for."""
    solver = rules.cfg.SOLVER
    if budget:
        size = largest_size(rules.cfg.INPUT.MIN_SIZE_TRAIN)
        return min(budget.estimate_steps(size), budget.max_steps())
    return solver.MAX_ITER or max(solver.MIN_ITER, solver.EPOCHS * images / solver.IMS_PER_BATCH)


def expected_epochs(rules: Rules, images: int, budget: TimeBudget | None) -> float:
    return expected_steps(rules, images, budget) * rules.cfg.SOLVER.IMS_PER_BATCH / images


def choose_phases(rules: Rules, images: int, budget: TimeBudget | None) -> None:
    """After a frozen start, let Rep-Adapter train the ResNet if enough steps are left for that."""
    cfg = rules.cfg
    if rules.user_sets(*METHOD_KEYS):
        return
    steps_per_epoch = images / cfg.SOLVER.IMS_PER_BATCH
    frozen_steps = max(FROZEN_STEPS, math.ceil(FROZEN_EPOCHS * steps_per_epoch))
    adapting_steps = max(MIN_ADAPTING_STEPS, MIN_ADAPTING_EPOCHS * steps_per_epoch)
    cfg.MODEL.TRANSFER.METHOD, cfg.SOLVER.FROZEN_ITERS = "rep_adapter", frozen_steps
    if expected_steps(rules, images, budget) >= frozen_steps + adapting_steps:
        rules.reasons["Phases"] = (
            f"{frozen_steps} steps with the ResNet frozen, then Rep-Adapter on res4 and res5"
        )
    else:
        cfg.MODEL.TRANSFER.METHOD, cfg.SOLVER.FROZEN_ITERS = "frozen", 0
        rules.reasons["Phases"] = "one, with the ResNet frozen: adapting it needs a longer run"


def drop_flips_if_short(rules: Rules, images: int, budget: TimeBudget | None) -> None:
    """Turn flips and rotations off in a short frozen run, where each needs features of its own."""
    cfg = rules.cfg
    epochs = expected_epochs(rules, images, budget)
    # In the first epoch no image recurs, so flips cost nothing.
    if budget and features_are_reused(cfg) and 1 < epochs < AUGMENTATION_EPOCHS:
        rules.reasons.pop("Rotation", None)
        reason = "none, so that each image's features are computed only once"
        rules.set_defaults(NO_FLIPS, "Flip", reason)


def choose_jitter(rules: Rules, images: int, budget: TimeBudget | None) -> None:
    """Add scale and colour jitter to a long run, unless it would defeat the cache of features."""
    cfg = rules.cfg
    if cfg.MODEL.TRANSFER.METHOD == "frozen" and cfg.SOLVER.FEATURE_CACHE_MB:
        return
    epochs = expected_epochs(rules, images, budget)
    strength = JITTER if epochs >= AUGMENTATION_EPOCHS else 0.0
    rules.set_defaults(
        {"INPUT.SCALE_JITTER": strength, "INPUT.COLOR_JITTER": strength},
        "Jitter",
        f"{'scale and colour' if strength else 'none'}, for about {epochs:.1f} epochs",
    )


def choose_steps(rules: Rules, budget: TimeBudget) -> Deadline | None:
    """Set MAX_ITER and the periods from the time budget. Return the deadline to keep to."""
    period_keys = ("SOLVER.CHECKPOINT_PERIOD", "TEST.EVAL_PERIOD")
    checkpoint_period, eval_period = (
        get_key(rules.cfg, key) if key in rules.overridden_keys else None for key in period_keys
    )
    schedule = budget.fit_schedule(checkpoint_period, eval_period)
    rules.set_defaults(dict.fromkeys(period_keys, schedule.period))
    rules.cfg.SOLVER.MAX_ITER = schedule.steps
    rules.cfg.SOLVER.LENGTHS = []
    rules.reasons["Steps"] = schedule.reason
    return schedule.deadline
