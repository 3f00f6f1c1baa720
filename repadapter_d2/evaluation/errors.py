"""Sort what the matching left unmatched into kinds of error, after TIDE (Bolya et al., 2020)."""

from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

import numpy as np
from pycocotools import mask as mask_util

from .matching import EvalResult, Matches, average_precision, group_indices

#: A detection is "on" an object from FOREGROUND_IOU up, and "near" it from BACKGROUND_IOU up.
FOREGROUND_IOU, BACKGROUND_IOU = 0.5, 0.1


class Kind(IntEnum):
    """The outcome of a detection or an object. In lower case, these are keys in scores.json."""

    #: An object that no detection is on.
    MISSED = 0
    #: A detection that is near no object.
    BACKGROUND = 1
    #: The only detection, or the most confident one, on an object of another class.
    CLASS = 2
    #: A detection that is near an object of its class, but not on it.
    LOOSE = 3
    #: A further detection, of any class, on an object.
    DUPLICATE = 4
    #: A detection that is only near an object of another class.
    BOTH = 5
    TRUE_POSITIVE = 6
    #: A detection that matches a crowd or a difficult object.
    IGNORED = 7


ERROR_KINDS = tuple(kind for kind in Kind if kind < Kind.TRUE_POSITIVE)


@dataclass
class Cases:
    """The entries of the confusion matrix, for all confidence thresholds at once.

    Each array has one value per case: a detection, a missed object, or the two as a pair. A case
    counts at the thresholds in (low, high]. At any one threshold, each object is in the row of its
    class once, and each detection that is kept is in the column of its class once.
    """

    kind: np.ndarray
    image: np.ndarray
    #: The matrix's row and column: a class, or the number of classes for "none".
    true_class: np.ndarray
    predicted_class: np.ndarray
    #: Indices into the detections and the objects of `Matches`, or -1.
    detection: np.ndarray
    object: np.ndarray
    low: np.ndarray
    high: np.ndarray

    def at(self, threshold: float) -> np.ndarray:
        """Return a mask of the cases that count at this confidence threshold."""
        return (self.low < threshold) & (threshold <= self.high)

    def count(
        self, thresholds: np.ndarray, groups: np.ndarray, size: int, rows: np.ndarray | None = None
    ) -> np.ndarray:
        """Return (size, thresholds): how many cases each group has at each ascending threshold.

        Args:
            groups: each case's group, from 0 to `size` - 1.
            rows: count only the cases that this selects. `groups` is then for those alone.
        """
        selected = slice(None) if rows is None else rows
        changes = np.zeros((size, len(thresholds) + 1), int)
        np.add.at(changes, (groups, np.searchsorted(thresholds, self.low[selected], "right")), 1)
        np.add.at(changes, (groups, np.searchsorted(thresholds, self.high[selected], "right")), -1)
        return changes.cumsum(axis=1)[:, :-1]


@dataclass
class ErrorBreakdown:
    """Each detection's outcome (true positive or kind of error), and the object that it is on."""

    matches: Matches
    #: (detections,): its Kind, the object that it is on or near (or -1), and their IoU.
    kind: np.ndarray
    target: np.ndarray
    iou: np.ndarray
    #: (objects,): the confidence of its true positive, or 0.
    tp_score: np.ndarray

    @cached_property
    def cases(self) -> Cases:
        """The confusion matrix's entries: one for each detection, and for each possible miss."""
        matches, none = self.matches, self.matches.object_counts.shape[1]
        counted = np.flatnonzero(self.kind != Kind.IGNORED)
        confused = np.flatnonzero(self.kind == Kind.CLASS)
        # Once the threshold is low enough to keep an object's true positive too, the more
        # confident detection of the wrong class is one too many.
        superseded = confused[self.tp_score[self.target[confused]] > 0]
        # So it has two cases: a wrong class above that threshold, and a duplicate up to it.
        superseded_at = np.zeros(len(self.kind))
        superseded_at[superseded] = self.tp_score[self.target[superseded]]

        objects = np.flatnonzero(~matches.object_ignored)
        found_up_to = self.tp_score.copy()
        found_up_to[self.target[confused]] = matches.score[confused]

        rows = np.concatenate([counted, superseded])
        kind = np.concatenate([self.kind[counted], np.full(len(superseded), Kind.DUPLICATE)])
        true_class = np.full(len(rows), none)
        has_row = np.isin(kind, (Kind.TRUE_POSITIVE, Kind.CLASS))
        true_class[has_row] = matches.object_label[self.target[rows[has_row]]]
        # For the detections, the duplicates and the misses: the thresholds at which each counts.
        low = [superseded_at[counted], np.zeros(len(superseded)), found_up_to[objects]]
        high = [matches.score[counted], superseded_at[superseded], np.ones(len(objects))]
        return Cases(
            kind=np.concatenate([kind, np.full(len(objects), Kind.MISSED)]),
            image=np.concatenate([matches.image[rows], matches.object_image[objects]]),
            true_class=np.concatenate([true_class, matches.object_label[objects]]),
            predicted_class=np.concatenate([matches.label[rows], np.full(len(objects), none)]),
            detection=np.concatenate([rows, np.full(len(objects), -1)]),
            object=np.concatenate([self.target[rows], objects]),
            low=np.concatenate(low),
            high=np.concatenate(high),
        )

    def counts(self, threshold: float) -> dict[Kind, int]:
        """Return how many cases of each kind there are at a confidence threshold."""
        counts = np.bincount(self.cases.kind[self.cases.at(threshold)], minlength=len(Kind))
        return {kind: int(counts[kind]) for kind in Kind}

    def errors_per_image(self, threshold: float) -> np.ndarray:
        is_error = self.cases.at(threshold) & (self.cases.kind != Kind.TRUE_POSITIVE)
        return np.bincount(self.cases.image[is_error], minlength=len(self.matches.object_counts))

    @cached_property
    def ap50_lost(self) -> dict[Kind, float]:
        """For each kind of error, the AP50 that fixing only that kind would add."""
        actual = self._ap50_after_fixing(None)
        return {kind: max(self._ap50_after_fixing(kind) - actual, 0.0) for kind in ERROR_KINDS}

    def _ap50_after_fixing(self, fixed: Kind | None) -> float:
        """Return the AP50 with all errors of one kind corrected, or as it is for None.

        This relies on the detections being sorted by falling confidence.
        """
        matches = self.matches
        label, tp = matches.label.copy(), self.kind == Kind.TRUE_POSITIVE
        is_kept = (self.kind != Kind.IGNORED) & (self.kind != fixed)
        is_wanted = ~matches.object_ignored
        if fixed in (Kind.CLASS, Kind.LOOSE):
            # An object's most confident such detection becomes its true positive, unless it has
            # a more confident one already.
            rows = np.flatnonzero(self.kind == fixed)
            rows = rows[np.unique(self.target[rows], return_index=True)[1]]
            rows = rows[matches.score[rows] > self.tp_score[self.target[rows]]]
            is_kept[tp & np.isin(self.target, self.target[rows])] = False
            label[rows] = matches.object_label[self.target[rows]]
            tp[rows] = is_kept[rows] = True
        elif fixed == Kind.MISSED:
            # Only objects with no detection at any confidence, not even one that could be fixed.
            is_attempt = np.isin(self.kind, (Kind.TRUE_POSITIVE, Kind.CLASS, Kind.LOOSE))
            is_wanted &= np.isin(np.arange(len(is_wanted)), self.target[is_attempt])

        classes = matches.object_counts.shape[1]
        totals = np.bincount(matches.object_label[is_wanted], minlength=classes)
        tp, by_class = tp[is_kept], group_indices(label[is_kept], classes)
        aps = []
        for index in np.flatnonzero(matches.object_counts.any(axis=0)):
            ranks = np.flatnonzero(tp[by_class[index]]) + 1
            if totals[index]:
                aps.append(average_precision(np.arange(1, len(ranks) + 1), ranks, totals[index]))
            else:  # All were missed, so nothing is left to find.
                aps.append(np.array(0.0 if len(by_class[index]) else 1.0))
        return 100 * float(np.mean(aps)) if aps else 0.0


