"""The layers of the residual networks."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

_TOO_SMALL_FOR_ONEDNN = 20480  # up to here, torch convolves a float32 batch of one by a slow path
_NOTCH = (1 / 64, -6 / 64, 15 / 64, 44 / 64)  # the outer taps and the centre of 1 - sin⁶(π k)


class Convolution(nn.Conv3d):
    """3³, keeping the size."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, 3, padding=1)

    def forward(self, features: Tensor) -> Tensor:
        """A lone small volume goes as a batch of its two halves, which is 2 to 3 times faster."""
        batch, channels, z, y, x = features.shape
        on_cpu = features.device.type == "cpu"
        if on_cpu and torch.is_autocast_enabled("cpu") and min(z, y, x) <= 2:
            with torch.autocast("cpu", enabled=False):  # torch 2.13 gets this gradient wrong
                return super().forward(features.float()).to(features.dtype)
        plain = on_cpu and not torch.is_autocast_enabled("cpu")
        if not (plain and batch == 1 and channels * z * y <= _TOO_SMALL_FOR_ONEDNN) or z % 2:
            return super().forward(features)
        padded = functional.pad(features.movedim(1, -1), (0,) * 6 + (1, 1))
        halves = torch.cat([padded[:, : z // 2 + 2], padded[:, z // 2 :]]).movedim(-1, 1)
        output = functional.conv3d(halves, self.weight, self.bias, padding=(0, 1, 1))
        return output.movedim(1, -1).reshape(1, z, y, x, -1).movedim(-1, 1)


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
