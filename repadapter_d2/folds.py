"""Cross-validation: train a run for each fold, and score their predictions together."""

import json
import statistics
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml
from detectron2.config import CfgNode
from detectron2.utils import comm

from .api import train_user_config
from .config.load import DataFolders, UserConfig, read_user_config
from .config.nodes import with_overrides
from .config.values import add_flag
from .data.catalog import content_digest, load_datasets
from .evaluation.coco import CocoEvaluator
from .evaluation.evaluate import evaluate_dataset
from .evaluation.label_issues import write_label_issues
from .evaluation.matching import EvalResult
from .evaluation.report.analysis import Analysis
from .evaluation.report.files import scores_content
from .evaluation.scores import TITLES, format_scores, primary_metric, primary_task
from .evaluation.setup import plan_evaluation
from .runs.folder import RunFolder
from .runs.lock import FolderLock
from .trained_run import build_inference_model
from .utils.argument_names import errors_name_arguments
from .utils.comm import from_main_rank
from .utils.errors import UserError
from .utils.files import require_empty, write_json
from .utils.logs import console_log, logger, suppress_logs
from .utils.seeds import preserve_global_state

#: Of folds.json.
FORMAT = 1
#: The keys that decide which images are in which fold.
SPLIT_KEYS = ("FOLDS", "GROUP", "SPLIT_SEED")


@errors_name_arguments()
def cross_validate(
    folds: int,
    config: str | Path | CfgNode | None = None,
    data: DataFolders | None = None,
    output: str | Path | None = None,
    options: Mapping[str, Any] | None = None,
    resume: bool = False,
    minutes: float | None = None,
) -> dict[str, Any]:
    """Train a run for each fold, and return the content of the pooled scores.json.

    The other arguments are those of `train`. `minutes` is for each fold.
    """
    overrides = dict(options or {})
    add_flag(overrides, "output", "OUTPUT_DIR", output)
    add_flag(overrides, "folds", "DATASETS.FOLDS", folds)
    return cross_validate_user_config(read_user_config(config, overrides, data, minutes), resume)


def cross_validate_user_config(user: UserConfig, resume: bool) -> dict[str, Any]:
    """Train the folds that are not finished, and pool all. Every rank must call this."""
    folder = RunFolder(Path(user.cfg.OUTPUT_DIR).expanduser().absolute())
    count, device = user.cfg.DATASETS.FOLDS, user.cfg.MODEL.DEVICE
    if count < 2:
        raise UserError(f"--folds is {count}; it must be 2 or more.")
    if user.cfg.SOLVER.PATIENCE or user.cfg.DATASETS.EVAL_SPLIT != "val":
        raise UserError(
            "--folds scores each fold's last model on that fold. Leave out SOLVER.PATIENCE and "
            "DATASETS.EVAL_SPLIT."
        )
    # A fold that also chose the best checkpoint would be scored too high.
    first = with_keys(user, {"TEST.EVAL_PERIOD": 0, **fold_keys(folder, 1)})
    with console_log(), FolderLock(folder) as lock:
        identity = identify_folds(first, folder, resume)
        lock.claim()
        if comm.is_main_process():
            write_json(folder.folds, identity)
        try:
            for number in range(1, count + 1):
                logger.info(f"\n== Fold {number} of {count}")
                if not from_main_rank(folder.fold(number).summary.exists()):
                    own = first if number == 1 else like_first_fold(folder, number, device)
                    train_user_config(own, resume=folder.fold(number).holds_a_run())
        except UserError:
            if comm.is_main_process() and not folder.fold(1).path.exists():
                folder.folds.unlink()  # The first run was refused, so nothing has begun.
            raise
        results = [score_fold(folder.fold(number), device) for number in range(1, count + 1)]
        return from_main_rank(write_pooled(folder, results) if comm.is_main_process() else {})


def with_keys(user: UserConfig, settings: dict[str, Any]) -> UserConfig:
    keys = user.overridden_keys.union(settings)
    return replace(user, cfg=with_overrides(user.cfg, settings), overridden_keys=keys)


