"""An RPN head whose backward pass visits only the pixels that have a gradient."""

from typing import Any

import torch
import torch.nn.functional as F
from detectron2.modeling.proposal_generator.rpn import StandardRPNHead
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from ..layers.moments import pixel_rows

#: The pixels are padded to a multiple of this, since oneDNN compiles a kernel for each new shape.
PIXEL_MULTIPLE = 64


class SparseGradientRPNHead(nn.Module):
    """The stock head of one 3x3 convolution, which scores every anchor and learns from few."""

    def __init__(self, stock: StandardRPNHead) -> None:
        super().__init__()
        self.conv = stock.conv
        self.objectness_logits, self.anchor_deltas = stock.objectness_logits, stock.anchor_deltas

    def forward(self, features: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Return the objectness logits and the box deltas of each level."""
        last_layers = self.objectness_logits, self.anchor_deltas
        last_weight = torch.cat([layer.weight for layer in last_layers])
        last_bias = torch.cat([layer.bias for layer in last_layers])
        outputs = [
            _TwoLayers.apply(x, self.conv.weight, self.conv.bias, last_weight, last_bias)
            for x in features
        ]
        anchors = self.objectness_logits.out_channels
        return [y[:, :anchors] for y in outputs], [y[:, anchors:] for y in outputs]


class _TwoLayers(torch.autograd.Function):
    """A 3x3 convolution, ReLU and a 1x1 convolution."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, last_weight: Tensor, last_bias: Tensor
    ) -> Tensor:
        hidden = F.conv2d(x, weight, bias, padding=1).relu_()
        ctx.save_for_backward(x, weight, hidden, last_weight)
        return F.conv2d(hidden, last_weight, last_bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor, ...]:
        x, weight, hidden, last_weight = ctx.saved_tensors
        found = d_y.abs().sum(1).nonzero()
        image, row, column = F.pad(found, (0, 0, 0, -len(found) % PIXEL_MULTIPLE)).T
        d_y, hidden = (each[image, :, row, column] for each in (d_y, hidden))
        d_y[len(found) :] = 0
        # In the type of the forward pass. Autograd converts each gradient to that of its input.
        weight, last_weight = weight.to(hidden.dtype), last_weight.to(hidden.dtype)
        d_last_weight = (d_y.T @ hidden).view_as(last_weight)
        d_hidden = d_y @ last_weight.flatten(1) * hidden.sign()

        # Each such pixel's 3x3 window: (K, 3, 3). Taps in the padding are clamped, then zeroed.
        reach, (height, width) = torch.arange(-1, 2), x.shape[2:]
        rows, columns = row[:, None, None] + reach[:, None], column[:, None, None] + reach
        inner_rows, inner_columns = rows.clamp(0, height - 1), columns.clamp(0, width - 1)
        inside = ((rows == inner_rows) & (columns == inner_columns)).view(-1, 1).to(weight.dtype)
        pixels = ((image[:, None, None] * height + inner_rows) * width + inner_columns).flatten()

        kernel = weight.permute(0, 2, 3, 1)
        patches = pixel_rows(x).index_select(0, pixels).to(weight.dtype).mul_(inside)
        patches = patches.view(len(d_y), kernel[0].numel())
        d_weight = (d_hidden.T @ patches).view_as(kernel).permute(0, 3, 1, 2)
        d_patches = (d_hidden @ kernel.flatten(1)).view(-1, x.shape[1]).mul_(inside)
        # Not index_put_, whose threads add overlapping windows in any order.
        d_x = torch.zeros_like(x, memory_format=torch.channels_last)
        pixel_rows(d_x).index_add_(0, pixels, d_patches.to(x.dtype))
        return d_x, d_weight, d_hidden.sum(0), d_last_weight, d_y.sum(0)
