"""The layers of the residual networks."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from ddw.networks.convolutions import Convolution

NOTCH_REACH = 3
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
    """A filter with a zero at Nyquist along all axes but the first. It rules out a checkerboard."""
    lengths = volumes.shape[1:]
    volumes = functional.pad(volumes, (NOTCH_REACH,) * 2 * len(lengths), mode="replicate")
    for axis, length in enumerate(lengths, 1):
        volumes = notched(partial(volumes.narrow, axis, length=length))
    return volumes


def notched(shifted: Callable[[int], Tensor]) -> Tensor:
    """That filter along one axis, from the values at each shift from 0 to twice its reach."""
    *outer, centre = _NOTCH
    total = shifted(NOTCH_REACH) * centre
    for shift, tap in enumerate(outer):
        total.add_(shifted(shift), alpha=tap).add_(shifted(2 * NOTCH_REACH - shift), alpha=tap)
    return total
