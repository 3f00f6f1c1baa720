"""Change a conv + BN's statistics or filter norms without changing what it computes."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ..utils.comm import all_gather

EPS = 1e-5  # Of every BatchNorm that Detectron2 builds.
# Below this variance eps takes part in the normalisation, which then depends on the filter's norm.
_MIN_VARIANCE = 100 * EPS
# A folded layer's variance is a placeholder, so there only the filter's size shows it to be dead.
_MAX_SCALE = 1e6


def is_folded(norm: Any) -> bool:
    """Return whether a BatchNorm's statistics are the placeholders 0 and 1 (or 1 - eps)."""
    return not norm.running_mean.any() and bool((norm.running_var - 1).abs().max() < 10 * EPS)


@torch.no_grad()
def reestimate(
    norms: list[Any], forward: Callable[[Tensor], Any], batches: Iterable[Tensor]
) -> int:
    """Give `norms` the statistics of their inputs on all ranks; return the number of images.

    `forward` runs in evaluation mode. No layer's output changes, so one pass serves them all.
    """
    # For each norm, [3, C]: the count, the sum and the sum of squares.
    moments = {norm: torch.zeros(3, len(norm.weight)).double() for norm in norms}

    def record(norm: nn.Module, inputs: tuple[Tensor]) -> None:
        (x,) = inputs
        variance, mean = torch.stack(torch.var_mean(x, (0, 2, 3), correction=0)).cpu().double()
        count = x[:, 0].numel()
        moments[norm] += count * torch.stack([torch.ones_like(mean), mean, variance + mean**2])

    images = 0
    with contextlib.ExitStack() as hooks:
        for norm in norms:
            hooks.enter_context(norm.register_forward_pre_hook(record))
        for batch in batches:
            forward(batch)
            images += len(batch)
    rank_images, rank_moments = zip(*all_gather((images, list(moments.values()))), strict=True)
    if not any(rank_images):
        return 0
    for index, norm in enumerate(norms):
        pooled = torch.stack([each[index] for each in rank_moments]).sum(0)
        count, total, squares = pooled.to(norm.weight.device)
        mean = total / count
        # The biased variance, since that is what training mode divides by.
        _set_statistics(norm, mean, (squares / count - mean**2).clamp(min=0))
    return sum(rank_images)


def _set_statistics(norm: Any, mean: Tensor, variance: Tensor) -> None:
    """Set a BN's statistics, and change its weight and bias so that its output stays."""
    slope = norm.weight / (norm.running_var.double() + norm.eps).sqrt()
    norm.bias.copy_(norm.bias + slope * (mean - norm.running_mean))
    norm.weight.copy_(slope * (variance + norm.eps).sqrt())
    norm.running_mean.copy_(mean)
    norm.running_var.copy_(variance)


@torch.no_grad()
def rescale_filters(conv: Any, filter_norm: float, batch_statistics: bool = True) -> int:
    """Scale a Detectron2 Conv2d's filters to an L2 norm; return how many were left alone."""
    norm = conv.norm
    variance = norm.running_var.double()
    scale = filter_norm / conv.weight.double().flatten(1).norm(dim=1)
    alive = scale < _MAX_SCALE
    if batch_statistics:
        alive &= variance * scale.clamp(max=1) ** 2 > _MIN_VARIANCE
    scale = scale.where(alive, 1.0)
    conv.weight.copy_(conv.weight * scale.view(-1, 1, 1, 1))
    norm.weight.copy_(
        norm.weight * ((variance + norm.eps / scale**2) / (variance + norm.eps)).sqrt()
    )
    norm.running_mean.copy_(norm.running_mean * scale)
    norm.running_var.copy_(variance * scale**2)
    return int((~alive).sum())
