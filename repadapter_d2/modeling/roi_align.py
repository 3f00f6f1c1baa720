"""ROIAlign for training: float32 boxes under autocast, and a faster form on a CPU."""

from collections import defaultdict
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from detectron2.layers import cat
from detectron2.modeling.poolers import ROIPooler, assign_boxes_to_levels
from detectron2.structures import Boxes
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torchvision.ops import roi_align

from ..layers.moments import pixel_rows
from ..layers.norms import at_least_float32

Array = np.ndarray


class ROIAlign(nn.Module):
    """torchvision's aligned ROIAlign, in at least float32 whatever the features' type."""

    def __init__(self, size: int, scale: float, sampling_ratio: int) -> None:
        super().__init__()
        self.settings = size, scale, sampling_ratio

    def forward(self, features: Tensor, rois: Tensor) -> Tensor:
        """Pool (N, C, H, W) in R rows of image index, x0, y0, x1, y1, to (R, C, size, size)."""
        wide = at_least_float32(features)
        with torch.autocast(features.device.type, enabled=False):
            pooled = roi_align(wide, rois.to(wide.dtype), *self.settings, aligned=True)
        return pooled.to(features.dtype)


class CpuPooler(nn.Module):
    """Detectron2's pooler with aligned ROIAlign, as one weighted sum of pixels over all levels.

    torchvision's CPU kernel walks one channel at a time, on one thread.
    """

    def __init__(
        self, stock: ROIPooler, layout: torch.memory_format = torch.contiguous_format
    ) -> None:
        super().__init__()
        self.layout = layout
        self.size, self.sampling_ratio = stock.output_size[0], stock.level_poolers[0].sampling_ratio
        self.scales = [pooler.spatial_scale for pooler in stock.level_poolers]
        self.level_rule = (
            stock.min_level,
            stock.max_level,
            stock.canonical_box_size,
            stock.canonical_level,
        )

    def forward(self, features: list[Tensor], boxes: list[Boxes]) -> Tensor:
        """Pool each image's boxes from the levels of (N, C, H, W), to (R, C, size, size)."""
        pixels = torch.cat([pixel_rows(level) for level in features])
        # NumPy finds the pixels and their weights: on small arrays its calls cost far less.
        image = np.repeat(np.arange(len(boxes)), [len(each) for each in boxes])
        if not len(image):
            return pixels[:0, :, None, None].expand(-1, -1, self.size, self.size)
        sides = np.array([level.shape[:1:-1] for level in features], np.int32)  # Width and height
        areas = sides.prod(1)
        level_starts = len(boxes) * (areas.cumsum() - areas)
        all_boxes = Boxes.cat(boxes)
        level = assign_boxes_to_levels([all_boxes], *self.level_rule).numpy()
        corners = all_boxes.tensor.detach().to(at_least_float32(pixels[:0])).numpy()
        corners = corners * np.array(self.scales, corners.dtype)[level, None] - 0.5
        first_pixel = (level_starts[level] + image * areas[level]).astype(np.int32)
        pooled = self.pool(pixels, corners, first_pixel, sides[level])
        return pooled.permute(0, 3, 1, 2).contiguous(memory_format=self.layout)

    def pool(self, pixels: Tensor, corners: Array, first_pixel: Array, sides: Array) -> Tensor:
        """Return (R, size, size, C), given where the map of each box starts, and its sides."""
        size, start = self.size, corners[:, :2]
        step = (corners[:, 2:] - start) / size
        # By default each bin has about one sample for each of its pixels.
        samples = (
            np.full_like(step, self.sampling_ratio) if self.sampling_ratio > 0 else np.ceil(step)
        )
        boxes_by_grid = defaultdict(list)
        for box, (across, down) in enumerate(samples.clip(min=0).astype(int).tolist()):
            boxes_by_grid[across, down].append(box)
        indices, weights, lengths = [], [], []
        for (across, down), own in boxes_by_grid.items():
            width, height = sides[own].T[..., None, None]
            columns, x_weights = taps(start[own, 0], step[own, 0], size, across, width)
            rows, y_weights = taps(start[own, 1], step[own, 1], size, down, height)
            rows = rows * width + first_pixel[own, None, None]
            indices.append(torch.add(*each_pair(rows, columns)).flatten())
            weights.append(torch.mul(*each_pair(y_weights, x_weights)).flatten())
            lengths.append(np.full(len(own) * size**2, 4 * across * down))
        offsets = torch.from_numpy(np.concatenate([[0], *lengths]).cumsum(dtype=np.int32))
        bins = WeightedSums.apply(pixels, cat(indices), cat(weights), offsets)
        bins = bins.view(len(corners), size, size, -1)
        if len(boxes_by_grid) == 1:
            return bins
        order = np.concatenate(list(boxes_by_grid.values())).argsort()
        return bins.index_select(0, torch.from_numpy(order))


def taps(start: Array, step: Array, size: int, samples: int, limit: Array) -> tuple[Array, Array]:
    """Return the pixels that each bin reads along one axis, and their weights."""
    within = np.arange(size)[:, None] + (np.arange(samples) + 0.5) / max(samples, 1)
    at = start[:, None, None] + step[:, None, None] * within.astype(start.dtype)
    weight = ((at >= -1) & (at <= limit)).astype(at.dtype) / max(samples, 1)
    at = np.minimum(np.maximum(at, 0), (limit - 1).astype(at.dtype))
    fraction, low = at - np.floor(at), at.astype(np.int32)
    pixels = np.concatenate([low, np.minimum(low + 1, limit - 1)], axis=2)
    return pixels, np.concatenate([(1 - fraction) * weight, fraction * weight], axis=2)


def each_pair(of_rows: Array, of_columns: Array) -> tuple[Tensor, Tensor]:
    """Lay out two axes' taps so that they broadcast to (R, bin row, bin column, pair of taps)."""
    of_rows, of_columns = (
        of_rows.repeat(of_columns.shape[2], axis=2),
        np.tile(of_columns, of_rows.shape[2]),
    )
    return torch.from_numpy(of_rows[:, :, None]), torch.from_numpy(of_columns[:, None])


class WeightedSums(torch.autograd.Function):
    """`weighted_sums`, whose gradient is one more such call. PyTorch's own is far slower."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, indices: Tensor, weights: Tensor, offsets: Tensor
    ) -> Tensor:
        ctx.save_for_backward(indices, weights, offsets)
        ctx.row_count = len(rows)
        return weighted_sums(rows, indices, weights, offsets)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_sums: Tensor) -> tuple[Tensor, None, None, None]:
        from scipy.sparse import csr_array  # Here, since predicting should not wait for it.

        indices, weights, offsets = (each.numpy() for each in ctx.saved_tensors)
        by_row = csr_array((weights, indices, offsets), (len(d_sums), ctx.row_count)).tocsc()
        transposed = map(torch.from_numpy, (by_row.indices, by_row.data, by_row.indptr))
        return weighted_sums(d_sums.contiguous(), *transposed), None, None, None


def weighted_sums(rows: Tensor, indices: Tensor, weights: Tensor, offsets: Tensor) -> Tensor:
    """Return a sum of `weights * rows[indices]` from each offset to the next."""
    return F.embedding_bag(
        indices,
        rows.detach(),
        offsets,
        mode="sum",
        per_sample_weights=weights.to(rows.dtype),  # The sums are taken in at least float32.
        include_last_offset=True,
    )
