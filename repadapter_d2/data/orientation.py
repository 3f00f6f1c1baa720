"""Whether objects have no top, as cells, particles and tree crowns seen from the air."""

import random
from collections.abc import Callable

import numpy as np
from detectron2.structures import BoxMode
from PIL import Image

from .samples import Record, learned_objects

#: How much is looked at: pixels of images, and objects of a class.
MOST_PIXELS, FEWEST_OBJECTS, MOST_OBJECTS = 50e6, 10, 300
SIDE = 8


def have_no_top(records: list[Record], read: Callable[[Record], np.ndarray]) -> bool:
    """Only on evidence from every class, since turning upright things over costs accuracy."""
    return all(map(is_round, thumbnails(records, read)))


def is_round(pictures: list[np.ndarray]) -> bool:
    """Whether their mean is a clear picture, which quarter turns leave as it is."""
    if len(pictures) < FEWEST_OBJECTS:
        return False
    mean = np.mean(pictures, 0)
    turned = np.mean([np.rot90(mean, turns) for turns in range(4)], 0)
    each, shared, unturned = (np.square(x).mean() for x in (np.stack(pictures), mean, turned))
    return bool(shared > 0.25 * each and unturned > 0.95 * shared)


def thumbnails(records: list[Record], read: Callable[[Record], np.ndarray]) -> list[list]:
    """For each class, the grey square around each of some objects, all at one contrast."""
    by_class: dict[int, list] = {x["category_id"]: [] for r in records for x in learned_objects(r)}
    seen = 0
    for record in random.Random(0).sample(records, len(records)):
        wanted = [
            x for x in learned_objects(record) if len(by_class[x["category_id"]]) < MOST_OBJECTS
        ]
        if not wanted or seen > MOST_PIXELS:
            continue
        grey = Image.fromarray(read(record)).convert("L")
        seen += grey.width * grey.height
        for each in wanted:
            x, y, width, height = BoxMode.convert(each["bbox"], each["bbox_mode"], BoxMode.XYWH_ABS)
            x, y, half = x + width / 2, y + height / 2, max(width, height) / 2
            square = (x - half, y - half, x + half, y + half)
            if min(square) >= 0 and square[2] <= grey.width and square[3] <= grey.height:
                pixels = np.array(grey.resize((SIDE, SIDE), Image.Resampling.BOX, square), float)
                by_class[each["category_id"]].append((pixels - pixels.mean()) / (pixels.std() + 1))
    return list(by_class.values())
