"""Muon (Jordan et al., 2024): momentum whose update is made nearly orthogonal.

`torch.optim.Muon` takes only matrices and always works in bfloat16, which most CPUs emulate.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)
_ITERATIONS = 3


class Muon(torch.optim.Optimizer):
    """For convolution kernels, each taken as a matrix with one row an output channel."""

    def __init__(
        self, kernels: Iterable[Tensor], lr: float, weight_decay: float, dtype: torch.dtype
    ) -> None:
        super().__init__(kernels, {"lr": lr, "weight_decay": weight_decay, "momentum": 0.85})
        self._dtype = dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for kernel in group["params"]:
                if "velocity" not in self.state[kernel]:
                    self.state[kernel]["velocity"] = torch.zeros_like(kernel)
                velocity = self.state[kernel]["velocity"].lerp_(kernel.grad, 1 - group["momentum"])
                ahead = kernel.grad.lerp(velocity, group["momentum"]).movedim(1, -1)
                update = orthogonalized(ahead.flatten(1), self._dtype).view(ahead.shape)
                kernel.mul_(1 - group["lr"] * group["weight_decay"])
                kernel.add_(update.movedim(-1, 1), alpha=-group["lr"])


def orthogonalized(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """The matrix with its larger singular values brought near 1."""
    linear, cubic, quintic = _NEWTON_SCHULZ
    matrix = (matrix / (matrix.norm() + 1e-12)).to(dtype)
    for _ in range(_ITERATIONS):
        gram = matrix @ matrix.T
        polynomial = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrix = torch.addmm(matrix, polynomial, matrix, beta=linear)
    return matrix
