"""Train several methods and seeds on one dataset, and tabulate them."""

import itertools
import json
import re
import statistics
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from detectron2.config import CfgNode
from matplotlib.figure import Figure
from tabulate import tabulate

from .api import train_user_config
from .config.defaults import default_values
from .config.load import DataFolders, UserConfig, load_config, read_user_config
from .config.nodes import as_builtins, flatten
from .config.values import coerce_value, parse_overrides
from .data.catalog import content_digest, label_requirements, load_datasets
from .evaluation.evaluate import model_tasks
from .evaluation.label_curve import doublings, draw_label_curves
from .evaluation.plots import save_figure
from .evaluation.scores import TITLES, primary_metric, primary_task
from .methods import build_method
from .runs.folder import RunFolder
from .trained_run import Run
from .utils.errors import Diverged, UserError
from .utils.files import write_atomically, write_json
from .utils.logs import logger

#: The row that sets no method, and so leaves it to the config or the plan.
PLANNED_ROW = "planned"
#: A planned run's config may start with a frozen phase, in which all methods are the same.
#: And it may leave the flips out of that phase, which would weaken the row `frozen`.
ONE_PHASE: dict[str, Any] = {"SOLVER.FROZEN_ITERS": 0, "INPUT.FLIP_WHILE_FROZEN": True}
DEFAULT_ROW = "default"
#: What Detectron2's own configs do to a backbone.
DEFAULT_OVERRIDES = {
    "MODEL.TRANSFER.METHOD": "finetune",
    "MODEL.RESNETS.NORM": "FrozenBN",
    "MODEL.BACKBONE.FREEZE_AT": 2,
}


class DataDigests(NamedTuple):
    """Hashes of the images and labels that a new run would train on, and be scored on."""

    training: str
    scored: str
    training_images: int


def compare_methods(
    config_file: str | Path | None,
    overrides: Sequence[Any],
    data: DataFolders | None,
    methods: Sequence[str],
    seeds: Sequence[int | str],
    output: str | Path | None = None,
    images: Sequence[int] = (),
    minutes: float | None = None,
) -> list[dict[str, Any]]:
    """Train each method, "NAME" or "NAME:KEY=VALUE,...", with each seed, and write the table.

    A finished run is not trained again, but it is scored again if the data has changed.

    Args:
        images: the numbers of images to train on. Several give a curve of AP against them.
        minutes: the time of each run.

    Returns:
        The table's rows.
    """
    counts = sorted(set(images))
    if counts and counts[0] < 1:
        raise UserError(f"--images takes numbers of images, not {counts[0]}.")
    is_curve = len(counts) > 1
    if not is_curve and not any(method.partition(":")[0] == DEFAULT_ROW for method in methods):
        methods = [DEFAULT_ROW, *methods]
    folder = Path(output or Path(load_config(config_file, overrides).OUTPUT_DIR) / "compare")
    # Every run is checked before the first one starts.
    runs: dict[tuple[str, int], dict[int, UserConfig]] = defaultdict(dict)
    for method, count, seed in itertools.product(methods, counts or [0], seeds):
        seed = coerce_value("--seeds", "SEED", seed, default_values())
        row_folder = folder / quote(method, safe="=,") / (f"images_{count}" if is_curve else "")
        settings = {} if method.partition(":")[0] == PLANNED_ROW else dict(ONE_PHASE)
        settings |= parse_overrides(overrides) | method_overrides(method)
        settings |= {"DATASETS.MAX_TRAIN_IMAGES": count} if count else {}
        settings |= {"SEED": seed, "OUTPUT_DIR": row_folder / f"seed_{seed}"}
        user = runs[method, count][seed] = read_user_config(config_file, settings, data, minutes)
        build_method(user.cfg)
        refuse_changed_settings(user)
    configs = [user.cfg for by_seed in runs.values() for user in by_seed.values()]
    digests = digest_each_runs_data(configs)
    refuse_mixed_training_data(configs, digests)

    rows = []
    for (method, count), by_seed in runs.items():
        summaries = []
        for seed, user in by_seed.items():
            logger.info(f"\n== {method}, seed {seed}" + (f", {count} images" if count else ""))
            summaries.append(finish_run(user, digests[user.cfg.OUTPUT_DIR]))
        row = summarise_method(method, summaries, user.cfg)
        rows.append(row | {"images": digests[user.cfg.OUTPUT_DIR].training_images})
    gains = doublings(rows) if is_curve else []
    text = "\n\n".join([markdown_table(rows, is_curve), *map(str, gains)])
    content = {"format": 1, "rows": rows, "doubling": [each._asdict() for each in gains]}
    write_json(folder / "results.json", content)
    write_atomically(folder / "results.md", text + "\n")
    (draw_label_curves if is_curve else draw_rows)(rows, folder / "results.png")
    logger.info(f"\n{text}\n\nWrote results.md, results.png and results.json to {folder}")
    return rows


