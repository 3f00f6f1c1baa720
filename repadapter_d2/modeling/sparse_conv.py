"""A convolution whose backward pass visits only the pixels that have a gradient."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from ..layers.moments import pixel_rows


class SparseGradientConv(nn.Module):
    """A 3x3 convolution and ReLU, with a fast backward pass if few outputs have a gradient.

    That suits the RPN, which scores every anchor and learns from 256 an image.
    """

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.weight, self.bias = conv.weight, conv.bias

    def forward(self, x: Tensor) -> Tensor:
        return _ConvReLU.apply(x, self.weight, self.bias)


class _ConvReLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        y = F.conv2d(x, weight, bias, padding=1).relu_()
        ctx.save_for_backward(x, weight, y)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, weight, y = ctx.saved_tensors
        image, row, column = d_y.any(dim=1).nonzero().T
        d_out = (d_y[image, :, row, column] * (y[image, :, row, column] > 0)).to(weight.dtype)
        # Each such pixel's 3x3 window: (K, 3, 3). Taps in the padding are clamped, then zeroed.
        reach = torch.arange(-1, 2, device=x.device)
        rows, columns = row[:, None, None] + reach[:, None], column[:, None, None] + reach
        inner_rows, inner_columns = rows.clamp(0, x.shape[2] - 1), columns.clamp(0, x.shape[3] - 1)
        inside = ((rows == inner_rows) & (columns == inner_columns))[..., None]
        windows = (image[:, None, None], inner_rows, inner_columns)

        patches = (x.permute(0, 2, 3, 1)[windows] * inside).to(weight.dtype)
        d_weight = torch.einsum("ko,khwi->oihw", d_out, patches)
        d_patches = torch.einsum("ko,oihw->khwi", d_out, weight) * inside
        # Not index_put_, whose threads add overlapping windows in any order.
        pixels = (windows[0] * x.shape[2] + inner_rows) * x.shape[3] + inner_columns
        d_x = torch.zeros_like(x, memory_format=torch.channels_last)
        pixel_rows(d_x).index_add_(0, pixels.flatten(), d_patches.flatten(0, 2).to(x.dtype))
        return d_x, d_weight, d_out.sum(0)