def break_down_errors(result: EvalResult, task: str | None = None) -> ErrorBreakdown:
    """Give each detection its kind, by the IoU of `task`: by default, the result's `error_task`."""
    task = task or result.error_task
    matches, shape = result.matches[task], "segmentation" if task == "segm" else "bbox"
    is_tp = matches.tp[0]
    kind = np.select(
        [is_tp, matches.ignored[0]], [Kind.TRUE_POSITIVE, Kind.IGNORED], Kind.BACKGROUND
    )
    target = np.where(is_tp, matches.matched_object, -1)
    target_iou = np.zeros(len(kind))
    tp_score = np.zeros(len(matches.objects))
    tp_score[target[is_tp]] = matches.score[is_tp]

    for rows, objects in zip(matches.detections_by_image, matches.objects_by_image, strict=True):
        rows, objects = rows[kind[rows] != Kind.IGNORED], objects[~matches.object_ignored[objects]]
        if not (len(rows) and len(objects)):
            continue
        iou = mask_util.iou(
            [matches.detections[row][shape] for row in rows],
            [matches.objects[index][shape] for index in objects],
            [0] * len(objects),
        )
        columns = np.searchsorted(objects, target[rows])
        is_fp = ~is_tp[rows]
        same_class = matches.label[rows[is_fp], None] == matches.object_label[objects]
        kind[rows[is_fp]], columns[is_fp] = classify_false_positives(
            iou[is_fp], same_class, matches.score[rows[is_fp]], tp_score[objects]
        )
        target[rows] = np.where(kind[rows] == Kind.BACKGROUND, -1, objects[columns])
        target_iou[rows] = iou[np.arange(len(rows)), columns]
    return ErrorBreakdown(matches, kind, target, target_iou, tp_score)


def classify_false_positives(
    iou: np.ndarray, same_class: np.ndarray, scores: np.ndarray, tp_score: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the Kind of each false positive in one image, and the object that it is about.

    Args:
        iou, same_class: (false positives, objects).
        scores: the confidences of the false positives, falling.
        tp_score: the confidence of each object's true positive, or 0.
    """
    own_iou, best_iou = iou * same_class, iou.max(axis=1)
    kind = np.select(
        [
            best_iou >= FOREGROUND_IOU,
            own_iou.max(axis=1) >= BACKGROUND_IOU,
            best_iou >= BACKGROUND_IOU,
        ],
        [Kind.DUPLICATE, Kind.LOOSE, Kind.BOTH],
        Kind.BACKGROUND,
    )
    target = np.where(kind == Kind.LOOSE, own_iou.argmax(axis=1), iou.argmax(axis=1))
    best_score = tp_score.copy()
    for row in np.flatnonzero(kind == Kind.DUPLICATE):
        candidates = iou[row] * (~same_class[row] & (best_score < scores[row]))
        if candidates.max() >= FOREGROUND_IOU:
            kind[row], target[row] = Kind.CLASS, candidates.argmax()
            best_score[target[row]] = scores[row]
    return kind, target
