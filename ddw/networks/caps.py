"""The caps of vesicles: their top and bottom, which face the beam and so were never measured.

The U-Net sees too little of a vesicle to close it. The missing wedge lies in the XZ plane, so a
small network on such planes can look far at little cost. It takes the mean of each pair of rows.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from ddw.networks.streams import Rows

_CELL = 4
_DILATIONS_ALONG_X = 1, 2, 3
_INITIAL_GAIN = 1.7


class CapNet(nn.Module):
    """From (batch, z, x) planes of an answer to the caps that they lack. It has no biases."""

    def __init__(self, fine: int, coarse: int) -> None:
        super().__init__()
        self.stem = nn.Conv2d(1, fine, 3 * _CELL, _CELL, _CELL, bias=False)
        self.coarse = nn.Sequential(
            nn.SiLU(),
            nn.Conv2d(fine, coarse, 4, 2, 1, bias=False),
            *(_Residual(coarse, one) for one in _DILATIONS_ALONG_X),
            nn.ConvTranspose2d(coarse, fine, 2, 2, bias=False),
        )
        self.decoder = _Residual(fine, 1)
        for kernel in self.parameters():
            kernel.data *= _INITIAL_GAIN
        self.head = nn.Parameter(torch.zeros_like(self.stem.weight))

    def forward(self, planes: Tensor) -> Tensor:
        features = self.stem(planes[:, None]).contiguous(memory_format=torch.channels_last)
        features = self.decoder(self.coarse(features) + features)
        # The transposed convolution by `head`, in a form that is five times as fast on the CPU.
        taps = self.head.reshape(-1, 3, _CELL, 3, _CELL).flip(1, 3).permute(2, 4, 0, 1, 3)
        cells = functional.conv2d(features, taps.flatten(0, 1), padding=1)
        return functional.pixel_shuffle(cells, _CELL)[:, 0].float()

    def closed(self, answers: Tensor) -> Tensor:
        """(batch, z, y, x) answers with their caps."""
        planes = pair_means(answers)
        caps = self(planes.flatten(0, 1)).view(planes.shape)
        return answers + caps.movedim(1, 2).repeat_interleave(2, 2)

    def closed_rows(self, planes: Rows) -> Rows:
        """The same, for a stream of (z, x) planes that begins with an even row."""
        for first, second in zip(planes, planes, strict=False):
            (caps,) = self(first.lerp(second, 0.5)[None])
            yield from (first + caps, second + caps)


def pair_means(volumes: Tensor) -> Tensor:
    """From (batch, z, y, x) to (batch, y / 2, z, x)."""
    return volumes.unflatten(2, (-1, 2)).mean(3).movedim(2, 1)


class _Residual(nn.Module):
    def __init__(self, width: int, dilation: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(width, width, 3, 1, (1, dilation), (1, dilation), bias=False)
        self.second = nn.Conv2d(width, width, 3, 1, 1, bias=False)

    def forward(self, features: Tensor) -> Tensor:
        hidden = functional.silu(self.first(functional.silu(features)))
        return self.second(hidden).add_(features)