def method_overrides(method: str) -> dict[str, Any]:
    """Return the config keys that "NAME" or "NAME:KEY=VALUE,..." stands for."""
    name, _, settings = method.partition(":")
    overrides: dict[str, Any] = {} if name == PLANNED_ROW else {"MODEL.TRANSFER.METHOD": name}
    if name == DEFAULT_ROW:
        overrides = dict(DEFAULT_OVERRIDES)
    # A comma starts a new setting only before a key, so that values may be lists.
    assignments = re.split(r",(?=[A-Z][A-Z0-9_.]*=)", settings) if settings else []
    for setting in assignments:
        key, equals, value = setting.partition("=")
        if not equals:
            raise UserError(f"Write the method {method!r} as NAME or NAME:KEY=VALUE,KEY=VALUE.")
        overrides[key] = value
    return overrides


def settings_file(cfg: CfgNode) -> Path:
    """Return the file, beside a run's folder, that keeps the settings that it was started with."""
    return Path(cfg.OUTPUT_DIR).with_suffix(".json")


def comparable_settings(user: UserConfig) -> dict[str, Any]:
    """Return the config in a form that does not depend on the working directory."""
    cfg = user.cfg
    settings: dict[str, Any] = as_builtins(cfg) | {"--minutes": user.minutes}
    del settings["OUTPUT_DIR"]
    if cfg.DATASETS.DIR:
        settings["DATASETS"]["DIR"] = str(Path(cfg.DATASETS.DIR).resolve())
    settings["DATASETS"]["EXTRA_DIRS"] = [str(Path(x).resolve()) for x in cfg.DATASETS.EXTRA_DIRS]
    return settings


def read_settings(cfg: CfgNode) -> dict[str, Any]:
    """Return what `settings_file` holds, or {} if the run has not been started."""
    has_started = Path(cfg.OUTPUT_DIR).exists() and settings_file(cfg).exists()
    return json.loads(settings_file(cfg).read_bytes()) if has_started else {}


def refuse_changed_settings(user: UserConfig) -> None:
    """Refuse to reuse a run that was started with other settings."""
    cfg, now = user.cfg, dict(flatten(comparable_settings(user)))
    for key, value in flatten(read_settings(cfg)):
        if key in now and now[key] != value:
            raise UserError(
                f"{cfg.OUTPUT_DIR} was run with {key} {value!r}, not {now[key]!r}. "
                "Choose another --output."
            )


def digest_each_runs_data(configs: list[CfgNode]) -> dict[str, DataDigests]:
    """Hash each run's data, by OUTPUT_DIR. Data that several runs read alike is loaded once."""
    by_data: dict[str, DataDigests] = {}
    by_run = {}
    for cfg in configs:
        key = repr((cfg.DATASETS, label_requirements(cfg)))
        if key not in by_data:
            datasets = load_datasets(cfg)
            training, scored = map(content_digest, (datasets.train_names, datasets.test_names))
            by_data[key] = DataDigests(training, scored, len(datasets.train_records))
        by_run[cfg.OUTPUT_DIR] = by_data[key]
    return by_run


def refuse_mixed_training_data(configs: list[CfgNode], digests: dict[str, DataDigests]) -> None:
    """Refuse to train more runs if the training data has changed since others were trained."""
    outdated = [
        cfg.OUTPUT_DIR
        for cfg in configs
        if read_settings(cfg).get("training_data") not in (None, digests[cfg.OUTPUT_DIR].training)
    ]
    if not outdated:
        return
    change = f"The training data has changed since {outdated[0]} was trained"
    if not all(map(has_ended, configs)):
        raise UserError(
            f"{change}, so further runs would not be comparable. Choose another --output."
        )
    logger.info(f"{change}. To train on the new data, choose another --output.")


