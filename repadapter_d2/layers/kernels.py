"""Merge the two branches of many blocks at once, each into one kernel and bias."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from .norms import concatenated, convolution_dtype


def weighted_sum(frozen: Tensor, delta: Tensor, tuned: Tensor, zeta: Tensor) -> Tensor:
    """Return diag(δ) w0 + diag(ζ) w."""
    if frozen.is_contiguous():
        rows = WeightedRows.apply(frozen.flatten(1), delta, tuned.flatten(1), zeta)
        return rows.view_as(frozen)
    # In the order of channels_last memory: broadcasting over any other is several times slower.
    frozen, tuned = (kernel.permute(0, 2, 3, 1) for kernel in (frozen, tuned))
    rows = WeightedRows.apply(frozen.flatten(1), delta, tuned.flatten(1), zeta)
    return rows.view_as(frozen).permute(0, 3, 1, 2)


class WeightedRows(torch.autograd.Function):
    """`weighted_sum` of matrices. Autograd would make several temporary ones of their size."""

    @staticmethod
    def forward(ctx: Any, frozen: Tensor, delta: Tensor, tuned: Tensor, zeta: Tensor) -> Tensor:
        ctx.save_for_backward(frozen, delta, tuned, zeta)
        return (frozen * delta[:, None]).addcmul_(tuned, zeta[:, None])

    @staticmethod
    def backward(ctx: Any, d_sum: Tensor) -> tuple[Tensor | None, ...]:
        frozen, delta, tuned, zeta = ctx.saved_tensors
        d_delta, d_zeta = (
            (rows[:, None].to(d_sum.dtype) @ d_sum[:, None].mT).flatten()
            for rows in (frozen, tuned)
        )
        d_frozen = d_sum * delta[:, None] if ctx.needs_input_grad[0] else None
        return d_frozen, d_delta, d_sum * zeta[:, None], d_zeta


def merge_blocks(blocks: list[Any]) -> dict[Any, tuple[Tensor, Tensor]]:
    """Return each block's `merged()`, in a few operators for each shape of filter."""
    alike = defaultdict(list)
    for block in blocks:
        alike[block.weight.shape[1:]].append(block)
    blocks = [block for group in alike.values() for block in group]
    norms = [block.norm for block in blocks] + [block.tuned.norm for block in blocks]
    variances = torch._foreach_add([n.running_var for n in norms], [n.eps for n in norms])
    scale = concatenated(norms, "weight") * torch.cat(variances).rsqrt()
    means = concatenated(norms, "running_mean")
    shift = torch.addcmul(concatenated(norms, "bias"), means, scale, value=-1)

    dtype = convolution_dtype(blocks[0].weight)  # Or else each convolution would cast its own.
    filters = [[block.out_channels for block in group] for group in alike.values()]
    factors = scale.split([sum(counts) for counts in filters] * 2)
    kernels: list[Tensor] = []
    for index, (group, counts) in enumerate(zip(alike.values(), filters, strict=True)):
        frozen = concatenated(group, "weight")
        tuned = concatenated([block.tuned for block in group], "weight")
        delta, zeta = factors[index :: len(alike)]
        kernels += weighted_sum(frozen, delta, tuned, zeta).to(dtype).split(counts)
    biases = torch.add(*shift.chunk(2)).to(dtype).split([block.out_channels for block in blocks])
    return dict(zip(blocks, zip(kernels, biases, strict=True), strict=True))
