"""The statistics of a training set that the planning rules use."""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
from detectron2.structures import BoxMode
from pycocotools import mask as mask_utils

from ..data.samples import Record, non_crowd_annotations

#: Of more objects or images than this, an even sample is measured.
MAX_OBJECTS_MEASURED, MAX_IMAGES_MEASURED = 50_000, 10_000
#: Boxes with a higher IoU are taken for one object.
SAME_OBJECT_IOU = 0.7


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
    #: For each object: the short and the long side of its image, in pixels.
    image_sides: np.ndarray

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
            sides = np.full((len(objects), 2), tile)
            return cls(crops, tile, 1.0, pixel_sizes / tile, aspect_ratios, weights, sides)

        short_sides, long_sides = np.sort([(x["width"], x["height"]) for x in records], axis=1).T
        image_sides = np.sort([(x["width"], x["height"]) for x, _ in objects], axis=1)
        return cls(
            images=len(records),
            short_side=float(np.median(short_sides)),
            elongation=float(np.quantile(long_sides / short_sides, 0.95)),
            sizes=pixel_sizes / image_sides[:, 0],
            aspect_ratios=aspect_ratios,
            weights=weights,
            image_sides=image_sides,
        )

    def select(self, objects: np.ndarray) -> "DatasetStatistics":
        """Return the statistics with only the objects for which the mask is True."""
        return replace(
            self,
            sizes=self.sizes[objects],
            aspect_ratios=self.aspect_ratios[objects],
            weights=self.weights[objects],
            image_sides=self.image_sides[objects],
        )

    def resized(self, size: int, max_size: int) -> tuple[float, "DatasetStatistics"]:
        """Return the median short side after a resize, and the objects as fractions of `size`."""
        short_sides, long_sides = self.image_sides.T
        kept = np.minimum(1, max_size / size * short_sides / long_sides)
        return float(np.median(kept)) * size, replace(self, sizes=self.sizes * kept)

    @property
    def small_object(self) -> float:
        """The size that a quarter of the objects fall below, as a fraction of the short side."""
        return self.object_size(0.25)

    def object_size(self, quantile: float) -> float:
        return self._weighted_quantile(self.sizes, quantile)

    def object_pixels(self, quantile: float) -> float:
        """Return a quantile of the objects' sizes in their images' own pixels."""
        return self._weighted_quantile(self.sizes * self.image_sides[:, 0], quantile)

    def aspect_ratio(self, quantile: float) -> float:
        return self._weighted_quantile(self.aspect_ratios, quantile)

    def _weighted_quantile(self, values: np.ndarray, quantile: float) -> float:
        order = values.argsort()
        cumulative = self.weights[order].cumsum() / self.weights.sum()
        return float(np.interp(quantile, cumulative, values[order]))


def object_counts(records: list[Record], tile: int = 0) -> np.ndarray:
    """Count the objects in each image or, with `tile`, in each cell of a grid of that size.

    Images and cells with no object are left out.
    """
    counts: Counter[tuple[int, float, float]] = Counter()
    for index, record in enumerate(records):
        for annotation in non_crowd_annotations(record):
            x, y = annotation["bbox"][:2]
            counts[(index, x // tile, y // tile) if tile else (index, 0, 0)] += 1
    return np.array(list(counts.values()) or [0])


def overlap_fractions(records: list[Record]) -> dict[int, float]:
    """Return, by class, the fraction of its boxes that nearly coincide with another class's."""
    totals: Counter[int] = Counter()
    overlapped: Counter[int] = Counter()
    for record in records[:: len(records) // MAX_IMAGES_MEASURED + 1]:
        objects = non_crowd_annotations(record)
        classes = np.array([each["category_id"] for each in objects])
        totals.update(classes.tolist())
        if len(set(classes)) > 1:
            boxes = [BoxMode.convert(x["bbox"], x["bbox_mode"], BoxMode.XYWH_ABS) for x in objects]
            is_close = mask_utils.iou(boxes, boxes, [False] * len(boxes)) > SAME_OBJECT_IOU
            overlapped.update(classes[(is_close & (classes[:, None] != classes)).any(1)].tolist())
    return {index: overlapped[index] / total for index, total in totals.items()}
