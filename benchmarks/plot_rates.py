"""Plot AP against learning rate from `repadapter compare` folders whose rows set SOLVER.BASE_LR.

python benchmarks/plot_rates.py OUTPUT.png FOLDER...
"""

import json
import re
import sys
from collections import defaultdict
from pathlib import Path

from matplotlib.figure import Figure

from repadapter_d2.evaluation.curves import save_figure

RATE = re.compile(r"[:,]SOLVER\.BASE_LR=([^,]+)")


def main(output, *folders):
    figure = Figure(figsize=(5 * len(folders), 4.6), layout="constrained")
    for axis, folder in zip(
        figure.subplots(1, len(folders), squeeze=False)[0], folders, strict=True
    ):
        rows, curves = json.loads((folder / "results.json").read_bytes())["rows"], defaultdict(list)
        for row in rows:
            if rate := RATE.search(row["method"]):
                curves[RATE.sub("", row["method"])].append((float(rate[1]), row["mean"]))
        for method, points in curves.items():
            width = 3.5 if method == "rep_adapter" else 1.2
            axis.semilogx(*zip(*sorted(points), strict=True), marker=".", lw=width, label=method)
        axis.set(xlabel="learning rate", ylabel=rows[0]["metric"], ylim=(0, None))
        axis.set_title(folder.name, parse_math=False)
    figure.legend(*axis.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    save_figure(figure, output)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
