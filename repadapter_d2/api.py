"""`train` and `check`. The command line calls these too."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.data.transforms import Augmentation, Transform
from detectron2.engine import HookBase
from detectron2.utils import comm

from .config.load import DataFolders, UserConfig, read_user_config
from .config.values import add_training_arguments
from .data.checks.report import Report
from .engine.dry_run import dry_run, measure_speed
from .engine.label_sheet import write_label_sheets
from .engine.memory import is_out_of_memory, largest_batch_that_fits, out_of_memory_in_training
from .engine.training import is_finished, run_training
from .evaluation.evaluate import evaluate_model, save_scores
from .evaluation.scores import Scores, primary_metric
from .evaluation.setup import plan_evaluation
from .modeling.detector import as_current_device
from .planner.plan import plan_new_run
from .planner.resumed_run import plan_resumed_run
from .planner.warnings import auto_config_notes
from .runs.folder import RunFolder
from .runs.lock import FolderLock
from .runs.merged_folder import loader_additions
from .runs.model_folder import SCRIPT_NAME
from .runs.resume import checkpoint_to_resume, require_best_checkpoint
from .trained_run import Run, build_inference_model
from .utils.argument_names import errors_name_arguments
from .utils.errors import UserError
from .utils.files import require_empty
from .utils.logs import log_file, logger
from .utils.output_marker import read_marker
from .utils.resources import report_lack_of_memory
from .utils.seeds import preserve_global_state


@errors_name_arguments()
def train(
    config: str | Path | CfgNode | None = None,
    data: DataFolders | None = None,
    output: str | Path | None = None,
    options: Mapping[str, Any] | None = None,
    augmentations: Sequence[Augmentation] = (),
    hooks: Sequence[HookBase] = (),
    resume: bool = False,
    minutes: float | None = None,
    *,
    weights: str | Path | None = None,
    epochs: float | None = None,
    image_size: int | None = None,
    batch_size: int | None = None,
    tile: int | None = None,
    group: str | None = None,
) -> "Run":
    """Train a detector, and return its run.

    Args:
        config: a YAML file, a packaged one's name, or a config, which is not changed. With none,
            the recipe is planned from the data and the machine.
        data: a folder of labelled images, or a list of them.
        output: the run folder, in place of OUTPUT_DIR.
        options: config keys and their values, such as {"SOLVER.MAX_ITER": 500}.
        augmentations: applied to each training image after the config's own.
        hooks: run after each step, before its checkpoint.
        resume: go on with the run in the folder, if there is one.
        minutes: fit the schedule to this much time or, with `resume`, train for this much more.
        weights, epochs, image_size, batch_size, tile, group: as the flags of `repadapter train`.
    """
    for objects, kinds in ((augmentations, (Augmentation, Transform)), (hooks, (HookBase,))):
        if wrong := [each for each in objects if not isinstance(each, kinds)]:
            raise UserError(f"{wrong[0]!r} is not an object of Detectron2's {kinds[0].__name__}.")
    overrides = dict(options or {})
    arguments = {"output": output, "weights": weights, "epochs": epochs, "image_size": image_size}
    arguments |= {"batch_size": batch_size, "tile": tile, "group": group}
    add_training_arguments(overrides, arguments)
    user = read_user_config(config, overrides, data, minutes)
    if batch_size:
        refuse_scaled_batch_size(user.cfg, f"--batch-size {batch_size}")
    return train_user_config(user, resume, augmentations, hooks)


def refuse_scaled_batch_size(cfg: CfgNode, argument: str) -> None:
    """Refuse a batch size that the user gave, if the config would scale it to these devices."""
    reference = cfg.SOLVER.REFERENCE_WORLD_SIZE
    if reference not in (0, comm.get_world_size()):
        raise UserError(
            f"{argument} conflicts with SOLVER.REFERENCE_WORLD_SIZE {reference}, which would scale "
            "it. Leave it out, or set SOLVER.REFERENCE_WORLD_SIZE 0 with a learning rate and steps "
            "that suit this batch size."
        )


@report_lack_of_memory()
def train_user_config(
    user: UserConfig,
    resume: bool = False,
    augmentations: Sequence[Augmentation] = (),
    hooks: Sequence[HookBase] = (),
) -> "Run":
    """Plan the run, try one step, and only then write to the run folder and train."""
    folder = RunFolder(Path(user.cfg.OUTPUT_DIR).expanduser().absolute())
    device = as_current_device(user.cfg.MODEL.DEVICE)
    with device, preserve_global_state(), log_file() as log, FolderLock(folder) as lock:
        checkpoint = checkpoint_to_resume(folder, resume)
        measure = partial(measure_speed, overridden_keys=user.overridden_keys)
        if checkpoint:
            plan = plan_resumed_run(user, checkpoint, measure, augmentations)
        else:
            plan = plan_new_run(user, measure, augmentations, largest_batch_that_fits)

        if is_finished(plan):
            logger.info(
                "This run has already finished. To go on, give --minutes, or raise --epochs or "
                "SOLVER.MAX_ITER."
            )
        else:
            require_best_checkpoint(folder)
            # A deadline comes from timing such steps. Only a GPU's memory is then still in doubt.
            if not (plan.deadline and plan.cfg.MODEL.DEVICE == "cpu"):
                dry_run(plan, user.overridden_keys)
            lock.claim()
            log.open(folder.path)
            try:
                run_training(plan, hooks)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                raise out_of_memory_in_training(plan.cfg) from error
        if comm.is_main_process():
            logger.info(describe_next_step(folder))
    return Run(folder.path)


def describe_next_step(folder: RunFolder) -> str:
    """Return the last line of a finished run's log: its score, and which folder to deploy."""
    summary = json.loads(folder.summary.read_bytes())
    score = primary_metric(summary["scores"]) if summary["scores"] else None
    if score is not None and round(score, 1) == 0:
        return (
            "The model has an AP of 0, so it is of no use yet. Train for longer, and check the "
            f"labels in {folder.path / 'batch.jpg'}."
        )
    merged = folder.merged_best if folder.merged_best.exists() else folder.merged
    if not merged.exists():
        return f"Predict with: repadapter predict {folder.path} IMAGES --output DIR"
    line = f"Deploy {merged} in stock Detectron2"
    if best := summary.get("best"):
        line += f" (validation AP {best['AP']:.1f}, at step {best['step']})"
    if additions := loader_additions(merged):
        line += f", through {merged / SCRIPT_NAME}, which adds the run's {' and '.join(additions)}"
        if best and "stock_AP" in best:
            line += f". Without that script, the AP is {best['stock_AP']:.1f}"
    return line + "."


