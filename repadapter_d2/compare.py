"""Train several methods and seeds on one dataset, and tabulate them."""

import json
import re
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from detectron2.config import CfgNode
from matplotlib.figure import Figure
from tabulate import tabulate

from .api import train_user_config
from .config.defaults import default_values
from .config.load import UserConfig, load_config, read_user_config
from .config.nodes import as_builtins, flatten
from .config.values import coerce_value, parse_overrides
from .evaluation.plots import save_figure
from .evaluation.scores import primary_metric
from .methods import build_method
from .runs.folder import RunFolder
from .utils.errors import Diverged, UserError
from .utils.files import write_atomically, write_json
from .utils.logs import logger

DEFAULT_ROW = "default"
#: What Detectron2's own configs do to a backbone.
DEFAULT_OVERRIDES = {
    "MODEL.TRANSFER.METHOD": "finetune",
    "MODEL.RESNETS.NORM": "FrozenBN",
    "MODEL.BACKBONE.FREEZE_AT": 2,
}


def compare_methods(
    config_file: str | Path,
    overrides: Sequence[Any],
    data: str | Path | None,
    methods: Sequence[str],
    seeds: Sequence[int | str],
    output: str | Path | None = None,
) -> list[dict[str, Any]]:
    """Train each method, "NAME" or "NAME:KEY=VALUE,...", with each seed, and write the table.

    Finished runs are not trained again. Returns the table's rows.
    """
    if not any(method.partition(":")[0] == DEFAULT_ROW for method in methods):
        methods = [DEFAULT_ROW, *methods]
    shared = parse_overrides(overrides)
    folder = Path(output or Path(load_config(config_file, overrides).OUTPUT_DIR) / "compare")
    # Every run is checked before the first one starts.
    runs: dict[str, dict[int, UserConfig]] = {method: {} for method in methods}
    for method, by_seed in runs.items():
        for seed in seeds:
            seed = coerce_value("--seeds", "SEED", seed, default_values())
            run_folder = folder / quote(method, safe="=,") / f"seed_{seed}"
            settings = shared | method_overrides(method) | {"SEED": seed, "OUTPUT_DIR": run_folder}
            user = by_seed[seed] = read_user_config(config_file, settings, data)
            build_method(user.cfg)
            refuse_changed_settings(user.cfg)

    rows = []
    for method, by_seed in runs.items():
        summaries = []
        for seed, user in by_seed.items():
            logger.info(f"\n== {method}, seed {seed}")
            summaries.append(finish_run(user))
        rows.append(summarise_method(method, summaries, user.cfg))
    table = markdown_table(rows)
    write_json(folder / "results.json", {"format": 1, "rows": rows})
    write_atomically(folder / "results.md", table + "\n")
    draw_rows(rows, folder / "results.png")
    logger.info(f"\n{table}\n\nWrote results.md, results.png and results.json to {folder}")
    return rows


def method_overrides(method: str) -> dict[str, Any]:
    """Return the config keys that "NAME" or "NAME:KEY=VALUE,..." stands for."""
    name, _, settings = method.partition(":")
    overrides: dict[str, Any] = {"MODEL.TRANSFER.METHOD": name}
    if name == DEFAULT_ROW:
        overrides = dict(DEFAULT_OVERRIDES)
    # A comma starts a new setting only before a key, so that values may be lists.
    for setting in re.split(r",(?=[A-Z][A-Z0-9_.]*=)", settings) if settings else []:
        key, equals, value = setting.partition("=")
        if not equals:
            raise UserError(f"Write the method {method!r} as NAME or NAME:KEY=VALUE,KEY=VALUE.")
        overrides[key] = value
    return overrides


def settings_file(cfg: CfgNode) -> Path:
    """Return the file, beside a run's folder, that keeps the settings that it was started with."""
    return Path(cfg.OUTPUT_DIR).with_suffix(".json")


