"""Convolution with a faster weight gradient on processors that lack AVX-512."""

import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

# There, oneDNN's channels_last 3x3 weight gradient runs at a fraction of a matrix product's speed.
SLOW_WEIGHT_GRADIENT = torch.backends.cpu.get_cpu_capability() == "AVX2"


def convolve(conv: Any, x: Tensor, kernel: Tensor, bias: Tensor | None) -> Tensor:
    """Apply `kernel` and `bias` with the geometry of `conv`."""
    geometry = (conv.kernel_size, conv.padding, conv.dilation, conv.groups, conv.padding_mode)
    ordinary = geometry == ((3, 3), (1, 1), (1, 1), 1, "zeros")
    trains = kernel.requires_grad and torch.is_grad_enabled()
    if (
        SLOW_WEIGHT_GRADIENT
        and ordinary
        and trains
        and x.is_cpu
        and not torch.is_autocast_enabled("cpu")
    ):
        return Conv3x3.apply(x, kernel, bias, conv.stride)
    return conv._conv_forward(x, kernel, bias)


class Conv3x3(torch.autograd.Function):
    """Padding 1. The weight gradient is one matrix product for each of the nine taps."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, kernel: Tensor, bias: Tensor | None, stride: Any) -> Tensor:
        ctx.save_for_backward(x, kernel)
        ctx.stride = stride
        return F.conv2d(x, kernel, bias, stride, 1)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        x, kernel = ctx.saved_tensors
        (down, across), (height, width) = ctx.stride, d_y.shape[2:]
        d_rows = pixel_rows(d_y)
        padded = F.pad(x, (1, 1, 1, 1))
        d_kernel = torch.empty_like(kernel, memory_format=torch.channels_last)
        for i, j in itertools.product(range(3), repeat=2):
            tap = padded[:, :, i::down, j::across][:, :, :height, :width]
            torch.mm(d_rows.T, pixel_rows(tap), out=d_kernel[:, :, i, j])
        d_x = d_bias = None
        if ctx.needs_input_grad[0]:
            geometry = (ctx.stride, [1, 1], [1, 1], False, [0, 0], 1)
            backward = torch.ops.aten.convolution_backward
            d_x = backward(d_y, x, kernel, None, *geometry, [True, False, False])[0]
        if ctx.needs_input_grad[2]:
            d_bias = d_rows.sum(0)
        return d_x, d_kernel, d_bias, None


def pixel_rows(x: Tensor) -> Tensor:
    """(N, C, H, W) as (NHW, C). A view when x is channels_last."""
    return x.permute(0, 2, 3, 1).reshape(-1, x.shape[1])