def check_user_config(user: UserConfig, output: Path | None = None) -> Report:
    """Plan a new run and try one step, as `train` does. Return the data's report, and warnings.

    Args:
        output: a folder for pictures of the labels: a new one, or that of an earlier check.
    """
    if output and read_marker(output).get("kind") != "check":
        require_empty(output)
    with preserve_global_state():
        plan = plan_new_run(user, try_batch_sizes=largest_batch_that_fits)
        sheets = write_label_sheets(output, plan.cfg) if output else []
        dry_run(plan, user.overridden_keys)
    assert plan.data_report, "a dataset folder always has a report"
    warnings = [*plan.data_report.warnings, *auto_config_notes(user, plan.cfg), *plan.warnings]
    return dataclasses.replace(plan.data_report, warnings=warnings, sheets=sheets)


def evaluate_user_config(user: UserConfig, weights: str = "") -> Scores:
    """Do `train --eval-only`: score `weights`, else the run in OUTPUT_DIR, else MODEL.WEIGHTS."""
    folder = RunFolder(user.cfg.OUTPUT_DIR)
    source = weights or (folder.path if folder.model_path() else user.cfg.MODEL.WEIGHTS)
    if not source:
        raise UserError(f"Nothing to score: no checkpoint in {folder.path}, and no MODEL.WEIGHTS.")
    with preserve_global_state(), log_file() as log:
        setup = plan_evaluation(user, source)
        log.open(folder.path)
        results = evaluate_model(setup.cfg, build_inference_model(setup), setup.cfg.DATASETS.TEST)
        save_scores(folder.path, results)
    return results[0].scores if results else {}
