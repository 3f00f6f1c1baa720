"""The input patches of a convolution's output pixels, as the rows of a matrix."""

from typing import Any

import torch
from torch import Tensor


def pixel_rows(x: Tensor) -> Tensor:
    """(N, C, H, W) as (NHW, C). A view when x is channels_last."""
    return x.permute(0, 2, 3, 1).reshape(-1, x.shape[1])


def kernel_rows(kernel: Tensor) -> Tensor:
    """One row for each filter, in the order of a patch. A view when it is channels_last."""
    return kernel.permute(0, 2, 3, 1).flatten(1)


def as_kernel(rows: Tensor, like: Tensor) -> Tensor:
    return rows.view(len(like), *like.shape[2:], -1).permute(0, 3, 1, 2)


def output_size(conv: Any, x: Tensor) -> tuple[int, ...]:
    axes = zip(x.shape[2:], conv.kernel_size, conv.stride, conv.padding, conv.dilation, strict=True)
    return tuple((n + 2 * pad - gap * (k - 1) - 1) // step + 1 for n, k, step, pad, gap in axes)


class Windows:
    """Some output pixels of `conv` on `x`, by their numbers among `pixel_rows` of the output."""

    def __init__(self, conv: Any, x: Tensor, pixels: Tensor) -> None:
        height, width = output_size(conv, x)
        taps = []
        for axis, at in enumerate((pixels // width % height, pixels % width)):
            reach = torch.arange(conv.kernel_size[axis], device=x.device) * conv.dilation[axis]
            taps.append(at[:, None] * conv.stride[axis] - conv.padding[axis] + reach)
        # (K, tap row, tap column). Taps in the padding are clamped, then zeroed.
        rows, columns = taps[0][:, :, None], taps[1][:, None]
        inner_rows, inner_columns = rows.clamp(0, x.shape[2] - 1), columns.clamp(0, x.shape[3] - 1)
        images = pixels[:, None, None] // (height * width)
        self.taps = ((images * x.shape[2] + inner_rows) * x.shape[3] + inner_columns).flatten()
        self.inside = ((rows == inner_rows) & (columns == inner_columns)).view(-1, 1)
        self.padded, self.area = any(conv.padding), conv.kernel_size[0] * conv.kernel_size[1]

    def gather(self, x: Tensor) -> Tensor:
        rows = self.zero_padding(pixel_rows(x).index_select(0, self.taps))
        return rows.view(-1, self.area * x.shape[1])

    def add_to(self, d_x: Tensor, d_patches: Tensor) -> None:
        """The reverse of `gather`, into a channels_last tensor. It uses up `d_patches`."""
        rows = self.zero_padding(d_patches.view(-1, d_x.shape[1]))
        # Not index_put_, whose threads add overlapping windows in any order.
        pixel_rows(d_x).index_add_(0, self.taps, rows.to(d_x.dtype))

    def zero_padding(self, rows: Tensor) -> Tensor:
        return rows.mul_(self.inside.to(rows.dtype)) if self.padded else rows


class EveryPixel:
    """The same for all of an unpadded 1x1 convolution's output, which needs no index."""

    def __init__(self, conv: Any) -> None:
        self.strided: Any = (..., *(slice(None, None, step) for step in conv.stride))

    def gather(self, x: Tensor) -> Tensor:
        return pixel_rows(x[self.strided])

    def add_to(self, d_x: Tensor, d_patches: Tensor) -> None:
        target = d_x[self.strided].permute(0, 2, 3, 1)
        target += d_patches.view(target.shape)
