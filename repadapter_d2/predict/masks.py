"""Predicted masks, kept within their boxes, so that memory does not follow the image's size."""

from collections.abc import Iterator
from typing import Any

import contourpy
import numpy as np
import torch
from pycocotools import mask as mask_util
from torch import Tensor

#: A box, and probabilities to stretch over it. An object that crosses tiles has several.
Part = tuple[list[float], Tensor]


class BoxMasks:
    """Indexes like an (N, H, W) tensor. `masks[i]` makes one full-size mask, and `dense` all."""

    def __init__(self, parts: list[list[Part]], size: tuple[int, int]) -> None:
        self.parts, self.size = parts, size

    def __len__(self) -> int:
        return len(self.parts)

    def __getitem__(self, item: Any) -> Any:
        if not isinstance(item, int):
            rows = torch.arange(len(self))[item].reshape(-1).tolist()
            return BoxMasks([self.parts[row] for row in rows], self.size)
        (x, y), patch = self.patch(item)
        mask = torch.zeros(self.size, dtype=torch.bool)
        mask[y : y + patch.shape[0], x : x + patch.shape[1]] = torch.from_numpy(patch)
        return mask

    def __iter__(self) -> Iterator[Tensor]:
        return (self[index] for index in range(len(self)))

    def dense(self) -> Tensor:
        masks = torch.empty((len(self), *self.size), dtype=torch.bool)
        for index, mask in enumerate(self):
            masks[index] = mask
        return masks

    def patch(self, index: int) -> tuple[tuple[int, int], np.ndarray]:
        """Its top left corner, and its pixels: those of Detectron2's `paste_masks_in_image`."""
        boxes = np.array([box for box, _ in self.parts[index]])
        x0, y0 = np.floor(boxes[:, :2].min(axis=0)).clip(0, self.size[::-1]).astype(int).tolist()
        x1, y1 = np.ceil(boxes[:, 2:].max(axis=0)).clip(0, self.size[::-1]).astype(int).tolist()
        patch = np.zeros((y1 - y0, x1 - x0), bool)
        for (left, top, right, bottom), mask_probs in self.parts[index]:
            rows = stretch(y0, y1, top, bottom, mask_probs.shape[0]) @ mask_probs
            columns = stretch(x0, x1, left, right, mask_probs.shape[1]).T
            for start in range(0, len(rows), 512):
                patch[start : start + 512] |= (rows[start : start + 512] @ columns >= 0.5).numpy()
        return (x0, y0), patch

    def rle(self, index: int) -> dict[str, Any]:
        """COCO's runs, down each column of the whole image."""
        (x, y), patch = self.patch(index)
        height, width = self.size
        columns, rows = np.nonzero(np.diff(patch.T, prepend=False, append=False))
        edges, times = np.unique((x + columns) * height + y + rows, return_counts=True)
        # A run that ends at the bottom of a column goes on if the next starts at the top.
        counts = np.diff(edges[times == 1], prepend=0, append=height * width)
        runs = {"size": [height, width], "counts": np.trim_zeros(counts, "b").tolist()}
        return {**runs, "counts": mask_util.frPyObjects(runs, height, width)["counts"].decode()}

    def polygons(self, index: int) -> list[list[float]]:
        """The outline of each piece, to about a pixel. Holes are filled."""
        (x, y), patch = self.patch(index)
        step = max(1, max(patch.shape) // 256)
        padded = np.pad(patch[step // 2 :: step, step // 2 :: step], 1).astype(np.uint8)
        filled: Any = contourpy.contour_generator(z=padded, fill_type="OuterOffset").filled(0.5, 2)
        outlines = []
        for points, ends in zip(*filled, strict=True):
            ring = points[: ends[1] - 1]
            bends = (np.roll(ring, 1, axis=0) + np.roll(ring, -1, axis=0) != 2 * ring).any(axis=1)
            corners = ((ring[bends] - 0.5) * step + (x, y)).clip(0, self.size[::-1])
            outlines.append(corners.ravel().tolist())
        return outlines


def stretch(start: int, stop: int, low: float, high: float, cells: int) -> Tensor:
    """Bilinear weights, (pixels, cells), for `cells` values that span `low` to `high`."""
    places = (torch.arange(start, stop) + 0.5 - low) / (high - low) * cells - 0.5
    return (1 - (places[:, None] - torch.arange(cells)).abs()).clamp(min=0)