def fold_keys(folder: RunFolder, number: int) -> dict[str, Any]:
    return {"OUTPUT_DIR": str(folder.fold(number).path), "DATASETS.FOLD": number}


def like_first_fold(folder: RunFolder, number: int, device: str | None) -> UserConfig:
    """Return the config of a later fold: the first one's recipe and steps, as they were run."""
    saved = CfgNode(yaml.safe_load(folder.fold(1).config.read_bytes()))
    return read_user_config(saved, fold_keys(folder, number) | {"MODEL.DEVICE": device})


def identify_folds(first: UserConfig, folder: RunFolder, resume: bool) -> dict[str, Any]:
    """Return the content of folds.json. Refuse a folder that holds anything but these folds."""
    earlier = from_main_rank(json.loads(folder.folds.read_bytes()) if folder.folds.exists() else {})
    if earlier and not resume:
        raise UserError(
            f"{folder.path} holds a cross-validation. Add --resume to go on with it, or choose "
            "another --output."
        )
    if not earlier:
        require_empty(folder.path)
    keys = first.cfg.DATASETS
    with preserve_global_state():
        datasets = load_datasets(first.cfg)
    data = content_digest([*datasets.train_names, *datasets.test_names])
    identity = {"format": FORMAT, "data": data} | {key: keys[key] for key in SPLIT_KEYS}
    if changed := [key for key, value in earlier.items() if identity.get(key) != value]:
        what = "other images or labels" if changed == ["data"] else f"another {changed[-1]}"
        raise UserError(
            f"{folder.path} was started with {what}, so its folds would not fit together. Repeat "
            "its command on its data, or choose another --output."
        )
    return identity


def score_fold(run: RunFolder, device: str | None) -> EvalResult | None:
    """Return the result of a fold's last model on its own fold, on the main rank."""
    with preserve_global_state(), suppress_logs():
        source = run.final if run.final.exists() else run.merged
        setup = plan_evaluation(read_user_config(None, {"MODEL.DEVICE": device}), source)
        return evaluate_dataset(setup.cfg, build_inference_model(setup), setup.cfg.DATASETS.TEST[0])


def write_pooled(folder: RunFolder, folds: list[Any]) -> dict[str, Any]:
    """Score all folds' predictions as one set. Write and log that, with each fold's AP."""
    first: EvalResult = folds[0]
    sigmas = yaml.safe_load(folder.fold(1).config.read_bytes())["TEST"]["KEYPOINT_OKS_SIGMAS"]
    evaluator = CocoEvaluator(first.dataset, first.classes, list(first.matches), False, sigmas)
    scores = evaluator.score([image for fold in folds for image in fold.images])
    pooled = EvalResult(first.dataset, first.classes, scores, evaluator.images, evaluator.matches)
    analysis, task = Analysis(pooled, pooled.threshold), primary_task(scores)
    aps = [primary_metric(fold.scores) for fold in folds]
    content = scores_content(analysis) | {"folds": aps, "folds_spread": statistics.stdev(aps)}
    write_label_issues(folder.path / "label_issues.csv", analysis.label_issues, pooled)
    write_json(folder.path / "scores.json", content)

    low, high = analysis.ap_intervals[task]
    lines = [
        f"\nScores of the {len(folds)} folds together, on {len(pooled.images)} images:",
        format_scores(scores),
        f"The pooled {TITLES[task]} AP is {primary_metric(scores):.1f} (95% interval {low:.1f} to "
        f"{high:.1f}). The folds have {', '.join(f'{ap:.1f}' for ap in aps)}: a mean of "
        f"{statistics.mean(aps):.1f} and a standard deviation of {statistics.stdev(aps):.1f}.",
        pooled.describe_relatives(),
        f"Wrote scores.json and label_issues.csv to {folder.path}",
    ]
    logger.info("\n".join(filter(None, lines)))
    return content