def comparable_settings(cfg: CfgNode) -> dict[str, Any]:
    """Return the config in a form that does not depend on the working directory."""
    settings = as_builtins(cfg)
    del settings["OUTPUT_DIR"]
    if cfg.DATASETS.DIR:
        settings["DATASETS"]["DIR"] = str(Path(cfg.DATASETS.DIR).resolve())
    return settings


def refuse_changed_settings(cfg: CfgNode) -> None:
    """Refuse to reuse a run that was started with other settings."""
    if not (Path(cfg.OUTPUT_DIR).exists() and settings_file(cfg).exists()):
        return
    now = dict(flatten(comparable_settings(cfg)))
    for key, value in flatten(json.loads(settings_file(cfg).read_bytes())):
        if key in now and now[key] != value:
            raise UserError(
                f"{cfg.OUTPUT_DIR} was run with {key} {value!r}, not {now[key]!r}. "
                "Choose another --output."
            )


def finish_run(user: UserConfig) -> dict[str, Any] | None:
    """Train what is left of a run. Return its summary, or None if it diverged."""
    folder = RunFolder(user.cfg.OUTPUT_DIR)
    diverged = folder.path / "diverged.txt"
    if folder.summary.exists() or diverged.exists():
        logger.info("Already finished.")
    else:
        write_json(settings_file(user.cfg), comparable_settings(user.cfg))
        try:
            train_user_config(user, resume=folder.holds_a_run())
        except Diverged as error:
            logger.warning("This run diverged, and counts as 0 AP.")
            write_atomically(diverged, f"{error}\n")
    return json.loads(folder.summary.read_bytes()) if folder.summary.exists() else None


def summarise_method(
    method: str, summaries: list[dict[str, Any] | None], cfg: CfgNode
) -> dict[str, Any]:
    """Return one row of the table from the summaries of a method's runs."""
    task = "box"
    if cfg.MODEL.KEYPOINT_ON:
        task = "keypoint"
    elif cfg.MODEL.MASK_ON:
        task = "mask"
    finished = [summary for summary in summaries if summary]
    if not all(summary["scores"] for summary in finished):
        raise UserError("There is nothing to compare on: DATASETS.TEST is empty.")
    scores = [primary_metric(summary["scores"]) if summary else 0.0 for summary in summaries]
    return {
        "method": method,
        "metric": f"{task} AP",
        "scores": scores,
        "diverged": len(summaries) - len(finished),
        "mean": statistics.mean(scores),
        "spread": statistics.stdev(scores) if len(scores) > 1 else 0.0,
        "trainable_parameters": finished[0]["trainable_parameters"] if finished else 0,
        "seconds": statistics.mean([summary["seconds"] for summary in finished] or [0]),
    }


def markdown_table(rows: list[dict[str, Any]]) -> str:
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
        cells.append([f"`{name}`", mean, each_seed, parameters, f"{row['seconds'] / 60:.1f} min"])
    headers = [
        "Method",
        f"{rows[0]['metric']}, mean ± SD",
        "Each seed",
        "Trainable",
        "Time per run",
    ]
    return tabulate(cells, headers, tablefmt="github", disable_numparse=True)


def draw_rows(rows: list[dict[str, Any]], path: Path) -> None:
    figure = Figure(figsize=(9, 1.2 + 0.5 * len(rows)), layout="constrained")
    axis = figure.subplots()
    for y, row in enumerate(rows):
        axis.errorbar(row["mean"], y, xerr=row["spread"], fmt="o", color="C0", capsize=4)
        axis.plot(row["scores"], [y] * len(row["scores"]), "|", color="grey")
    labels = [re.sub(r"[:,](?=[A-Z])", "\n", row["method"]) for row in rows]
    axis.set_yticks(range(len(rows)), labels, parse_math=False, fontsize=8)
    axis.set(xlabel=f"{rows[0]['metric']}: mean, SD and each seed", ylim=(len(rows) - 0.5, -0.5))
    save_figure(figure, path)
