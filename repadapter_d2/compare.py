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

from .api import train
from .config import as_builtins, flatten
from .errors import Diverged, UserError
from .evaluation.curves import save_figure
from .evaluation.scores import headline
from .files import write_atomically, write_json
from .logs import logger
from .methods import build_method
from .plan.request import load_config
from .runs.folder import RunFolder

DEFAULT_ROW = "default"
#: What Detectron2's own configs do to a backbone.
DEFAULT_OVERRIDES = ["MODEL.TRANSFER.METHOD", "finetune", "MODEL.RESNETS.NORM", "FrozenBN"]
DEFAULT_OVERRIDES += ["MODEL.BACKBONE.FREEZE_AT", "2"]


def compare_methods(
    config_file: str | Path,
    overrides: Sequence[Any],
    data: str | Path | None,
    methods: Sequence[str],
    seeds: Sequence[int | str],
    output: str | Path | None = None,
) -> list[dict[str, Any]]:
    """Run each row, "NAME" or "NAME:KEY=VALUE,...", at each seed. Finished runs are skipped."""
    if not any(row.partition(":")[0] == DEFAULT_ROW for row in methods):
        methods = [DEFAULT_ROW, *methods]
    folder = Path(output or Path(load_config(config_file, overrides).OUTPUT_DIR) / "compare")
    runs: dict[str, dict[Any, CfgNode]] = {row: {} for row in methods}
    for row, configs in runs.items():
        for seed in seeds:
            cfg = load_config(config_file, [*overrides, *row_overrides(row), "SEED", seed], data)
            place = folder / quote(row, safe="=,") / f"seed_{cfg.SEED}"
            cfg = load_config(cfg, ["OUTPUT_DIR", place])
            build_method(cfg)
            refuse_other_settings(cfg)
            configs[cfg.SEED] = cfg

    rows = []
    for row, configs in runs.items():
        summaries = []
        for seed, cfg in configs.items():
            logger.info(f"\n== {row}, seed {seed}")
            summaries.append(outcome(cfg))
        rows.append(summarise(row, summaries, cfg))
    table = markdown_table(rows)
    write_json(folder / "results.json", {"format": 1, "rows": rows})
    write_atomically(folder / "results.md", table + "\n")
    draw_rows(rows, folder / "results.png")
    logger.info(f"\n{table}\n\nWrote results.md, results.png and results.json to {folder}")
    return rows


def row_overrides(row: str) -> list[str]:
    name, _, settings = row.partition(":")
    overrides = list(DEFAULT_OVERRIDES) if name == DEFAULT_ROW else ["MODEL.TRANSFER.METHOD", name]
    # A comma starts a new setting only before a key, so that values may be lists.
    for setting in re.split(r",(?=[A-Z][A-Z0-9_.]*=)", settings) if settings else []:
        key, equals, value = setting.partition("=")
        if not equals:
            raise UserError(f"Write the method {row!r} as NAME or NAME:KEY=VALUE,KEY=VALUE.")
        overrides += [key, value]
    return overrides


def request(cfg: CfgNode) -> tuple[Path, dict[str, Any]]:
    """Where a run's unresolved settings are kept, and what they are."""
    settings = as_builtins(cfg)
    settings["DATASETS"]["DIR"] = cfg.DATASETS.DIR and str(Path(cfg.DATASETS.DIR).resolve())
    return Path(settings.pop("OUTPUT_DIR")).with_suffix(".json"), settings


def refuse_other_settings(cfg: CfgNode) -> None:
    path, settings = request(cfg)
    if Path(cfg.OUTPUT_DIR).exists() and path.exists():
        # Keys that a later release added are no difference.
        now = dict(flatten(settings))
        for key, value in flatten(json.loads(path.read_bytes())):
            if now.get(key, value) != value:
                raise UserError(
                    f"{cfg.OUTPUT_DIR} was run with {key} {value!r}, not {now[key]!r}. "
                    "Choose another --output."
                )


def outcome(cfg: CfgNode) -> dict[str, Any] | None:
    """A run's summary, after doing what is left of it. None if it diverged."""
    folder = RunFolder(cfg.OUTPUT_DIR)
    diverged = folder.path / "diverged.txt"
    if folder.summary.exists() or diverged.exists():
        logger.info("Already finished.")
    else:
        write_json(*request(cfg))
        try:
            train(cfg, resume=folder.holds_a_run())
        except Diverged as error:
            logger.warning("This run diverged, and counts as 0 AP.")
            write_atomically(diverged, f"{error}\n")
    return json.loads(folder.summary.read_bytes()) if folder.summary.exists() else None


def summarise(row: str, outcomes: list[dict[str, Any] | None], cfg: CfgNode) -> dict[str, Any]:
    task = "keypoint" if cfg.MODEL.KEYPOINT_ON else "mask" if cfg.MODEL.MASK_ON else "box"
    finished = [summary for summary in outcomes if summary]
    if not all(summary["scores"] for summary in finished):
        raise UserError("There is nothing to compare on: DATASETS.TEST is empty.")
    scores = [headline(summary["scores"]) if summary else 0.0 for summary in outcomes]
    return {
        "method": row,
        "metric": f"{task} AP",
        "scores": scores,
        "diverged": len(outcomes) - len(finished),
        "mean": statistics.mean(scores),
        "spread": statistics.stdev(scores) if len(scores) > 1 else 0.0,
        "trainable_parameters": finished[0]["trainable_parameters"] if finished else 0,
        "seconds": statistics.mean([summary["seconds"] for summary in finished] or [0]),
    }


def markdown_table(rows: list[dict[str, Any]]) -> str:
    cells = [
        [
            "`{}`".format(row["method"].replace("|", r"\|").replace("`", "'")),
            f"{row['mean']:.1f} ± {row['spread']:.1f}"
            if row["scores"][1:]
            else f"{row['mean']:.1f}",
            ", ".join(f"{score:.1f}" for score in row["scores"])
            + (f" ({row['diverged']} diverged)" if row["diverged"] else ""),
            f"{row['trainable_parameters'] / 1e6:.2f} M",
            f"{row['seconds'] / 60:.1f} min",
        ]
        for row in rows
    ]
    headers = ["Method", f"{rows[0]['metric']}, mean ± SD", "Each seed", "Trainable", "Time a run"]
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
