"""Run a widening 1x1 block on batch statistics as one convolution. See docs/speed.md.

Shapes: P pixels in the batch, I input channels, O output channels. Tensors of size 2O hold the
frozen branch and then the tuned one.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from .kernels import weighted_sum
from .norms import at_least_float32, batch_affine


def pixel_rows(x: Tensor) -> Tensor:
    """Reshape (N, C, H, W) to (NHW, C). A view when x is channels_last."""
    return x.permute(0, 2, 3, 1).reshape(-1, x.shape[1])


def moments_are_cheaper(block: Any, x: Tensor) -> bool:
    """Return whether the covariance, 2PI² + 4OI² products, costs less than a branch's 2PIO."""
    if block.kernel_size != (1, 1) or block.padding != (0, 0) or block.groups != 1:
        return False
    inputs, outputs = block.in_channels, block.out_channels
    pixels = x.numel() // (inputs * block.stride[0] * block.stride[1])
    return pixels * inputs + 2 * outputs * inputs < pixels * outputs


def from_input_moments(block: Any, x: Tensor) -> Tensor:
    """Run the block as one convolution, with each branch's statistics taken from the input's."""
    device = x.device.type
    if torch.is_autocast_enabled(device):
        x = x.to(torch.get_autocast_dtype(device))
    sampled = x[:, :, :: block.stride[0], :: block.stride[1]]
    with torch.autocast(device, enabled=False):
        mean, var = BranchMoments.apply(
            sampled, block.weight.flatten(1), block.tuned.weight.flatten(1)
        )
    pixels = sampled.numel() // block.in_channels
    scale, shift = batch_affine([block.norm, block.tuned.norm], mean, var, pixels)
    delta, zeta = scale.chunk(2)
    kernel = weighted_sum(block.weight, delta, block.tuned.weight, zeta)
    return F.conv2d(x, kernel, shift.view(2, -1).sum(0), block.stride)


class BranchMoments(torch.autograd.Function):
    """Mean W m and variance diag(W C Wᵀ), (2O,) each, from the input's mean m and covariance C.

    Written by hand so that only the input is kept, not its centred copy.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, frozen: Tensor, tuned: Tensor) -> tuple[Tensor, Tensor]:
        rows = at_least_float32(pixel_rows(x))
        mean = rows.mean(0)
        centred = rows - mean
        kernels = torch.cat([frozen, tuned]).to(rows.dtype)
        projected = kernels @ (centred.T @ centred / len(rows))  # W C: (2O, I)
        ctx.save_for_backward(x, frozen, tuned, mean, projected)
        return kernels @ mean, (projected * kernels).sum(1).clamp(min=0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_mean: Tensor, d_var: Tensor) -> tuple[Tensor | None, ...]:
        x, frozen, tuned, mean, projected = ctx.saved_tensors
        d_kernels = torch.outer(d_mean, mean).addcmul_(projected, 2 * d_var[:, None])
        d_x = None
        if ctx.needs_input_grad[0]:
            kernels = torch.cat([frozen, tuned]).to(mean.dtype)
            centred = pixel_rows(x) - mean
            mixing = kernels.T @ (kernels * (2 / len(centred) * d_var[:, None]))  # (I, I)
            offset = d_mean @ kernels / len(centred)
            # In bfloat16 this product is as precise as the convolution's own input gradient;
            # float16 would flush its small factors to zero.
            dtype = torch.bfloat16 if x.dtype == torch.bfloat16 else mean.dtype
            d_rows = torch.addmm(offset.to(dtype), centred.to(dtype), mixing.to(dtype))
            d_x = d_rows.view(len(x), *x.shape[2:], -1).permute(0, 3, 1, 2)
        return d_x, *d_kernels.chunk(2)
