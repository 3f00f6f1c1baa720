"""Batch normalisation with fixed or pooled statistics, and the algebra that fused paths share."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn


class FixedBatchNorm2d(nn.BatchNorm2d):
    """Always normalises by its stored statistics. Its weight and bias still train."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.training = False

    def train(self, mode: bool = True) -> "FixedBatchNorm2d":
        return self


class SyncedBatchNorm2d(nn.BatchNorm2d):
    """Batch statistics over all ranks' pixels. Unlike `nn.SyncBatchNorm` it also runs on CPU."""

    def forward(self, x: Tensor) -> Tensor:
        if not is_synced(self):
            return super().forward(x)
        return normalise_synced([self], x)


class SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        total = x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, d_total: Tensor) -> Tensor:
        return SumOverRanks.apply(d_total)


def is_synced(norm: nn.Module) -> bool:
    """Return whether this layer's next batch statistics involve other ranks."""
    several_ranks = dist.is_initialized() and dist.get_world_size() > 1
    return isinstance(norm, SyncedBatchNorm2d) and norm.training and several_ranks


def at_least_float32(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def convolution_dtype(x: Tensor) -> torch.dtype:
    """Return the type in which a convolution would take `x`, given autocast."""
    device = x.device.type
    casts = not x.is_meta and x.dtype != torch.float64 and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if casts else x.dtype


def concatenated(norms: list[Any], name: str) -> Tensor:
    """Concatenate one named tensor of each layer."""
    return torch.cat([getattr(norm, name) for norm in norms])


def stored_affine(norm: Any, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return the scale and shift that a layer's running statistics give (equation 5)."""
    scale = norm.weight.to(dtype) * (norm.running_var.to(dtype) + norm.eps).rsqrt()
    return scale, norm.bias.to(dtype) - norm.running_mean.to(dtype) * scale


def batch_affine(norms: list[Any], mean: Tensor, var: Tensor, pixels: int) -> tuple[Tensor, Tensor]:
    """Return the scale and shift of layers, given their inputs' concatenated moments.

    Updates the running statistics, as calling the layers would.
    """
    count: Any = pixels
    if is_synced(norms[0]):
        mean, var, count = pool_moments(mean, var, pixels)
    with torch.no_grad():
        update_running_statistics(norms, mean, var * (count / (count - 1)))
    scale = concatenated(norms, "weight") * (var + norms[0].eps).rsqrt()
    return scale, concatenated(norms, "bias") - mean * scale


def normalise_synced(norms: list[Any], x: Tensor) -> Tensor:
    """Apply several layers to their channels of `x` with one all-reduce."""
    wide = at_least_float32(x)
    var, mean = torch.var_mean(wide, (0, 2, 3), correction=0)
    scale, shift = batch_affine(norms, mean, var, x.numel() // x.shape[1])
    return torch.addcmul(shift[:, None, None], wide, scale[:, None, None]).to(x.dtype)


def pool_moments(mean: Tensor, var: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the mean, biased variance and count over all ranks, differentiably."""
    # In float64, because the variance is a difference of squares.
    wide = mean.double()
    sums = SumOverRanks.apply(
        count * torch.stack([wide, var + wide.square(), torch.ones_like(wide)])
    )
    total = sums[2].detach()
    pooled_mean = sums[0] / total
    pooled_var = (sums[1] / total - pooled_mean.square()).clamp(min=0)
    return pooled_mean.to(mean.dtype), pooled_var.to(mean.dtype), total.to(mean.dtype)


def update_running_statistics(norms: list[Any], mean: Tensor, unbiased_var: Tensor) -> None:
    """Move each layer's running statistics towards its part of a batch's."""
    parts = zip(norms, mean.chunk(len(norms)), unbiased_var.chunk(len(norms)), strict=True)
    for norm, own_mean, own_var in parts:
        norm.num_batches_tracked += 1
        momentum = 1 / int(norm.num_batches_tracked) if norm.momentum is None else norm.momentum
        # Through .data, as PyTorch's own kernel does: an earlier call's backward may hold them.
        norm.running_mean.data.lerp_(own_mean, momentum)
        norm.running_var.data.lerp_(own_var, momentum)
