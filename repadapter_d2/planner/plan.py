"""Turn what the user asked for into a frozen plan, for a new run or for a resumed one."""

import dataclasses
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from detectron2.config import CfgNode

from ..config.load import UserConfig
from ..config.nodes import mutable_copy
from ..config.validate import check_ranges
from ..data.catalog import load_datasets
from ..data.checks.report import Report
from ..data.splitting import NOT_TRAINED, ImageSplit
from ..pretrained.weights import Weights
from ..runs.checkpoint import Checkpoint
from ..runs.folder import RunFolder
from ..runs.load import read_model_file
from ..utils.comm import from_main_rank
from ..utils.errors import UserError
from ..utils.logs import logger
from ..utils.names import normalize_class_name
from .cost import Timings
from .data_rules import (
    choose_cross_class_nms,
    choose_detection_limits,
    choose_flip,
    choose_rotations,
)
from .datasets import (
    apply_categories,
    apply_datasets,
    apply_pixel_range,
    check_early_stopping,
    require_training_objects,
)
from .earlier_run import (
    changes_holdout,
    keep_data_settings,
    keep_detector,
    keep_image_size,
    open_earlier_run,
    split_of,
)
from .machine import apply_machine, scale_to_devices
from .model_rules import choose_model, choose_stages, choose_task, follow_weights, may_choose_masks
from .resume import compare_with_saved, inherit_saved_config, rescale_for_resume
from .rules import Rules
from .schedule import apply_schedule
from .size_rules import choose_size_and_anchors, choose_tile
from .starting_weights import apply_weights, open_starting_weights
from .statistics import DatasetStatistics
from .throughput import choose_batch_size, choose_workers
from .time_budget import Deadline, TimeBudget, time_decides_length
from .training_rules import (
    choose_frozen_start,
    choose_jitter,
    choose_phases,
    choose_steps,
    drop_flips_if_short,
)
from .warnings import config_warnings


@dataclass(frozen=True)
class Plan:
    """The config, the starting model and the checked data of a run, which the trainer follows."""

    #: Frozen. Its DATASETS name the checked data, which is in Detectron2's catalog.
    cfg: CfgNode
    #: The model starts from the checkpoint, or else from the weights, or else at random.
    checkpoint: Checkpoint | None = None
    weights: Weights | None = None
    #: The user's own, applied after the config's.
    augmentations: Sequence[Any] = ()
    #: Set if the time, and not the config, decided the number of steps.
    deadline: Deadline | None = None
    #: What checking the data found. None for datasets that the user registered.
    data_report: Report | None = None
    #: Where the config does not suit the data.
    warnings: Sequence[str] = ()
    #: The images that the model will have trained on, in any run, and its validation images.
    split: ImageSplit = NOT_TRAINED
    #: Whether the weights already detect some of the classes, and so may stay the best model.
    validate_at_start: bool = False


def plan_new_run(
    user: UserConfig,
    measure_speed: Callable[[Plan], Timings] | None = None,
    augmentations: Sequence[Any] = (),
    try_batch_sizes: Callable[[Plan, Sequence[int]], int] | None = None,
) -> Plan:
    """Check the config, data and weights, and fill in what the user left open.

    Every rank must call this. docs/planning.md states the rules, in this order.

    Args:
        measure_speed: times a few steps of a draft plan. `check` gives none, and then the config
            decides the number of steps.
        try_batch_sizes: returns the first number of images per device with which a draft plan
            fits in a GPU's memory.
    """
    started = time.monotonic()
    cfg, auto_config = mutable_copy(user.cfg), not user.has_config_file
    rules = Rules(cfg, user.overridden_keys)
    check_ranges(cfg)
    apply_machine(cfg)

    # The user's weights are opened first, since a run of ours decides how the data is split.
    names_weights = "MODEL.WEIGHTS" in user.overridden_keys and cfg.MODEL.WEIGHTS
    weights_file = read_model_file(cfg.MODEL.WEIGHTS) if names_weights else None
    earlier = open_earlier_run(weights_file, cfg)
    if earlier:
        keep_data_settings(rules, earlier.cfg)
    if earlier and auto_config:
        keep_detector(rules, earlier.cfg)

    model_split = earlier.split if earlier else weights_file and weights_file.merged_split
    keeps_boxes = earlier and may_choose_masks(rules) and not earlier.cfg.MODEL.MASK_ON
    datasets = load_datasets(
        cfg,
        model_split=model_split or NOT_TRAINED,
        detect_masks=auto_config and may_choose_masks(rules) and not keeps_boxes,
        resize_holdout=earlier is not None and changes_holdout(user, earlier.cfg),
    )
    records = require_training_objects(datasets)
    if auto_config and not earlier:
        choose_tile(rules, DatasetStatistics.of(records))
    statistics = DatasetStatistics.of(records, cfg.INPUT.TILE)
    if auto_config:
        choose_task(rules, datasets.has_masks)
        choose_model(rules, statistics, user.minutes)
    if earlier and auto_config:
        keep_detector(rules, earlier.cfg)  # Again, over the keys of that model.
        if keeps_boxes:
            rules.reasons["Task"] = "no masks, as in your MODEL.WEIGHTS"
    apply_datasets(cfg, datasets)
    apply_categories(cfg, datasets, earlier.cfg.DATASETS.CATEGORIES if earlier else ())
    apply_pixel_range(cfg, datasets)
    check_early_stopping(cfg)
    scale_to_devices(cfg)

    weights = open_starting_weights(cfg, weights_file)
    if auto_config and weights:
        follow_weights(rules, weights, statistics, from_earlier_run=earlier is not None)
    apply_weights(cfg, weights)
    if cfg.SEED < 0:
        cfg.SEED = from_main_rank(secrets.randbits(31))

    budget = None
    if measure_speed and time_decides_length(user):

        def time_a_draft(draft: CfgNode) -> Timings:
            return measure_speed(Plan(draft, weights=weights, augmentations=augmentations))

        budget = TimeBudget(cfg, statistics.images, user.minutes, started, time_a_draft)

    # With tiles, a timed run counts its epochs in crops, but SOLVER.EPOCHS counts whole images.
    images = statistics.images if budget else len(records)
    choose_flip(rules)
    keeps_size = earlier is not None and keep_image_size(rules, earlier.cfg)
    if auto_config:
        choose_stages(rules, weights)
        choose_detection_limits(rules, records, datasets.test_records)
        choose_cross_class_nms(rules, records)
        choose_rotations(rules, records)
        starts_frozen = choose_frozen_start(rules, weights)
        if not keeps_size:
            choose_size_and_anchors(rules, statistics, budget)
        if starts_frozen:
            choose_phases(rules, images, budget)
            drop_flips_if_short(rules, images, budget)
        choose_jitter(rules, images, budget)
    if auto_config and try_batch_sizes:
        draft = Plan(cfg, weights=weights, augmentations=augmentations)
        choose_batch_size(rules, images, budget, partial(try_batch_sizes, draft))
    choose_workers(rules, auto_config)
    deadline = choose_steps(rules, budget) if budget else None
    if cfg.SOLVER.MAX_ITER and "SOLVER.EPOCHS" not in user.overridden_keys:
        cfg.SOLVER.EPOCHS = 0.0  # Unused, so that any --epochs on a resume is a new length.
    apply_schedule(cfg, user, len(records), is_timed=budget is not None)
    rules.log_reasons()

    warnings = config_warnings(cfg, datasets)
    for warning in warnings:
        logger.warning(warning)
    cfg.freeze()
    return Plan(
        cfg,
        weights=weights,
        augmentations=augmentations,
        deadline=deadline,
        data_report=datasets.report,
        warnings=warnings,
        split=datasets.split,
        validate_at_start=earlier is not None and share_a_class(cfg, earlier.cfg),
    )


