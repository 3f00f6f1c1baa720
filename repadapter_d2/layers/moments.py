"""A Rep-Adapter block on batch statistics as one convolution. See docs/speed.md.

Both branches' statistics come from input patches, all of them or a sample, so neither branch's
output is needed. Shapes: P patches of I values, and O output channels. Tensors of size 2O hold
the frozen branch and then the tuned one.
"""

import math
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .kernels import weighted_sum
from .norms import at_least_float32, batch_affine, convolution_dtype
from .windows import EveryPixel, Windows, as_kernel, kernel_rows, output_size

Patches = Windows | EveryPixel


def output_pixels(block: Any, x: Tensor) -> int:
    return len(x) * math.prod(output_size(block, x))


def covariance_pays(block: Any, patches: int) -> bool:
    """Whether the covariance, 2PI² + 4OI² products, costs less than a second branch, 2PIO."""
    inputs, outputs = block.weight[0].numel(), block.out_channels
    return patches * inputs + 2 * outputs * inputs < patches * outputs


def moments_pay(block: Any, x: Tensor) -> bool:
    """Whether exact statistics are cheaper from the input, as for a widening 1x1 layer."""
    pointwise = block.kernel_size == (1, 1) and block.padding == (0, 0) and block.groups == 1
    return pointwise and covariance_pays(block, output_pixels(block, x))


def sampling_pays(block: Any, x: Tensor) -> bool:
    plain = block.groups == 1 and block.padding_mode == "zeros" and type(block.padding) is tuple
    return plain and 0 < 2 * block.statistics_pixels <= output_pixels(block, x)


def stratified(count: int, pixels: int, device: torch.device) -> Tensor:
    """One pixel from each of `count` equal stretches, so that all pixels are as likely."""
    starts = torch.arange(count, device=device) * pixels
    return (starts + torch.randint(pixels, (count,), device=device)) // count


def from_input_moments(block: Any, x: Tensor, sample: int = 0) -> Tensor:
    """The block's output, on the statistics of that many pixels, or else of all."""
    x, pixels = x.to(convolution_dtype(x)), output_pixels(block, x)
    patches: Patches = EveryPixel(block)
    if sample:
        patches = Windows(block, x, stratified(sample, pixels, x.device))
    moments = ByCovariance if covariance_pays(block, sample or pixels) else ByProjection
    with nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False):
        same_x, mean, var = moments.apply(x, block.weight, block.tuned.weight, patches)
    scale, shift = batch_affine([block.norm, block.tuned.norm], mean, var, pixels)
    delta, zeta = scale.chunk(2)
    kernel = weighted_sum(block.weight, delta, block.tuned.weight, zeta)
    bias = torch.add(*shift.chunk(2))
    return block._conv_forward(same_x if x.requires_grad else x, kernel, bias)


class BranchMoments(torch.autograd.Function):
    """From `x`, both kernels and the patches: `x` again, and the mean and variance, (2O,) each.

    Written by hand so that the patches are not kept. The convolution takes the `x` that comes out,
    so that the patches' gradient can be added to the convolution's, with no second full tensor.
    """

    @staticmethod
    def keep(ctx: Any, patches: Patches, *tensors: Tensor) -> None:
        ctx.patches = patches
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)

    @staticmethod
    def joined(ctx: Any, d_x: Tensor, d_patches: Tensor) -> Tensor:
        d_x = d_x.contiguous(memory_format=torch.channels_last)
        ctx.patches.add_to(d_x, d_patches)
        return d_x


class ByCovariance(BranchMoments):
    """W m and diag(W C Wᵀ), from the patches' mean m and covariance C."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, frozen: Tensor, tuned: Tensor, patches: Patches) -> tuple:
        rows = at_least_float32(patches.gather(x))
        mean = rows.mean(0)
        centred = rows - mean
        kernels = kernel_rows(torch.cat([frozen, tuned])).to(rows.dtype)
        projected = kernels @ (centred.T @ centred / len(rows))  # W C: (2O, I)
        BranchMoments.keep(ctx, patches, x, frozen, tuned, mean, projected)
        return x, kernels @ mean, (projected * kernels).sum(1).clamp(min=0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_x: Tensor, d_mean: Tensor, d_var: Tensor) -> tuple:
        x, frozen, tuned, mean, projected = ctx.saved_tensors
        d_kernels = torch.outer(d_mean, mean).addcmul_(projected, 2 * d_var[:, None])
        if ctx.needs_input_grad[0]:
            kernels = kernel_rows(torch.cat([frozen, tuned])).to(mean.dtype)
            centred = ctx.patches.gather(x) - mean
            mixing = kernels.T @ (kernels * (2 / len(centred) * d_var[:, None]))  # (I, I)
            offset = d_mean @ kernels / len(centred)
            # In bfloat16 this product is as precise as the convolution's own input gradient;
            # float16 would flush its small factors to zero.
            dtype = torch.bfloat16 if x.dtype == torch.bfloat16 else mean.dtype
            d_patches = torch.addmm(offset.to(dtype), centred.to(dtype), mixing.to(dtype))
            d_x = BranchMoments.joined(ctx, d_x, d_patches)
        return d_x, *(as_kernel(part, tuned) for part in d_kernels.chunk(2)), None


class ByProjection(BranchMoments):
    """From both branches' outputs at the patches, which are multiplied in the type of `x`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, frozen: Tensor, tuned: Tensor, patches: Patches) -> tuple:
        kernels = kernel_rows(torch.cat([frozen, tuned])).to(x.dtype)
        outputs = at_least_float32(patches.gather(x) @ kernels.T)
        mean = outputs.mean(0)
        centred = outputs.sub_(mean)
        BranchMoments.keep(ctx, patches, x, frozen, tuned, centred.to(x.dtype))
        return x, mean, centred.square().mean(0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_x: Tensor, d_mean: Tensor, d_var: Tensor) -> tuple:
        x, frozen, tuned, centred = ctx.saved_tensors
        count = len(centred)
        d_outputs = torch.addcmul(d_mean / count, centred, d_var * (2 / count)).to(x.dtype)
        rows = ctx.patches.gather(x)
        d_kernels = [
            as_kernel(part.T @ rows, tuned) if needed else None
            for part, needed in zip(d_outputs.chunk(2, 1), ctx.needs_input_grad[1:3], strict=True)
        ]
        if ctx.needs_input_grad[0]:
            kernels = kernel_rows(torch.cat([frozen, tuned])).to(x.dtype)
            d_x = BranchMoments.joined(ctx, d_x, torch.mm(d_outputs, kernels, out=rows))
        return d_x, *d_kernels, None
