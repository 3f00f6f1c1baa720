"""From a request to a plan: the resolved config, the checked data and the opened weights."""

import secrets
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog, MetadataCatalog

from .. import pretrained
from ..config import derived, thawed
from ..data import prepare_data
from ..data.fingerprint import Fingerprint, most_objects
from ..data.samples import learned_objects
from ..errors import UserError
from ..logs import logger
from ..ranks import all_gather
from ..runs.checkpoint import Checkpoint
from ..runs.folder import RunFolder
from ..runs.opening import Stored
from .advice import seen_by, warnings_for
from .budget import Budget, Deadline, Pace
from .machine import fit_to_data, fit_to_machine, scale_to_devices
from .ranges import check_ranges
from .recipe import Recipe
from .request import given_keys
from .resuming import checkpoint_to_resume, compare_with_saved, continue_from


@dataclass(frozen=True)
class Plan:
    #: Frozen. Its DATASETS name the checked data, which is in Detectron2's catalog.
    cfg: CfgNode
    #: What the model starts from: a checkpoint, or else weights, or else nothing.
    checkpoint: Checkpoint | None
    weights: pretrained.Weights | None
    augmentations: Sequence[Any] = ()
    deadline: Deadline | None = None


def plan_training(
    request: CfgNode,
    resume: bool,
    augmentations: Sequence[Any],
    minutes: float | None,
    measure: Callable[[Plan], Pace],
) -> Plan:
    """`request` comes from `load_config`, and `measure` times a draft of the plan."""
    started, cfg, given = time.monotonic(), thawed(request), given_keys(request)
    check_ranges(cfg)
    if minutes is not None and not 0 < minutes < 1e6:
        raise UserError(f"--minutes is {minutes}; it must be above 0.")
    resumed = checkpoint_to_resume(RunFolder(cfg.OUTPUT_DIR), resume)
    recipe, unaided = Recipe(cfg, given), not resumed and not vars(cfg)["named"]
    if resumed:
        continue_from(resumed, cfg, given)
    fit_to_machine(cfg)
    if unaided:
        recipe.choose_task_and_model()
    scale_to_devices(cfg)
    weights = None if resumed else starting_weights(cfg, given, recipe if unaided else None)
    images = prepare_data(cfg)
    if not resumed and not cfg.INPUT.PIXEL_RANGE and cfg.DATASETS.TRAIN:
        cfg.INPUT.PIXEL_RANGE = MetadataCatalog.get(cfg.DATASETS.TRAIN[0]).get("pixel_range", ())
    if cfg.INPUT.PIXEL_RANGE:
        low, high = cfg.INPUT.PIXEL_RANGE
        logger.info(
            f"Images of over 8 bits: {low:g} to {high:g} become 0 to 255 (INPUT.PIXEL_RANGE)."
        )
    if resumed:
        fit_to_data(cfg, images)
        compare_with_saved(cfg, resumed.cfg)
        if resumed.step > cfg.SOLVER.MAX_ITER:
            raise UserError(f"The run is at step {resumed.step}, past SOLVER.MAX_ITER.")
    if cfg.SEED < 0:
        cfg.SEED = all_gather(secrets.randbits(31))[0]

    def draft() -> Plan:
        return Plan(derived(cfg, {"SOLVER.MAX_ITER": 10**6}), None, weights, augmentations)

    budget = Budget(minutes, lambda: measure(draft()), started)
    records = [record for name in cfg.DATASETS.TRAIN for record in DatasetCatalog.get(name)]
    if not any(map(learned_objects, records)):
        raise UserError("DATASETS.TRAIN has no objects to learn from.")
    scored = [record for name in cfg.DATASETS.TEST for record in DatasetCatalog.get(name)]
    if minutes and cfg.SOLVER.MAX_ITER and not resumed:
        logger.warning(
            f"SOLVER.MAX_ITER {cfg.SOLVER.MAX_ITER} applies, not --minutes. Set it to 0."
        )
    if unaided:
        recipe.choose_stages(weights)
        recipe.choose_tile(Fingerprint.of(records))
        recipe.choose_caps(most_objects(records + scored, cfg.INPUT.TILE))
        recipe.choose_turns(records)
        budget.plan_unaided(recipe, seen_by(cfg, records))
    elif minutes and not cfg.SOLVER.MAX_ITER:
        budget.schedule(recipe, budget.measure())
    if recipe.reasons:
        recipe.explain()
    for warning in warnings_for(cfg, records, scored):
        logger.warning(warning)
    fit_to_data(cfg, images)
    cfg.freeze()
    return Plan(cfg, resumed, weights, augmentations, budget.deadline)


def starting_weights(
    cfg: CfgNode, given: Collection[str] = (), recipe: Recipe | None = None
) -> pretrained.Weights | None:
    """Open MODEL.WEIGHTS, and set the preprocessing that it calls for."""
    model, weights = cfg.MODEL, None
    # It stands in for the download that it was named with, not for weights of the user's.
    is_its = "MODEL.WEIGHTS" not in given or "MODEL.WEIGHTS_FALLBACK" in given
    if model.WEIGHTS_FALLBACK and "://" in model.WEIGHTS and is_its:
        try:
            pretrained.fetch(model.WEIGHTS)
        except UserError as error:
            logger.warning(f"{error}\nStarting from {model.WEIGHTS_FALLBACK} instead.")
            model.WEIGHTS = model.WEIGHTS_FALLBACK
    model.WEIGHTS_FALLBACK = ""
    if model.WEIGHTS:
        stored = Stored(model.WEIGHTS)
        weights = stored.weights(cfg)
        if recipe:
            recipe.follow(weights, stored.model().cfg if stored.is_ours else None)
        pretrained.check_trunk(weights, cfg)
    else:
        logger.warning("MODEL.WEIGHTS is empty, so the backbone starts at random.")
    pretrained.set_preprocessing(cfg, weights)
    return weights
