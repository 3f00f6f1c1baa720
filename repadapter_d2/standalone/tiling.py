"""Detect on overlapping tiles, and join the detections of an object that several tiles show."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from .detections import Detections, box_iou, concatenate_detections

#: The least fraction of a tile that its neighbour shows too.
TILE_OVERLAP = 0.25
#: A box that ends within this fraction of a tile from the tile's inner edge may be cut off.
TILE_MARGIN = 0.01


def detect_on_tiles(
    detect_each: Callable[[Iterable[np.ndarray]], Iterable[Detections]],
    pixels: np.ndarray,
    tile: int,
    pad_to: int,
) -> Detections:
    """Detect on each tile. Return each object once, in the image's pixels, best first.

    Args:
        detect_each: takes tiles, and gives the detections in each.
        tile: a tile's side. An image that is no larger is one tile.
        pad_to: shorter sides are padded with black to this, as the model's training crops were.
    """
    height, width = pixels.shape[:2]
    corners = list(itertools.product(tile_starts(width, tile), tile_starts(height, tile)))
    windows = np.array([[x, y, x + tile, y + tile] for x, y in corners], np.float32)
    interiors = _tile_interiors(windows, height, width)
    per_tile, is_cut = [], []
    crops = (_pad(pixels[y : y + tile, x : x + tile], pad_to) for x, y in corners)
    for index, in_tile in enumerate(detect_each(crops)):
        found = in_tile.transform(shift=corners[index]).clip(height, width)
        is_inside = _is_inside(found.boxes, interiors)
        is_cut_here = ~is_inside[:, index]
        # Another tile shows all of such a piece, and more of its object.
        is_redundant = is_cut_here & is_inside.any(axis=1)
        per_tile.append(found.select(~is_redundant))
        is_cut += is_cut_here[~is_redundant].tolist()
    groups = _group_by_object(per_tile, windows)
    return _join_groups(concatenate_detections(per_tile), groups, is_cut)


def tile_starts(length: int, tile: int) -> list[int]:
    """Return evenly spaced starts of tiles that cover `length` pixels."""
    last = max(length - tile, 0)
    count = math.ceil(last / (tile * (1 - TILE_OVERLAP))) + 1
    return np.linspace(0, last, count).round().astype(int).tolist()


def _pad(crop: np.ndarray, least_side: int) -> np.ndarray:
    padding = [(0, max(least_side - side, 0)) for side in crop.shape[:2]]
    return np.pad(crop, [*padding, (0, 0)])


def _tile_interiors(windows: np.ndarray, height: int, width: int) -> np.ndarray:
    """Return the part of each tile in which a box is whole. The image's edges need no margin."""
    top_left, bottom_right = windows[:, :2], windows[:, 2:]
    margin = TILE_MARGIN * (bottom_right - top_left)
    top_left = np.where(top_left > 0, top_left + margin, 0)
    bottom_right = np.where(bottom_right < (width, height), bottom_right - margin, (width, height))
    return np.hstack([top_left, bottom_right])


def _is_inside(boxes: np.ndarray, regions: np.ndarray) -> np.ndarray:
    """Return a (boxes, regions) array of whether each box lies wholly in each region."""
    starts_inside = boxes[:, None, :2] >= regions[:, :2]
    ends_inside = boxes[:, None, 2:] <= regions[:, 2:]
    return np.all(starts_inside & ends_inside, axis=2)


def _group_by_object(per_tile: list[Detections], windows: np.ndarray) -> list[list[int]]:
    """Return the detections of each object, as indices that count through all tiles.

    Two tiles show the same pixels where they overlap, so there an object's two boxes agree.
    """
    offsets = [0, *itertools.accumulate(map(len, per_tile))]
    parent = list(range(offsets[-1]))

    def root(index: int) -> int:
        while parent[index] != index:
            index = parent[index]
        return index

    for a, b in np.argwhere(np.triu(box_iou(windows, windows) > 0, k=1)):
        first, second = per_tile[a], per_tile[b]
        if not (len(first) and len(second)):
            continue
        low = np.tile(windows[[a, b], :2].max(axis=0), 2)
        high = np.tile(windows[[a, b], 2:].min(axis=0), 2)
        iou = box_iou(first.boxes.clip(low, high), second.boxes.clip(low, high))
        iou[first.classes[:, None] != second.classes] = 0
        is_mutual_best = (iou == iou.max(axis=0)) & (iou == iou.max(axis=1, keepdims=True))
        for i, j in np.argwhere(is_mutual_best & (iou > 0.5)):
            parent[root(offsets[a] + i)] = root(offsets[b] + j)
    groups = defaultdict(list)
    for index in range(len(parent)):
        groups[root(index)].append(index)
    return list(groups.values())


def _join_groups(found: Detections, groups: list[list[int]], is_cut: list[bool]) -> Detections:
    """Return each group's best whole detection or, where all are cut off, their union."""
    best = [max(group, key=lambda i: (not is_cut[i], found.scores[i])) for group in groups]
    pieces = [group if is_cut[i] else [i] for i, group in zip(best, groups, strict=True)]
    joined = found.select(np.array(best, int))
    for box, rows in zip(joined.boxes, pieces, strict=True):
        box[:2], box[2:] = found.boxes[rows, :2].min(axis=0), found.boxes[rows, 2:].max(axis=0)
    if found.masks is not None:
        masks = [[part for row in rows for part in found.masks[row]] for rows in pieces]
        joined = replace(joined, masks=masks)
    return joined.select(np.argsort(-joined.scores, kind="stable"))
