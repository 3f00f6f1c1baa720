"""Measure how much of each mask survives in a mask head's small, square output."""

import math
from collections import defaultdict

import numpy as np
import torch
import torch.nn.functional as F
from detectron2.structures import BitMasks
from pycocotools import mask as mask_utils

from ..data.masks import to_rle
from ..data.run_lengths import mask_at
from ..data.samples import Record, non_crowd_annotations

#: An even sample of about this many objects is measured, shared among the classes.
OBJECTS_MEASURED, MAX_OBJECTS_PER_CLASS = 400, 30
#: A longer side of a mask is shrunk to this many pixels.
MAX_SIDE = 448


def mask_ious(records: list[Record], size: int) -> dict[int, float]:
    """Return, by class, the median IoU that a perfect mask head of this size would reach."""
    by_class = defaultdict(list)
    for record in records:
        for each in non_crowd_annotations(record):
            by_class[each["category_id"]].append((each["segmentation"], record))
    count = np.clip(OBJECTS_MEASURED // len(by_class), 1, MAX_OBJECTS_PER_CLASS)
    ious = {}
    for index, objects in by_class.items():
        sample = objects[:: math.ceil(len(objects) / count)]
        masks = (mask_in_box(mask, record["height"], record["width"]) for mask, record in sample)
        ious[index] = float(np.median([iou_after_resizing(mask, size) for mask in masks]))
    return ious


def mask_in_box(segmentation: object, height: int, width: int) -> np.ndarray:
    """Return the part of a mask within its box, without decoding the whole image."""
    rle = to_rle(segmentation, height, width)
    x, y, box_width, box_height = mask_utils.toBbox(rle).astype(int)
    rows, columns = (
        start + np.linspace(0, side, np.clip(side, 1, MAX_SIDE), endpoint=False).astype(int)
        for start, side in ((y, box_height), (x, box_width))
    )
    return mask_at(rle, columns * height + rows[:, None]).astype(bool)


def iou_after_resizing(mask: np.ndarray, size: int) -> float:
    """Return the IoU of a mask with its own training target, as prediction would paste that."""
    original = torch.from_numpy(mask)[None]
    box = torch.tensor([[0.0, 0.0, mask.shape[1], mask.shape[0]]])
    target = BitMasks(original).crop_and_resize(box, size)
    pasted = F.interpolate(target[None].float(), mask.shape, mode="bilinear")[0] >= 0.5
    return float((pasted & original).sum() / (pasted | original).sum().clamp(min=1))
