"""The statistics of a training set that the planning rules use."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
from detectron2.structures import BoxMode

from ..data.samples import Record, non_crowd_annotations

#: Of more objects than this, an even sample is measured.
MAX_OBJECTS_MEASURED = 50_000


@dataclass(frozen=True)
class DatasetStatistics:
    images: int
    #: The median short side, in pixels.
    short_side: float
    #: The long side over the short side, at the 95th percentile.
    elongation: float
    #: For each object: the square root of its box's area, as a fraction of the short side.
    sizes: np.ndarray
    #: For each object: its height over its width.
    aspect_ratios: np.ndarray
    #: For each object: a weight that makes every class count the same, as in AP.
    weights: np.ndarray

    @classmethod
    def of(cls, records: list[Record], tile: int = 0) -> "DatasetStatistics":
        """Measure the records. With a `tile` size, each square crop counts as an image."""
        objects = [(record, each) for record in records for each in non_crowd_annotations(record)]
        objects = objects[:: len(objects) // MAX_OBJECTS_MEASURED + 1]
        boxes = [
            BoxMode.convert(each["bbox"], each["bbox_mode"], BoxMode.XYWH_ABS)
            for _, each in objects
        ]
        widths, heights = np.array(boxes)[:, 2:].clip(min=1).T
        pixel_sizes, aspect_ratios = np.sqrt(widths * heights), heights / widths
        counts = Counter(each["category_id"] for _, each in objects)
        # A class of under 10 objects is too small a sample to count in full.
        weights = np.array([1 / max(counts[each["category_id"]], 10) for _, each in objects])
        if tile:
            crops = sum(max(1, record["width"] * record["height"] // tile**2) for record in records)
            return cls(crops, tile, 1.0, pixel_sizes / tile, aspect_ratios, weights)

        short_sides, long_sides = np.sort([(x["width"], x["height"]) for x in records], axis=1).T
        own_short_sides = [min(record["width"], record["height"]) for record, _ in objects]
        return cls(
            images=len(records),
            short_side=float(np.median(short_sides)),
            elongation=float(np.quantile(long_sides / short_sides, 0.95)),
            sizes=pixel_sizes / own_short_sides,
            aspect_ratios=aspect_ratios,
            weights=weights,
        )

    @property
    def small_object(self) -> float:
        """The size that a quarter of the objects fall below, as a fraction of the short side."""
        return self.object_size(0.25)

    def object_size(self, quantile: float) -> float:
        return self._weighted_quantile(self.sizes, quantile)

    def aspect_ratio(self, quantile: float) -> float:
        return self._weighted_quantile(self.aspect_ratios, quantile)

    def _weighted_quantile(self, values: np.ndarray, quantile: float) -> float:
        order = values.argsort()
        cumulative = self.weights[order].cumsum() / self.weights.sum()
        return float(np.interp(quantile, cumulative, values[order]))


def max_objects_per_image(records: list[Record], tile: int = 0) -> int:
    """Return the most objects in one image or, with `tile`, in one cell of a grid of that size."""
    counts: Counter[tuple[int, float, float]] = Counter()
    for index, record in enumerate(records):
        for annotation in non_crowd_annotations(record):
            x, y = annotation["bbox"][:2]
            counts[(index, x // tile, y // tile) if tile else (index, 0, 0)] += 1
    return max(counts.values(), default=0)
