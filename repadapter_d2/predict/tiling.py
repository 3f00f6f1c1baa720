"""Detect on overlapping tiles, and find each object on a seam once."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable

import numpy as np
import torch
from detectron2.structures import Boxes, Instances, pairwise_iou

from ..data.crops import window
from .masks import BoxMasks

OVERLAP = 0.25
#: A box that ends this close to an inner edge of its tile, in shares of the tile, may be cut off.
MARGIN = 0.01


def starts(length: int, side: int) -> list[int]:
    count = math.ceil(max(length - side, 0) / (side * (1 - OVERLAP))) + 1
    return np.linspace(0, max(length - side, 0), count).round().astype(int).tolist()


def on_tiles(find: Callable[[np.ndarray], Instances], pixels: np.ndarray, side: int) -> Instances:
    height, width = size = pixels.shape[:2]
    corners = list(itertools.product(starts(width, side), starts(height, side)))
    windows = torch.tensor([[x, y, x + side, y + side] for x, y in corners]).float()
    # Where a box is surely whole: a tile less its margins, of which the image's edge has none.
    margin, edges = (
        torch.tensor([1, 1, -1, -1]) * MARGIN * side,
        torch.tensor([0, 0, width, height]),
    )
    cores = (windows + margin).where((windows - edges) * margin > 0, edges)
    tiles, cut = list[Instances](), list[bool]()
    for x, y in corners:
        found = shifted(find(window(pixels, x, y, side)), x, y, size)
        boxes = found.pred_boxes.tensor
        whole_in = (((boxes[:, None] - cores) * margin) >= 0).all(dim=2)
        is_cut = ~whole_in[:, len(tiles)]
        # Another tile sees all of such a piece, and more of its object.
        kept = ~(is_cut & whole_in.any(dim=1)) & found.pred_boxes.nonempty()
        tiles.append(found[kept])
        cut += is_cut[kept].tolist()
    return joined(tiles, same_objects(tiles, windows), cut)


def shifted(found: Instances, x: int, y: int, size: tuple[int, int]) -> Instances:
    offset = torch.tensor([x, y, x, y])
    moved = Instances(
        size, **found.get_fields() | {"pred_boxes": Boxes(found.pred_boxes.tensor + offset)}
    )
    moved.pred_boxes.clip(size)
    if found.has("pred_masks"):
        parts = found.pred_masks.parts
        moved.pred_masks = BoxMasks(
            [[(np.add(b, offset.numpy()).tolist(), m)] for ((b, m),) in parts], size
        )
    if found.has("pred_keypoints"):
        moved.pred_keypoints = found.pred_keypoints + torch.tensor([x, y, 0])
    return moved


def same_objects(tiles: list[Instances], windows: torch.Tensor) -> list[list[int]]:
    """Groups of detections, numbered through all tiles.

    Where two tiles overlap they show the same pixels, so there one object's two boxes agree.
    """
    firsts = [0, *itertools.accumulate(map(len, tiles))]
    group = list(range(firsts[-1]))

    def leader(index: int) -> int:
        while group[index] != index:
            index = group[index]
        return index

    for a, b in (pairwise_iou(Boxes(windows), Boxes(windows)).triu(1) > 0).nonzero().tolist():
        if len(tiles[a]) and len(tiles[b]):
            low, high = windows[[a, b], :2].amax(0).repeat(2), windows[[a, b], 2:].amin(0).repeat(2)
            iou = pairwise_iou(
                *(Boxes(tiles[t].pred_boxes.tensor.clamp(low, high)) for t in (a, b))
            )
            iou *= tiles[a].pred_classes[:, None] == tiles[b].pred_classes
            mutual = (iou > 0.5) & (iou == iou.amax(0)) & (iou == iou.amax(1, keepdim=True))
            for i, j in mutual.nonzero().tolist():
                group[leader(firsts[a] + i)] = leader(firsts[b] + j)
    members = defaultdict(list)
    for index in range(len(group)):
        members[leader(index)].append(index)
    return list(members.values())


def joined(tiles: list[Instances], groups: list[list[int]], cut: list[bool]) -> Instances:
    """The surest whole view of each object or, where there is none, the union of its pieces."""
    masks = [parts for tile in tiles if tile.has("pred_masks") for parts in tile.pred_masks.parts]
    size, has_masks = tiles[0].image_size, tiles[0].has("pred_masks")
    for tile in tiles if has_masks else []:
        tile.remove("pred_masks")
    found = Instances.cat(tiles)
    scores, boxes = found.scores.tolist(), found.pred_boxes.tensor
    best = [max(group, key=lambda i: (not cut[i], scores[i])) for group in groups]
    pieces = [group if cut[i] else [i] for i, group in zip(best, groups, strict=True)]
    result = found[torch.tensor(best, dtype=torch.long)]
    for box, rows in zip(result.pred_boxes.tensor, pieces, strict=True):
        box.copy_(torch.cat([boxes[rows, :2].amin(0), boxes[rows, 2:].amax(0)]))
    if has_masks:
        result.pred_masks = BoxMasks([[masks[row][0] for row in rows] for rows in pieces], size)
    return result[result.scores.argsort(descending=True, stable=True)]
