"""Plan the rest of a run that goes on from a checkpoint."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from detectron2.utils import comm

from ..config.inherit import inherit_saved_config
from ..config.load import UserConfig
from ..config.nodes import with_overrides
from ..config.scaling import check_batch_size, scaled_to_devices
from ..config.schedule import with_length
from ..config.validate import check_ranges
from ..data.catalog import load_datasets
from ..data.settings import (
    label_file_categories,
    log_report,
    require_training_objects,
    with_datasets,
)
from ..modeling.setup import for_this_machine
from ..runs.checkpoint import Checkpoint
from ..runs.folder import RunFolder
from ..runs.resume import compare_with_saved, rescale_for_resume
from ..runs.split_recovery import split_of
from ..utils.errors import UserError
from ..utils.logs import logger
from .earlier_run import changes_holdout
from .facts import Facts
from .machine import measure_machine
from .plan import Plan, check_early_stopping, data_facts
from .recipe import Recipe
from .rules import on_devices
from .throughput_rules import choose_workers
from .warnings import config_warnings


def plan_resumed_run(
    user: UserConfig, checkpoint: Checkpoint, augmentations: Sequence[Any] = ()
) -> Plan:
    """Apply the user's keys over the checkpoint's config, and check that it is the same model."""
    check_ranges(user.cfg)
    devices = comm.get_world_size()
    checkpoint = rescale_for_resume(checkpoint, user, devices)
    cfg = inherit_saved_config(on_devices(user, devices), checkpoint.cfg)
    cfg = scaled_to_devices(for_this_machine(cfg), devices)
    check_batch_size(cfg, devices)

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
    require_training_objects(datasets)
    log_report(datasets)
    categories = label_file_categories(datasets, checkpoint.cfg.DATASETS.CATEGORIES)
    cfg = with_overrides(with_datasets(cfg, datasets), {"DATASETS.CATEGORIES": categories})
    check_early_stopping(cfg)

    # The saved config stands for a config file.
    saved = replace(user, cfg=cfg, has_config_file=True)
    facts = Facts(saved, measure_machine(cfg.MODEL.DEVICE), data_facts(datasets))
    cfg = Recipe(saved, choices=(choose_workers(facts, cfg),)).cfg
    cfg = with_length(cfg, user, len(datasets.train_records))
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
    for warning in config_warnings(cfg, facts.data):
        logger.warning(warning)
    split = datasets.split
    if checkpoint.step == cfg.SOLVER.MAX_ITER:  # It is only validated again.
        split = replace(split, train=so_far.train)
    return Plan(
        cfg, checkpoint, augmentations=augmentations, data_report=datasets.report, split=split
    )
