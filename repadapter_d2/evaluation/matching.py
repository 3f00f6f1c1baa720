"""What scoring a set leaves: its predictions, how they matched, and what follows from that."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ..data.samples import Record
from .scores import Scores

RECALLS = np.linspace(0, 1, 101)


@dataclass
class Matches:
    """The COCO API's matching. Detections are sorted by score, the surest first."""

    #: For each detection, (D,): its image, class and score, and its place among all predictions.
    image: np.ndarray
    label: np.ndarray
    score: np.ndarray
    place: np.ndarray
    #: (10 overlaps, D): whether it found an object, and whether it counts at all.
    hit: np.ndarray
    counts: np.ndarray
    #: (images, classes): the objects to find.
    objects: np.ndarray
    #: The places among all annotations of the objects that were found at an overlap of 0.5.
    found: set[int]

    @classmethod
    def of(cls, scorer: Any) -> "Matches":
        settings = scorer.params
        cells = [cell for cell in scorer.evalImgs if cell and cell["aRng"] == settings.areaRng[0]]
        objects = np.zeros((len(settings.imgIds), len(settings.catIds)), np.int32)
        for cell in cells:
            objects[cell["image_id"], cell["category_id"]] = (cell["gtIgnore"] == 0).sum()
        keys = [
            (cell["image_id"], cell["category_id"], i - 1) for cell in cells for i in cell["dtIds"]
        ]
        image, label, place = np.array(keys, int).reshape(-1, 3).T
        score = np.array([value for cell in cells for value in cell["dtScores"]], float)
        partner, ignored = (
            np.concatenate([np.zeros((10, 0)), *(cell[key] for cell in cells)], axis=1)
            for key in ("dtMatches", "dtIgnore")
        )
        order, found = np.argsort(-score, kind="stable"), set((partner[0] - 1).astype(int).tolist())
        columns = (image, label, score, place, partner > 0, ignored == 0)
        image, label, score, place, hit, counts = (column[..., order] for column in columns)
        return cls(image, label, score, place, hit & counts, counts, objects, found)

    def ap(self, weights: np.ndarray) -> float:
        """AP over the ten overlaps, with each image counted `weights` times."""
        totals, each = weights @ self.objects, []
        for label in np.flatnonzero(totals):
            rows = self._by_class[label]
            times = weights[self.image[rows]]
            pairs = zip(self.hit[:, rows] * times, self.counts[:, rows] * times, strict=True)
            each += [average_precision(hit, counts, totals[label]) for hit, counts in pairs]
        return 100 * float(np.mean(each)) if each else np.nan

    @cached_property
    def _by_class(self) -> list[np.ndarray]:
        return [np.flatnonzero(self.label == label) for label in range(self.objects.shape[1])]

    def tallies(self, threshold: float) -> tuple[np.ndarray, np.ndarray]:
        """(images, classes): hits, and all detections, at an overlap of 0.5."""
        hits, shown = np.zeros((2, *self.objects.shape), np.int32)
        sure = self.score >= threshold
        np.add.at(hits, (self.image, self.label), self.hit[0] & sure)
        np.add.at(shown, (self.image, self.label), self.counts[0] & sure)
        return hits, shown

    def curves(self, thresholds: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Precision, recall and F1 over all classes."""
        kept = np.searchsorted(-self.score, -thresholds, side="right")
        hits, shown = (np.append(0, x[0].cumsum())[kept] for x in (self.hit, self.counts))
        total = max(self.objects.sum(), 1)
        precision = np.divide(hits, shown, out=np.full(len(kept), np.nan), where=shown > 0)
        return precision, hits / total, 2 * hits / (shown + total)


def average_precision(hit: np.ndarray, counts: np.ndarray, objects: float) -> float:
    """At COCO's 101 recalls, from detections in order of score."""
    hits = hit.cumsum()
    precision = np.maximum.accumulate((hits / np.maximum(counts.cumsum(), 1))[::-1])[::-1]
    return float(np.append(precision, 0)[np.searchsorted(hits / objects, RECALLS)].mean())


@dataclass
class EvalResult:
    dataset: str
    classes: list[str]
    scores: Scores
    #: Each record, and its predictions as COCO results.
    images: list[tuple[Record, list[dict[str, Any]]]]
    matches: dict[str, Matches]

    @property
    def threshold(self) -> float:
        """The score, in hundredths, at which boxes have the best F1. Of equals, the middle one."""
        thresholds = np.arange(1, 100) / 100
        f1 = self.matches["bbox"].curves(thresholds)[2]
        best = thresholds[f1 == f1.max()]
        return float(best[len(best) // 2])
