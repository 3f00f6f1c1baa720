"""Measure the AP that `repadapter train` reaches with no config, for several time budgets.

    python benchmarks/no_config.py DATA... --minutes 5 10 20 --output OUTPUT

To measure another version or recipe beside this one, run it again with a `--label`, and with that
version's `--checkout` or the recipe's `--set KEY VALUE`. `taskset` limits the cores. Each result is
appended to the results file, and finished runs are skipped.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path

import yaml
from matplotlib.figure import Figure
from tabulate import tabulate


@dataclass
class Result:
    label: str
    dataset: str
    cores: int
    #: The budget, and the time that the whole command took.
    minutes: float
    minutes_taken: float
    steps: int
    image_size: int
    images_per_second: float
    #: On the validation split: of the masks if the model has them, and else of the boxes.
    ap: float
    ap50: float
    #: Whether the ResNet had trained by the best checkpoint.
    is_adapted: bool


def train_and_score(args: argparse.Namespace, data: Path, cores: int, minutes: float) -> Result:
    run = args.output.absolute() / args.label / f"{data.name}_{cores}x{minutes:g}"
    command = [sys.executable, "-m", "repadapter_d2", "train", "--data", str(data)]
    command += ["--minutes", str(minutes), "OUTPUT_DIR", str(run), "SEED", "1", *args.set]
    started = time.monotonic()
    subprocess.run(command, cwd=args.checkout, check=True)  # `-m` imports from that directory.
    minutes_taken = (time.monotonic() - started) / 60

    summary = json.loads((run / "summary.json").read_text())
    cfg = yaml.safe_load((run / "config.yaml").read_text())
    metrics = map(json.loads, (run / "metrics.json").read_text().splitlines())
    step_seconds = statistics.mean(line["time"] for line in metrics if "time" in line)
    scores = summary["scores"].get("segm") or summary["scores"]["bbox"]
    is_frozen = cfg["MODEL"]["TRANSFER"]["METHOD"] == "frozen"
    return Result(
        args.label,
        data.name,
        cores,
        minutes,
        round(minutes_taken, 1),
        summary["steps"],
        cfg["INPUT"]["MIN_SIZE_TEST"],
        round(cfg["SOLVER"]["IMS_PER_BATCH"] / step_seconds, 2),
        round(scores["AP"], 1),
        round(scores["AP50"], 1),
        not is_frozen and summary["best"]["step"] > cfg["SOLVER"].get("FROZEN_ITERS", 0),
    )


def plot(results: list[Result], path: Path) -> None:
    """Draw AP against minutes, for the runs of one dataset on one number of cores."""
    figure = Figure(figsize=(5, 3.2), layout="constrained")
    axes = figure.subplots()
    labels = dict.fromkeys(each.label for each in results)
    for label, marker in zip(labels, itertools.cycle("os^")):
        points = sorted((each.minutes_taken, each.ap) for each in results if each.label == label)
        axes.plot(*zip(*points, strict=True), marker=marker, label=label)
    axes.set(xlabel="Minutes", ylabel="Validation AP", xlim=(0, None), ylim=(0, None))
    axes.set_title(results[0].dataset, parse_math=False)
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("data", type=Path, nargs="+", help="folders of labelled images")
    add("--minutes", type=float, nargs="+", required=True)
    add("--output", type=Path, required=True, help="for the runs, and a plot of each dataset")
    add("--results", type=Path, help="to go on from (default: in OUTPUT)")
    add("--checkout", type=Path, default=Path(__file__).parents[1], help="of the version to run")
    add("--label", default="this version", help="its name in the table and the plot")
    add("--set", nargs="+", default=[], metavar="KEY VALUE", help="config overrides")
    args = parser.parse_args()

    output, cores = args.output, len(os.sched_getaffinity(0))
    output.mkdir(parents=True, exist_ok=True)
    file = args.results or output / "results.jsonl"
    file.touch()
    results = [Result(**json.loads(line)) for line in file.read_text().splitlines()]
    for data in map(Path.resolve, args.data):
        for minutes in args.minutes:
            done = {(each.label, each.dataset, each.cores, each.minutes) for each in results}
            if (args.label, data.name, cores, minutes) not in done:
                results.append(train_and_score(args, data, cores, minutes))
                with file.open("a") as lines:
                    print(json.dumps(asdict(results[-1])), file=lines)
        comparable = [each for each in results if (each.dataset, each.cores) == (data.name, cores)]
        plot(comparable, output / f"{data.name}.png")
    results.sort(key=lambda each: (each.dataset, each.cores, each.minutes))
    print(tabulate(map(asdict, results), "keys", "github"))


if __name__ == "__main__":
    main()
