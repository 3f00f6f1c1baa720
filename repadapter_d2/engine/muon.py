"""Muon: momentum, made orthogonal, as the update of a hidden layer's kernel."""

from typing import Any

import torch
from torch import Tensor

MOMENTUM = 0.95


class Muon(torch.optim.AdamW):
    """Muon for the groups marked "muon", and AdamW for the others.

    PyTorch's own takes only matrices, and works in bfloat16, which many CPUs emulate slowly.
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
            for kernel in (kernel for kernel in group["params"] if kernel.grad is not None):
                state = self.state[kernel]
                if not state:
                    state.update(step=torch.zeros(()), exp_avg=torch.zeros_like(kernel))
                state["step"] += 1
                average = state["exp_avg"].lerp_(kernel.grad, 1 - MOMENTUM)
                nesterov = kernel.grad.lerp(average, MOMENTUM)
                if self.precision == torch.float16:  # Gradients can be outside of its range.
                    nesterov /= nesterov.norm().clamp(min=1e-30)
                update = orthogonalised(nesterov.flatten(1).to(self.precision))
                # This makes its RMS about 0.2, like AdamW's, so that they share a learning rate.
                step_size = group["lr"] * 0.2 * max(update.shape) ** 0.5
                kernel.mul_(1 - group["lr"] * group["weight_decay"])
                kernel.sub_(update.reshape(kernel.shape), alpha=step_size)
                kernel.grad = None  # So that AdamW skips it.
        super().step()


def orthogonalised(x: Tensor) -> Tensor:
    """Return the matrix with its singular values moved close to 1, by five Newton-Schulz steps."""
    if x.shape[0] > x.shape[1]:
        return orthogonalised(x.T).T
    x = x / x.norm().clamp(min=max(1e-12, torch.finfo(x.dtype).tiny))
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x
