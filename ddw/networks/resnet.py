"""The tuned recipe's network: a small residual U-Net that works at half and quarter resolution."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from ddw.networks.blocks import Residual, without_nyquist
from ddw.networks.convolutions import Convolution
from ddw.networks.folding import folded, in_each_cell, unfolded
from ddw.physics.outliers import near_outliers

_LEAKY = partial(functional.leaky_relu, negative_slope=0.1)
_BYPASS_PACE = 4.0  # so that Adam can take the bypass from 0 to 1 in a short fit


class TunedNet(nn.Module):
    """(batch, z, y, x) to the same, for edges that are multiples of `stride`.

    It has no normalization layers, so an output voxel depends only on the input within `reach`.
    A constant input gives a constant output: features are upsampled by repetition, and the last
    filter has a zero at Nyquist. That is what rules out a checkerboard. Outliers pass around it,
    and with `bypass` so does a learned share of the input, which keeps the finest detail.
    """

    stride = 4

    def __init__(self, width: int, depth: int, bypass: bool = False) -> None:
        super().__init__()
        self.reach = 16 + 8 * depth
        self.floats_per_voxel = 4 + width * 5 // 8  # held at once during inference
        self.stem = Convolution(8, width)
        self.encoder = Residual(width, _LEAKY)
        self.down = nn.Conv3d(width, 2 * width, 2, stride=2)
        self.coarse = nn.Sequential(*(Residual(2 * width, _LEAKY) for _ in range(depth)))
        self.up = nn.Conv3d(2 * width, width, 1)
        self.decoder = Residual(width, _LEAKY)
        self.head = nn.Conv3d(width, 8, 1)
        self.head.weight.data *= 0.1
        self.bypass = nn.Parameter(torch.zeros(1)) if bypass else None
        self.to(memory_format=torch.channels_last_3d)  # type: ignore[call-overload]

    def forward(self, volumes: Tensor) -> Tensor:
        untouched = near_outliers(volumes)
        features = self.encoder(self.stem(folded(volumes.masked_fill(untouched, 0))))
        features = in_each_cell(self.up(self.coarse(self.down(features)))).add_(features)
        output = without_nyquist(unfolded(self.head(self.decoder(features))).float())
        if self.bypass is not None:
            output = output.addcmul(volumes, self.bypass, value=_BYPASS_PACE)
        return torch.where(untouched, volumes, output)
