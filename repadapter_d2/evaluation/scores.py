"""Average AP over classes and overlaps, and print it."""

import numpy as np
from tabulate import tabulate

# "bbox" or "segm", then "AP", "AP50", "AP75" and "AP-<class>", from 0 to 100.
Scores = dict[str, dict[str, float]]

IOU_THRESHOLDS = [percent / 100 for percent in range(50, 100, 5)]
TITLES = {"bbox": "box", "segm": "mask", "keypoints": "keypoint"}


def percent(ap: np.ndarray) -> float:
    # Rounded so that a perfect score is 100, whatever the sums' last bits.
    return round(100 * float(ap.mean()), 9) if ap.size else 0.0


def summarise(ap: np.ndarray, classes: list[str]) -> dict[str, float]:
    """`ap` is (classes, OVERLAPS), with NaN for classes with no objects, which are left out."""
    present = ~np.isnan(ap).any(axis=1)
    scores = {"AP": percent(ap[present])}
    for overlap in (50, 75):
        scores[f"AP{overlap}"] = percent(ap[present, IOU_THRESHOLDS.index(overlap / 100)])
    return scores | {f"AP-{classes[i]}": percent(ap[i]) for i in np.flatnonzero(present)}


def format_scores(results: Scores) -> str:
    """A headline for boxes and one for masks, then a table of AP by class."""
    lines, rows = [], {}
    for task, scores in results.items():
        overall = [f"{key} {ap:.1f}" for key, ap in scores.items() if not key.startswith("AP-")]
        lines.append(f"{TITLES[task]} " + ", ".join(overall))
        for key in scores:
            if key.startswith("AP-"):
                rows[key] = [key[3:], *(each.get(key) for each in results.values())]
    if rows:
        headers = ["class", *(f"{TITLES[task]} AP" for task in results)]
        lines.append(tabulate(rows.values(), headers, floatfmt=".1f", disable_numparse=[0]))
    return "\n".join(lines)


def primary_metric(scores: Scores) -> float:
    """Keypoint AP, else mask AP, else box AP."""
    return next(scores[task]["AP"] for task in reversed(TITLES) if task in scores)
