"""The layers of the residual networks."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from ddw.networks.convolutions import Convolution

_NOTCH = (1 / 64, -6 / 64, 15 / 64, 44 / 64)  # the outer taps and the centre of 1 - sin⁶(π k)


class Residual(nn.Module):
    def __init__(self, width: int, activation: Callable[..., Tensor]) -> None:
        super().__init__()
        self.first = Convolution(width, width)
        self.second = Convolution(width, width)
        self.activation = activation

    def forward(self, features: Tensor) -> Tensor:
        hidden = self.first(self.activation(features))
        hidden = self.activation(hidden, inplace=not torch.is_grad_enabled())
        return self.second(hidden).add_(features)


def without_nyquist(volumes: Tensor) -> Tensor:
    """A filter with a zero at Nyquist, which rules out a checkerboard."""
    *outer, centre = _NOTCH
    volumes = functional.pad(volumes, (len(outer),) * 6, mode="replicate")
    for axis in (1, 2, 3):
        length = volumes.shape[axis] - 2 * len(outer)
        total = volumes.narrow(axis, len(outer), length) * centre
        for start, tap in enumerate(outer):
            total.add_(volumes.narrow(axis, start, length), alpha=tap)
            total.add_(volumes.narrow(axis, 2 * len(outer) - start, length), alpha=tap)
        volumes = total
    return volumes
