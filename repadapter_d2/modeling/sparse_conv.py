"""A convolution whose backward pass visits only the pixels that have a gradient."""

from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from ..layers.windows import Windows, as_kernel, kernel_rows, pixel_rows

GEOMETRY = SimpleNamespace(kernel_size=(3, 3), stride=(1, 1), padding=(1, 1), dilation=(1, 1))


class SparseGradientConv(nn.Module):
    """Takes over a 3x3 convolution and its ReLU whose output is mostly left out of the loss.

    The RPN's is: it scores every anchor and learns from 256 an image.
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
        (pixels,) = torch.where(d_y.any(dim=1).flatten())
        d_out = (pixel_rows(d_y)[pixels] * (pixel_rows(y)[pixels] > 0)).to(weight.dtype)
        windows = Windows(GEOMETRY, x, pixels)
        d_weight = d_out.T @ windows.gather(x).to(weight.dtype)
        d_x = torch.zeros_like(x, memory_format=torch.channels_last)
        windows.add_to(d_x, d_out @ kernel_rows(weight))
        return d_x, as_kernel(d_weight, weight), d_out.sum(0)
