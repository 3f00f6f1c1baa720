"""The rules that choose how to spend the time: the image size, the phases and the augmentation."""

import math
from dataclasses import replace

from detectron2.config import CfgNode

from ..config.dependent_keys import largest_size
from ..config.nodes import with_overrides
from ..config.schedule import configured_steps
from .budget import estimate_steps, max_steps
from .cost import features_are_reused
from .earlier_run import keeps_image_size
from .facts import Facts
from .model_rules import METHOD_KEYS, starts_frozen
from .recipe import NO_CHOICE, Choice
from .size_rules import size_choice, useful_sizes
from .throughput_rules import usual_batch_size

#: From this many epochs on, a model would overfit without augmentation.
AUGMENTATION_EPOCHS = 8
JITTER = 0.2
#: New heads have learned most of what frozen features offer after this many steps and epochs.
FROZEN_STEPS, FROZEN_EPOCHS = 800, 8
#: A shorter second phase may not win back what it loses by raising the learning rate again.
MIN_ADAPTING_STEPS, MIN_ADAPTING_EPOCHS = 300, 2
#: A larger image size helps only with more training: this many images for each pixel of its side.
IMAGES_PER_PIXEL = 10


def with_usual_batch(facts: Facts, cfg: CfgNode) -> CfgNode:
    return with_overrides(cfg, {"SOLVER.IMS_PER_BATCH": usual_batch_size(facts, cfg)})


def choose_size(facts: Facts, cfg: CfgNode) -> Choice:
    """Take the size that suits the small objects, or a smaller one if too few steps fit."""
    if keeps_image_size(facts.user, facts.earlier):
        return NO_CHOICE
    smallest, wanted = useful_sizes(facts, cfg)
    size = smallest if facts.is_timed else wanted
    draft = with_overrides(with_usual_batch(facts, cfg), {"INPUT.RANDOM_FLIP": "none"})
    if starts_frozen(facts, cfg) and not facts.user_sets(*METHOD_KEYS):
        draft = with_overrides(draft, {"MODEL.TRANSFER.METHOD": "frozen"})
    while facts.measurements and size < wanted:
        images = estimate_steps(facts, draft, size + 32) * draft.SOLVER.IMS_PER_BATCH
        if images / facts.machine.devices < IMAGES_PER_PIXEL * (size + 32):
            break
        size += 32
    choice = size_choice(facts, cfg, size)
    if size < wanted:
        return replace(choice, reason=f"{choice.reason}; {wanted} px would leave too few steps")
    return choice


def expected_steps(facts: Facts, cfg: CfgNode) -> int:
    """Return about how many steps the config will train for."""
    cfg = with_usual_batch(facts, cfg)
    if not facts.is_timed:
        return configured_steps(cfg, facts.training_images(cfg))
    if not facts.measurements:
        return 0
    size = largest_size(cfg.INPUT.MIN_SIZE_TRAIN)
    return min(estimate_steps(facts, cfg, size), max_steps(facts, cfg))


def expected_epochs(facts: Facts, cfg: CfgNode) -> float:
    return expected_steps(facts, cfg) * usual_batch_size(facts, cfg) / facts.training_images(cfg)


def choose_phases(facts: Facts, cfg: CfgNode) -> Choice:
    """After a frozen start, let Rep-Adapter train the ResNet if enough steps are left for that."""
    if not starts_frozen(facts, cfg) or facts.user_sets(*METHOD_KEYS):
        return NO_CHOICE
    steps_per_epoch = facts.training_images(cfg) / usual_batch_size(facts, cfg)
    frozen_steps = max(FROZEN_STEPS, math.ceil(FROZEN_EPOCHS * steps_per_epoch))
    adapting_steps = max(MIN_ADAPTING_STEPS, MIN_ADAPTING_EPOCHS * steps_per_epoch)
    settings = {"SOLVER.FROZEN_ITERS": frozen_steps}
    if expected_steps(facts, with_overrides(cfg, settings)) >= frozen_steps + adapting_steps:
        reason = f"{frozen_steps} steps with the ResNet frozen, then Rep-Adapter on res4 and res5"
        return Choice(settings, "Phases", reason)
    reason = "one, with the ResNet frozen: adapting it needs a longer run"
    return Choice({"MODEL.TRANSFER.METHOD": "frozen"}, "Phases", reason)


def drop_flips_if_short(facts: Facts, cfg: CfgNode) -> Choice:
    """Turn flips off in a short frozen run, where each needs features of its own."""
    has_flips = cfg.INPUT.RANDOM_FLIP != "none"
    if not (facts.is_timed and has_flips and features_are_reused(cfg)):
        return NO_CHOICE
    # In the first epoch no image recurs, so flips cost nothing.
    if not 1 < expected_epochs(facts, cfg) < AUGMENTATION_EPOCHS:
        return NO_CHOICE
    reason = "none, so that each image's features are computed only once"
    return Choice({"INPUT.RANDOM_FLIP": "none"}, "Flip", reason)


def choose_jitter(facts: Facts, cfg: CfgNode) -> Choice:
    """Add scale and colour jitter to a long run, unless it would defeat the cache of features."""
    if cfg.MODEL.TRANSFER.METHOD == "frozen" and cfg.SOLVER.FEATURE_CACHE_MB:
        return NO_CHOICE
    epochs = expected_epochs(facts, cfg)
    strength = JITTER if epochs >= AUGMENTATION_EPOCHS else 0.0
    return Choice(
        {"INPUT.SCALE_JITTER": strength, "INPUT.COLOR_JITTER": strength},
        "Jitter",
        f"{'scale and colour' if strength else 'none'}, for about {epochs:.1f} epochs",
    )
