"""The planner itself: a pure function from facts to a recipe. docs/planning.md states the rules.

A rule takes the facts and the config so far, and returns a `Choice`. It changes nothing.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace

from detectron2.config import CfgNode

from ..config.load import UserConfig, on_recipe_file
from ..config.scaling import scaled_to_devices
from .budget import fit_schedule
from .data_rules import (
    choose_class_balance,
    choose_cross_class_nms,
    choose_detection_limits,
    choose_flip,
    choose_task,
)
from .earlier_run import inherited_choices
from .facts import Facts
from .mask_rules import choose_mask_head
from .model_rules import (
    choose_keypoint_head,
    choose_recipe_file,
    choose_resnet,
    choose_stages,
    choose_start,
)
from .recipe import Choice, Recipe
from .size_rules import choose_anchors, choose_tile
from .throughput_rules import choose_batch_size, choose_workers
from .training_rules import choose_jitter, choose_phases, choose_size, plans_phases

Rule = Callable[[Facts, CfgNode], Choice]

RULES: tuple[Rule, ...] = (
    choose_resnet,
    choose_mask_head,
    choose_keypoint_head,
    choose_stages,
    choose_detection_limits,
    choose_cross_class_nms,
    choose_flip,
    choose_class_balance,
    choose_start,
    choose_size,
    choose_anchors,
    choose_phases,
    choose_jitter,
    choose_batch_size,
    choose_workers,
)
RULES_FOR_A_CONFIG_FILE: tuple[Rule, ...] = (choose_flip, choose_workers)


def choose_recipe(facts: Facts) -> Recipe:
    """Return the recipe for these facts. A timed run has no length until it has been measured."""
    rules = RULES_FOR_A_CONFIG_FILE if facts.user.has_config_file else RULES
    if facts.steps_done:
        may_adapt = facts.is_timed and plans_phases(facts, facts.user.cfg)
        rules = (choose_phases, choose_jitter, choose_workers) if may_adapt else (choose_workers,)
    recipe = apply_rules(facts, choose_base(facts), rules)
    if not facts.measurements:
        return recipe
    schedule = fit_schedule(facts, recipe.cfg, facts.measurements[-1])
    return replace(recipe.with_choices(schedule.choice), schedule=schedule)


def choose_base(facts: Facts) -> Recipe:
    """Return the recipe as far as its task and its file, which names the weights to open."""
    user = facts.user
    recipe = Recipe(user, inherited_choices(user, facts.earlier))
    if not user.has_config_file:
        recipe = apply_rules(facts, recipe, (choose_tile, choose_task))
        user = on_recipe_file(user, choose_recipe_file(facts, recipe.cfg))
    reference, devices = user.cfg.SOLVER.REFERENCE_WORLD_SIZE, facts.machine.devices
    if reference not in (0, devices):
        reason = (
            f"{devices}, for a config of {reference}, so its batch size, learning rate and steps "
            "are scaled (SOLVER.REFERENCE_WORLD_SIZE 0 turns this off)"
        )
        recipe = recipe.with_choices(Choice({}, "Devices", reason))
    return replace(recipe, base=on_devices(user, devices))


def on_devices(user: UserConfig, devices: int) -> UserConfig:
    return replace(user, cfg=scaled_to_devices(user.cfg, devices))


def apply_rules(facts: Facts, recipe: Recipe, rules: Iterable[Rule]) -> Recipe:
    for rule in rules:
        recipe = recipe.with_choices(rule(facts, recipe.cfg))
    return recipe
