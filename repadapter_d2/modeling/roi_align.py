"""ROIAlign for training: float32 boxes under autocast, and a faster form on CPU."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import roi_align

from ..layers.moments import pixel_rows
from ..layers.norms import at_least_float32


class ROIAlign(nn.Module):
    """torchvision's aligned ROIAlign, in at least float32 whatever the features' type."""

    def __init__(
        self, size: int, scale: float, sampling_ratio: int, cpu_kernel: bool = True
    ) -> None:
        super().__init__()
        self.size, self.scale, self.sampling_ratio = size, scale, sampling_ratio
        self.cpu_kernel = cpu_kernel

    def forward(self, features: Tensor, rois: Tensor) -> Tensor:
        """Pool (N, C, H, W) in R rows of image index, x0, y0, x1, y1, to (R, C, size, size)."""
        if not len(rois):
            return features[:0, :, :1, :1].expand(-1, -1, self.size, self.size)
        wide = at_least_float32(features)
        pool = roi_align_cpu if self.cpu_kernel and features.is_cpu else roi_align_aligned
        with torch.autocast(features.device.type, enabled=False):
            pooled = pool(wide, rois.to(wide.dtype), self.size, self.scale, self.sampling_ratio)
        return pooled.to(features.dtype)


def roi_align_aligned(x: Tensor, rois: Tensor, size: int, scale: float, ratio: int) -> Tensor:
    return roi_align(x, rois, size, scale, ratio, aligned=True)


def roi_align_cpu(x: Tensor, rois: Tensor, size: int, scale: float, ratio: int) -> Tensor:
    """Compute each bin as a weighted sum of pixels' channel vectors, with `embedding_bag`.

    torchvision's CPU kernel walks one channel at a time, on one thread.
    """
    height, width = x.shape[2:]
    start = rois[:, 1:3] * scale - 0.5
    step = (rois[:, 3:] * scale - 0.5 - start) / size
    samples = step.ceil().clamp(min=0).long() if ratio <= 0 else torch.full_like(step, ratio).long()
    grids, grid_of = samples.unique(dim=0, return_inverse=True)
    pixels, weights, lengths = [], [], []
    for index, (across, down) in enumerate(grids.tolist()):
        own = grid_of == index
        columns, x_weights = taps(start[own, 0], step[own, 0], size, across, width)
        rows, y_weights = taps(start[own, 1], step[own, 1], size, down, height)
        rows = (rows + rois[own, :1, None].long() * height) * width
        # (R, bin row, bin column, tap row, tap column)
        pixels.append((rows[:, :, None, :, None] + columns[:, None, :, None, :]).flatten())
        weights.append((y_weights[:, :, None, :, None] * x_weights[:, None, :, None, :]).flatten())
        lengths.append(torch.full((len(rows) * size**2,), rows.shape[2] * columns.shape[2]))
    offsets = F.pad(torch.cat(lengths).cumsum(0)[:-1], (1, 0))
    bins = F.embedding_bag(
        torch.cat(pixels), pixel_rows(x), offsets, mode="sum", per_sample_weights=torch.cat(weights)
    )
    original_order = grid_of.argsort(stable=True).argsort()
    return bins.view(len(rois), size, size, -1).index_select(0, original_order).permute(0, 3, 1, 2)


def taps(start: Tensor, step: Tensor, size: int, samples: int, limit: int) -> tuple[Tensor, Tensor]:
    """Return the pixels that each bin reads along one axis, and their weights."""
    within = (torch.arange(samples, dtype=start.dtype) + 0.5) / samples
    at = start[:, None, None] + step[:, None, None] * (torch.arange(size)[:, None] + within)
    weight = ((at >= -1) & (at <= limit)).to(at.dtype) / samples
    at = at.clamp(0, limit - 1)
    low = at.floor()
    pixels = torch.cat([low, (low + 1).clamp(max=limit - 1)], dim=2).long()
    return pixels, torch.cat([(1 - at + low) * weight, (at - low) * weight], dim=2)
