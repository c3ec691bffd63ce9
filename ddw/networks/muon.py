"""Muon (Jordan et al., 2024): momentum whose update is made nearly orthogonal.

`torch.optim.Muon` takes only matrices and always works in bfloat16, which most CPUs emulate.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)
_ITERATIONS = 3


class Muon(torch.optim.Optimizer):
    """For convolution kernels, each taken as a matrix with one row an output channel."""

    def __init__(
        self,
        kernels: Iterable[Tensor],
        lr: float,
        weight_decay: float,
        momentum: float,
        dtype: torch.dtype,
    ) -> None:
        super().__init__(kernels, {"lr": lr, "weight_decay": weight_decay, "momentum": momentum})
        self.directions: Callable[[Sequence[Tensor]], Sequence[Tensor]] = partial(
            _directions, dtype=dtype
        )

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            kernels = group["params"]
            for kernel in kernels:
                if "velocity" not in self.state[kernel]:
                    self.state[kernel]["velocity"] = torch.zeros_like(kernel)
            gradients = [kernel.grad for kernel in kernels]
            velocities = [self.state[kernel]["velocity"] for kernel in kernels]
            torch._foreach_lerp_(velocities, gradients, 1 - group["momentum"])
            torch._foreach_lerp_(gradients, velocities, group["momentum"])
            torch._foreach_mul_(kernels, 1 - group["lr"] * group["weight_decay"])
            torch._foreach_add_(kernels, list(self.directions(gradients)), alpha=-group["lr"])


def kernels_and_biases(network: nn.Module) -> tuple[list[Tensor], list[Tensor]]:
    """For Muon and for Adam. Frozen weights are in neither."""
    trained: list[Tensor] = [one for one in network.parameters() if one.requires_grad]
    return [one for one in trained if one.ndim > 1], [one for one in trained if one.ndim == 1]


def scale_gradients(weights: Iterable[Tensor], factor: Callable[[Tensor], Tensor]) -> None:
    """By a `factor` that depends on the length of the kernels' gradient."""
    gradients = [one.grad for one in weights if one.grad is not None]
    length = nn.utils.get_total_norm([one for one in gradients if one.ndim > 1], foreach=True)
    torch._foreach_mul_(gradients, factor(length + 1e-12))


def _directions(gradients: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Kernels of one shape go through each operation together: a GPU waits for every call."""
    found: dict[int, Tensor] = {}
    for shape in dict.fromkeys(one.shape for one in gradients):
        alike = [index for index, one in enumerate(gradients) if one.shape == shape]
        ahead = torch.stack([gradients[index].movedim(1, -1) for index in alike])
        updates = orthogonalized(ahead.flatten(2), dtype).to(ahead.dtype)
        found |= zip(alike, updates.view(ahead.shape).movedim(-1, 2).unbind(), strict=True)
    return [found[index] for index in range(len(gradients))]


def orthogonalized(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """A batch of matrices, with their larger singular values brought near 1."""
    linear, cubic, quintic = _NEWTON_SCHULZ
    norms = torch.linalg.matrix_norm(matrices, keepdim=True)
    matrices = (matrices / (norms + 1e-12)).to(dtype)
    for _ in range(_ITERATIONS):
        gram = torch.bmm(matrices, matrices.mT)
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=linear)
    return matrices