def diverged_file(cfg: CfgNode) -> Path:
    return Path(cfg.OUTPUT_DIR) / "diverged.txt"


def has_ended(cfg: CfgNode) -> bool:
    """Return whether the run has finished or diverged."""
    return RunFolder(cfg.OUTPUT_DIR).summary.exists() or diverged_file(cfg).exists()


def finish_run(user: UserConfig, data: DataDigests) -> dict[str, Any] | None:
    """Train what is left of a run. Return its summary, or None if it diverged."""
    cfg, folder = user.cfg, RunFolder(user.cfg.OUTPUT_DIR)
    had_ended = has_ended(cfg)
    if had_ended:
        logger.info("Already finished.")
    else:
        write_json(settings_file(cfg), comparable_settings(user) | {"training_data": data.training})
        try:
            train_user_config(user, resume=folder.holds_a_run())
        except Diverged as error:
            logger.warning("This run diverged, and counts as 0 AP.")
            write_atomically(diverged_file(cfg), f"{error}\n")
    if not folder.summary.exists():
        return None
    summary = json.loads(folder.summary.read_bytes())
    if had_ended and summary["scores"] and summary.get("scored_data") != data.scored:
        logger.info("Its scores may be of other data, so it is scored again.")
        split = {"DATASETS.EVAL_SPLIT": cfg.DATASETS.EVAL_SPLIT}
        summary["scores"] = Run(folder.path, cfg.MODEL.DEVICE).evaluate(options=split)
    return summary


def summarise_method(
    method: str, summaries: list[dict[str, Any] | None], cfg: CfgNode
) -> dict[str, Any]:
    """Return one row of the table from the summaries of a method's runs."""
    finished = [summary for summary in summaries if summary]
    if not all(summary["scores"] for summary in finished):
        raise UserError("There is nothing to compare on: DATASETS.TEST is empty.")
    scores = [primary_metric(summary["scores"]) if summary else 0.0 for summary in summaries]
    task = primary_task(finished[0]["scores"]) if finished else model_tasks(cfg)[-1]
    return {
        "method": method,
        "metric": f"{TITLES[task]} AP",
        "scores": scores,
        "diverged": len(summaries) - len(finished),
        "mean": statistics.mean(scores),
        "spread": statistics.stdev(scores) if len(scores) > 1 else 0.0,
        "trainable_parameters": finished[0]["trainable_parameters"] if finished else 0,
        "seconds": statistics.mean([summary["seconds"] for summary in finished] or [0]),
    }


def markdown_table(rows: list[dict[str, Any]], with_images: bool = False) -> str:
    """Return the rows as the table of results.md."""
    cells = []
    for row in rows:
        name = row["method"].replace("|", r"\|").replace("`", "'")
        mean = f"{row['mean']:.1f}"
        if len(row["scores"]) > 1:
            mean += f" ± {row['spread']:.1f}"
        each_seed = ", ".join(f"{score:.1f}" for score in row["scores"])
        if row["diverged"]:
            each_seed += f" ({row['diverged']} diverged)"
        parameters = f"{row['trainable_parameters'] / 1e6:.2f} M"
        name = f"`{name}`, {row['images']} images" if with_images else f"`{name}`"
        cells.append([name, mean, each_seed, parameters, f"{row['seconds'] / 60:.1f} min"])
    headers = [
        "Method",
        f"{rows[0]['metric']}, mean ± SD",
        "Each seed",
        "Trainable",
        "Time per run",
    ]
    return tabulate(cells, headers, tablefmt="github", disable_numparse=True)


def draw_rows(rows: list[dict[str, Any]], path: Path) -> None:
    """Plot each method's mean, standard deviation and seeds."""
    figure = Figure(figsize=(9, 1.2 + 0.5 * len(rows)), layout="constrained")
    axis = figure.subplots()
    for y, row in enumerate(rows):
        axis.errorbar(row["mean"], y, xerr=row["spread"], fmt="o", color="C0", capsize=4)
        axis.plot(row["scores"], [y] * len(row["scores"]), "|", color="grey")
    labels = [re.sub(r"[:,](?=[A-Z])", "\n", row["method"]) for row in rows]
    axis.set_yticks(range(len(rows)), labels, parse_math=False, fontsize=8)
    axis.set(xlabel=f"{rows[0]['metric']}: mean, SD and each seed", ylim=(len(rows) - 0.5, -0.5))
    save_figure(figure, path)
