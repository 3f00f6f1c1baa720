"""Muon: momentum, made orthogonal, as the update of a hidden layer's kernel."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

MOMENTUM = 0.95
#: A Newton-Schulz iteration takes each singular value s to A s + B s³ + C s⁵.
A, B, C = 3.4445, -4.775, 2.0315
#: How many iterations start from one Gram matrix. That has the square of the condition number, so
#: in 16 bits it must be computed afresh after two.
PASSES_IN_FLOAT32, PASSES_IN_16_BITS = (5,), (2, 2, 1)


class Muon(torch.optim.AdamW):
    """Muon for the groups marked "muon", and AdamW for the others.

    PyTorch's own takes only matrices, one at a time, and works in bfloat16, which many CPUs
    emulate slowly.
    """

    def __init__(
        self, groups: Any, precision: torch.dtype = torch.float32, **settings: Any
    ) -> None:
        """`precision` is that of the orthogonalisation, which needs little."""
        super().__init__(groups, **settings)
        self.precision = precision

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in (group for group in self.param_groups if group["muon"]):
            if kernels := [kernel for kernel in group["params"] if kernel.grad is not None]:
                self.update(kernels, group["lr"], group["weight_decay"])
        super().step()

    def update(self, kernels: list[Any], learning_rate: float, weight_decay: float) -> None:
        """Update the kernels, and clear their gradients so that AdamW skips them."""
        for kernel in kernels:
            if not self.state[kernel]:
                self.state[kernel].update(step=torch.zeros(()), exp_avg=torch.zeros_like(kernel))
            self.state[kernel]["step"] += 1
        averages = [self.state[kernel]["exp_avg"] for kernel in kernels]
        gradients = [kernel.grad for kernel in kernels]
        torch._foreach_lerp_(averages, gradients, 1 - MOMENTUM)
        torch._foreach_lerp_(gradients, averages, MOMENTUM)  # Nesterov's momentum
        # Before the cast, as gradients can be outside of float16's range.
        norms = torch.stack(torch._foreach_norm(gradients)).clamp(min=1e-30)
        torch._foreach_div_(gradients, norms.unbind())
        updates = orthogonalised([each.to(self.precision).flatten(1) for each in gradients])
        torch._foreach_mul_(kernels, 1 - learning_rate * weight_decay)
        for kernel, gradient, update in zip(kernels, gradients, updates, strict=True):
            # This makes their RMS about 0.2, like AdamW's, so that they share a learning rate.
            step_size = learning_rate * 0.2 * max(update.shape) ** 0.5
            # Through the gradient's memory, since a sum of two types would allocate more.
            kernel.sub_(gradient.copy_(update.reshape(kernel.shape)), alpha=step_size)
            kernel.grad = None


def orthogonalised(matrices: list[Tensor]) -> list[Tensor]:
    """Move the singular values of matrices, each of norm 1, close to 1.

    The iterations run on Gram matrices, which are small, and on all of one size at once.
    """
    wide = [x.T if len(x) > x.shape[1] else x for x in matrices]
    passes = PASSES_IN_FLOAT32 if wide[0].dtype == torch.float32 else PASSES_IN_16_BITS
    by_rows = defaultdict(list)
    for index, x in enumerate(wide):
        by_rows[len(x)].append(index)
    for indices in by_rows.values():
        for iterations in passes:
            grams = torch.stack([wide[index] @ wide[index].T for index in indices])
            for index, factor in zip(indices, combined_factor(grams, iterations), strict=True):
                wide[index] = factor @ wide[index]
    return [y if y.shape == x.shape else y.T for x, y in zip(matrices, wide, strict=True)]


def combined_factor(gram: Tensor, iterations: int) -> Tensor:
    """Return the matrices by which so many iterations multiply x, from `x xᵀ` alone."""

    def one_iteration(gram: Tensor) -> Tensor:
        factor = torch.baddbmm(gram, gram, gram, beta=B, alpha=C)
        factor.diagonal(dim1=1, dim2=2).add_(A)
        return factor

    product = factor = one_iteration(gram)
    for _ in range(iterations - 1):
        gram = factor @ gram @ factor
        factor = one_iteration(gram)
        product = factor @ product
    return product
