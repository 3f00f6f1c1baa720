"""Training crops of images that are too large to shrink."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from detectron2.structures import BoxMode
from pycocotools import mask as mask_util

from .images import read_rgb
from .samples import Record, non_crowd_annotations

#: The share of crops that is placed on an object, and of an object that a crop must hold.
ON_OBJECTS, VISIBLE = 0.8, 0.25
CACHE_BYTES = 2**29


class Crops:
    def __init__(self, side: int, pixel_range: Sequence[float]) -> None:
        self.side, self.pixel_range = side, pixel_range
        self.cache: dict[str, np.ndarray] = {}

    def __call__(self, path: str, record: Record) -> tuple[np.ndarray, Record]:
        """A random square of the image, and its record."""
        pixels, objects = self.read(path), non_crowd_annotations(record)
        corners = [BoxMode.convert(x["bbox"], x["bbox_mode"], BoxMode.XYXY_ABS) for x in objects]
        boxes = np.reshape(corners, (-1, 4)).astype(float)
        room = np.maximum(np.array(pixels.shape[1::-1]) - self.side, 0)
        start = np.random.rand(2) * room
        if objects and np.random.rand() < ON_OBJECTS:
            centre = boxes[np.random.randint(len(boxes))].reshape(2, 2).mean(axis=0)
            start = centre - np.random.rand(2) * self.side
        x, y = start = start.clip(0, room).astype(int)
        inside = (boxes - [x, y, x, y]).clip(0, self.side)
        areas, whole = ((each[:, 2:] - each[:, :2]).prod(axis=1) for each in (inside, boxes))
        seen = (areas > 0) & (areas >= VISIBLE * np.minimum(whole, self.side**2))
        annotations = [self.moved(objects[i], inside[i], x, y) for i in np.flatnonzero(seen)]
        size = {"width": self.side, "height": self.side}
        return window(pixels, x, y, self.side), {**record, **size, "annotations": annotations}

    def read(self, path: str) -> np.ndarray:
        """Decoding takes longer than a step, so as many images as fit are kept."""
        pixels = self.cache[path] if path in self.cache else read_rgb(path, self.pixel_range)
        if sum(each.nbytes for each in self.cache.values()) + pixels.nbytes <= CACHE_BYTES:
            self.cache[path] = pixels
        return pixels

    def moved(self, annotation: dict[str, Any], box: np.ndarray, x: int, y: int) -> dict[str, Any]:
        moved = {**annotation, "bbox": box.tolist(), "bbox_mode": BoxMode.XYXY_ABS}
        if isinstance(mask := annotation.get("segmentation"), list):
            moved["segmentation"] = [
                (np.reshape(p, (-1, 2)) - (x, y)).ravel().tolist() for p in mask
            ]
        elif mask is not None:
            cut = window(mask_util.decode(mask), x, y, self.side)
            moved["segmentation"] = mask_util.encode(np.asfortranarray(cut))
        if "keypoints" in annotation:
            moved["keypoints"] = (np.reshape(annotation["keypoints"], (-1, 3)) - (x, y, 0)).ravel()
        return moved


def window(pixels: np.ndarray, x: int, y: int, side: int) -> np.ndarray:
    """A square, black past the image's edge, so that every one is resized alike."""
    part = pixels[y : y + side, x : x + side]
    padding = [(0, side - length) for length in part.shape[:2]] + [(0, 0)] * (part.ndim - 2)
    return np.pad(part, padding)
