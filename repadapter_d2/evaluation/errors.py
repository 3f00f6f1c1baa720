"""What each kind of mistake costs, as TIDE (Bolya et al., 2020) divides them. On boxes, at AP50."""

from dataclasses import dataclass

import numpy as np
from detectron2.structures import BoxMode
from pycocotools import mask as mask_util

from .matching import EvalResult, average_precision

#: The overlaps from which a box is on an object, and up to which it is on the background.
ON, OFF = 0.5, 0.1
KINDS = {
    "missed": "Missed objects",
    "background": "False alarms",
    "class": "Wrong classes",
    "loose": "Loose boxes",
    "duplicate": "Duplicates",
    "both": "Wrong class and loose",
}


@dataclass
class ErrorBreakdown:
    #: For each detection of `Matches`: a key of KINDS, "hit" or "ignored".
    kind: np.ndarray
    #: For each kind: how many there are, and the AP50 that mending only those would add.
    counts: dict[str, int]
    costs: dict[str, float]
    #: (true class, predicted class) at the threshold. The last row and column are "nothing".
    confusion: np.ndarray


def find_mistakes(outcome: EvalResult, threshold: float) -> ErrorBreakdown:
    matches, classes = outcome.matches["bbox"], len(outcome.classes)
    boxes = np.reshape([x["bbox"] for _, found in outcome.images for x in found], (-1, 4))
    truth = [(i, x) for i, (record, _) in enumerate(outcome.images) for x in record["annotations"]]
    labels = np.array([x["category_id"] for _, x in truth], int)
    real = np.array([not (x.get("iscrowd") or x.get("difficult")) for _, x in truth], bool)
    true_boxes = [BoxMode.convert(x["bbox"], x["bbox_mode"], BoxMode.XYWH_ABS) for _, x in truth]
    kind = np.where(matches.counts[0], np.where(matches.hit[0], "hit", "background"), "ignored")
    target, confusion = np.full(len(kind), -1), np.zeros((classes + 1, classes + 1), int)

    images = len(outcome.images)
    by_image = zip(
        grouped(matches.image, images), grouped([i for i, _ in truth], images), strict=True
    )
    for rows, objects in by_image:
        rows, objects = rows[kind[rows] != "ignored"], objects[real[objects]]
        iou = np.zeros((len(rows), len(objects)))
        if iou.size:
            own = np.array([true_boxes[i] for i in objects], float)
            iou = mask_util.iou(boxes[matches.place[rows]], own, [0] * len(objects))
        for row, overlaps in zip(rows, iou, strict=True):
            if kind[row] != "hit" and overlaps.size:
                kind[row], at = classify(overlaps, labels[objects] == matches.label[row])
                target[row] = objects[at]
        sure = matches.score[rows] >= threshold
        confuse(confusion, iou[sure], labels[objects], matches.label[rows][sure])

    unfound = real & ~np.isin(np.arange(len(truth)), list(matches.found))
    mendable = np.isin(kind, ("class", "loose"))
    missed = unfound & ~np.isin(np.arange(len(truth)), target[mendable])
    # Of the boxes that could be mended into one object, only the surest becomes a hit.
    candidates = np.flatnonzero(mendable)[unfound[target[mendable]]]
    firsts = candidates[np.unique(target[candidates], return_index=True)[1]]

    def ap50(mended: str) -> float:
        label, hit, counts = (
            matches.label.copy(),
            kind == "hit",
            ~np.isin(kind, ("ignored", mended)),
        )
        rows = firsts[kind[firsts] == mended]
        label[rows], hit[rows], counts[rows] = labels[target[rows]], True, True
        totals = np.bincount(labels[real & ~(missed & (mended == "missed"))], minlength=classes)
        each = [
            # A class of which all were missed has nothing left to find, or to get wrong.
            average_precision(hit[label == c], counts[label == c], int(totals[c]))
            if totals[c]
            else float(not counts[label == c].any())
            for c in np.unique(labels[real])
        ]
        return 100 * float(np.mean(each or [0]))

    counts = {name: int((kind == name).sum()) for name in KINDS} | {"missed": int(missed.sum())}
    return ErrorBreakdown(
        kind, counts, {name: max(ap50(name) - ap50(""), 0) for name in KINDS}, confusion
    )


def classify(overlaps: np.ndarray, same_class: np.ndarray) -> tuple[str, int]:
    """Why a detection is no hit, and which object it is nearest to being."""
    own, other = overlaps * same_class, overlaps * ~same_class
    if OFF <= own.max() < ON:
        return "loose", int(own.argmax())
    if other.max() >= ON:
        return "class", int(other.argmax())
    return "duplicate" if own.max() >= ON else "background" if overlaps.max() <= OFF else "both", 0


def confuse(table: np.ndarray, iou: np.ndarray, true: np.ndarray, predicted: np.ndarray) -> None:
    """Add one image. Each detection, surest first, takes a free object, of its class if it can."""
    free = np.ones(len(true), bool)
    for overlaps, label in zip(iou, predicted, strict=True):
        merit = (overlaps + (true == label)) * (free & (overlaps >= ON))
        if merit.any():
            free[merit.argmax()] = False
        table[true[merit.argmax()] if merit.any() else -1, label] += 1
    np.add.at(table, (true[free], -1), 1)


def grouped(owners: "np.ndarray | list[int]", count: int) -> list[np.ndarray]:
    """For each owner, the places where it stands, in order."""
    owners = np.asarray(owners, int)
    return np.split(
        owners.argsort(kind="stable"), np.bincount(owners, minlength=count).cumsum()[:-1]
    )
