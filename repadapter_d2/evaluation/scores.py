"""Average AP over classes and IoU thresholds, and print it."""

import numpy as np
from tabulate import tabulate

# "bbox", "segm" or "keypoints", then "AP", "AP50", "AP75" and "AP-<class>", from 0 to 100.
Scores = dict[str, dict[str, float]]

IOU_THRESHOLDS = [percent / 100 for percent in range(50, 100, 5)]
TITLES = {"bbox": "box", "segm": "mask", "keypoints": "keypoint"}


def percent(ap: np.ndarray) -> float:
    """Return the mean in percent, or 0 if there is nothing to average."""
    # Rounded so that a perfect score is 100, whatever the sums' last bits.
    return round(100 * float(ap.mean()), 9) if ap.size else 0.0


def summarise(ap: np.ndarray, classes: list[str]) -> dict[str, float]:
    """Average `ap`, which is (classes, IOU_THRESHOLDS). Leave out classes with NaN: no objects."""
    present = ~np.isnan(ap).any(axis=1)
    scores = {"AP": percent(ap[present])}
    for iou in (50, 75):
        scores[f"AP{iou}"] = percent(ap[present, IOU_THRESHOLDS.index(iou / 100)])
    return scores | {f"AP-{classes[i]}": percent(ap[i]) for i in np.flatnonzero(present)}


def format_scores(results: Scores) -> str:
    """Return a line of overall scores for each task, then a table of AP by class."""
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


def primary_task(scores: Scores) -> str:
    """Return the task that a model is judged by: keypoints, else masks, else boxes."""
    return next(task for task in reversed(TITLES) if task in scores)


def primary_metric(scores: Scores) -> float:
    """Return the keypoint AP, else the mask AP, else the box AP."""
    return scores[primary_task(scores)]["AP"]