def share_a_class(cfg: CfgNode, other: CfgNode) -> bool:
    names = set(map(normalize_class_name, cfg.DATASETS.CLASSES))
    return not names.isdisjoint(map(normalize_class_name, other.DATASETS.CLASSES))


def plan_resumed_run(
    user: UserConfig, checkpoint: Checkpoint, augmentations: Sequence[Any] = ()
) -> Plan:
    """Apply the user's keys over the checkpoint's config, and check that it is the same model."""
    cfg = mutable_copy(user.cfg)
    check_ranges(cfg)
    checkpoint = rescale_for_resume(cfg, checkpoint, user.overridden_keys)
    inherit_saved_config(cfg, checkpoint.cfg, user)
    apply_machine(cfg)
    scale_to_devices(cfg)

    folder = RunFolder(cfg.OUTPUT_DIR)
    so_far = split_of(checkpoint, folder.final, cfg)
    resize_holdout = changes_holdout(user, checkpoint.cfg)
    datasets = load_datasets(cfg, model_split=so_far, resize_holdout=resize_holdout)
    if datasets.location and checkpoint.cfg.DATASETS.TEST and not datasets.test_names:
        raise UserError(
            "The run's validation images are gone, and it has trained on all other labelled "
            "images. Restore them or add new ones. To train further with no validation, use "
            f"--weights {folder.path} with another --output."
        )
    apply_datasets(cfg, datasets)
    apply_categories(cfg, datasets, checkpoint.cfg.DATASETS.CATEGORIES)
    records = require_training_objects(datasets)
    check_early_stopping(cfg)
    apply_schedule(cfg, user, len(records))
    choose_workers(Rules(cfg, user.overridden_keys), auto_config=False)
    if user.minutes:
        logger.info(f"A resumed run keeps its {cfg.SOLVER.MAX_ITER} steps, whatever --minutes is.")

    is_extended = cfg.SOLVER.MAX_ITER > checkpoint.cfg.SOLVER.MAX_ITER
    if is_extended and cfg.MODEL.TRANSFER.METHOD == "frozen":
        logger.info(
            f"The ResNet stays frozen. To adapt it, start a new run with --weights {folder.path} "
            "and MODEL.TRANSFER.METHOD rep_adapter."
        )

    compare_with_saved(cfg, checkpoint.cfg)
    if checkpoint.step > cfg.SOLVER.MAX_ITER:
        raise UserError(
            f"The run has done {checkpoint.step} steps, more than the {cfg.SOLVER.MAX_ITER} that "
            "you ask for. Raise --epochs or SOLVER.MAX_ITER."
        )
    for warning in config_warnings(cfg, datasets):
        logger.warning(warning)
    cfg.freeze()
    split = datasets.split
    if checkpoint.step == cfg.SOLVER.MAX_ITER:  # It is only validated again.
        split = dataclasses.replace(split, train=so_far.train)
    return Plan(
        cfg, checkpoint, augmentations=augmentations, data_report=datasets.report, split=split
    )
