"""Tell whether objects look the same when rotated, as cells and trees seen from the air do."""

import random
from collections.abc import Callable

import numpy as np
from detectron2.structures import BoxMode
from PIL import Image

from ..data.samples import Record, non_crowd_annotations

#: Limits on the work: image pixels that are read, and objects that are taken of each class.
MAX_PIXELS_READ, MAX_OBJECTS = 50e6, 300
#: A class with fewer objects gives no evidence.
MIN_OBJECTS = 10
THUMBNAIL_SIZE = 8


def looks_rotation_invariant(records: list[Record], read: Callable[[Record], np.ndarray]) -> bool:
    """Return whether every class clearly looks the same after a 90° rotation.

    In doubt the answer is no, since rotating upright objects in training costs accuracy.
    """
    return all(map(has_symmetric_mean, thumbnails_by_class(records, read)))


def has_symmetric_mean(thumbnails: list[np.ndarray]) -> bool:
    """Return whether the thumbnails' mean is a clear picture that 90° rotations do not change."""
    if len(thumbnails) < MIN_OBJECTS:
        return False
    mean = np.mean(thumbnails, axis=0)
    symmetric_part = np.mean([np.rot90(mean, turns) for turns in range(4)], axis=0)
    mean_energy = np.square(mean).mean()
    is_clear = mean_energy > 0.25 * np.square(thumbnails).mean()
    return bool(is_clear and np.square(symmetric_part).mean() > 0.95 * mean_energy)


def thumbnails_by_class(
    records: list[Record], read: Callable[[Record], np.ndarray]
) -> list[list[np.ndarray]]:
    """Return grey, contrast-normalised thumbnails of the squares around a sample of objects."""
    by_class: dict[int, list[np.ndarray]] = {
        each["category_id"]: [] for record in records for each in non_crowd_annotations(record)
    }
    pixels_read = 0
    for record in random.Random(0).sample(records, len(records)):
        objects = non_crowd_annotations(record)
        objects = [each for each in objects if len(by_class[each["category_id"]]) < MAX_OBJECTS]
        if not objects or pixels_read > MAX_PIXELS_READ:
            continue
        grey = Image.fromarray(read(record)).convert("L")
        pixels_read += grey.width * grey.height
        for each in objects:
            x, y, width, height = BoxMode.convert(each["bbox"], each["bbox_mode"], BoxMode.XYWH_ABS)
            x, y, half = x + width / 2, y + height / 2, max(width, height) / 2
            square = (x - half, y - half, x + half, y + half)
            if min(square) >= 0 and square[2] <= grey.width and square[3] <= grey.height:
                size = (THUMBNAIL_SIZE, THUMBNAIL_SIZE)
                pixels = np.array(grey.resize(size, Image.Resampling.BOX, square), float)
                by_class[each["category_id"]].append((pixels - pixels.mean()) / (pixels.std() + 1))
    return list(by_class.values())
