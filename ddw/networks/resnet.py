"""The tuned recipe's network: a small residual U-Net that works at half and quarter resolution."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from ddw.physics.outliers import near_outliers

_SLOPE = 0.1
_BYPASS_PACE = 4.0  # so that Adam can take the bypass from 0 to 1 in a short fit
_TOO_SMALL_FOR_ONEDNN = 20480  # up to here, torch convolves a float32 batch of one by a slow path
_NOTCH = (1 / 64, -6 / 64, 15 / 64, 44 / 64)  # the outer taps and the centre of 1 - sin⁶(π k)


class _Convolution(nn.Conv3d):
    """3³, keeping the size."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, 3, padding=1)

    def forward(self, features: Tensor) -> Tensor:
        """A lone small volume goes as a batch of its two halves, which is 2 to 3 times faster."""
        batch, channels, z, y, x = features.shape
        plain = features.device.type == "cpu" and not torch.is_autocast_enabled("cpu")
        if not (plain and batch == 1 and channels * z * y <= _TOO_SMALL_FOR_ONEDNN) or z % 2:
            return super().forward(features)
        padded = functional.pad(features.movedim(1, -1), (0,) * 6 + (1, 1))
        halves = torch.cat([padded[:, : z // 2 + 2], padded[:, z // 2 :]]).movedim(-1, 1)
        output = functional.conv3d(halves, self.weight, self.bias, padding=(0, 1, 1))
        return output.movedim(1, -1).reshape(1, z, y, x, -1).movedim(-1, 1)


class _Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first = _Convolution(width, width)
        self.second = _Convolution(width, width)

    def forward(self, features: Tensor) -> Tensor:
        hidden = self.first(functional.leaky_relu(features, _SLOPE))
        return self.second(functional.leaky_relu_(hidden, _SLOPE)).add_(features)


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
        self.stem = _Convolution(8, width)
        self.encoder = _Residual(width)
        self.down = nn.Conv3d(width, 2 * width, 2, stride=2)
        self.coarse = nn.Sequential(*(_Residual(2 * width) for _ in range(depth)))
        self.up = nn.Conv3d(2 * width, width, 1)
        self.decoder = _Residual(width)
        self.head = nn.Conv3d(width, 8, 1)
        self.head.weight.data *= 0.1
        self.bypass = nn.Parameter(torch.zeros(1)) if bypass else None
        self.to(memory_format=torch.channels_last_3d)  # type: ignore[call-overload]

    def forward(self, volumes: Tensor) -> Tensor:
        untouched = near_outliers(volumes)
        features = self.encoder(self.stem(_folded(volumes.masked_fill(untouched, 0))))
        features = _added_to_each_cell(features, self.up(self.coarse(self.down(features))))
        output = _without_nyquist(_unfolded(self.head(self.decoder(features))).float())
        if self.bypass is not None:
            output = output.addcmul(volumes, self.bypass, value=_BYPASS_PACE)
        return torch.where(untouched, volumes, output)


def _folded(volumes: Tensor) -> Tensor:
    """Each 2³ cell becomes eight channels, stored last."""
    batch, z, y, x = volumes.shape
    cells = volumes.reshape(batch, z // 2, 2, y // 2, 2, x // 2, 2).permute(0, 1, 3, 5, 2, 4, 6)
    return cells.flatten(4).movedim(-1, 1)


def _unfolded(features: Tensor) -> Tensor:
    batch, _, z, y, x = features.shape
    cells = features.movedim(1, -1).unflatten(-1, (2, 2, 2)).permute(0, 1, 4, 2, 5, 3, 6)
    return cells.reshape(batch, 2 * z, 2 * y, 2 * x)


def _added_to_each_cell(fine: Tensor, coarse: Tensor) -> Tensor:
    batch, channels, z, y, x = coarse.shape
    cells = fine.movedim(1, -1).reshape(batch, z, 2, y, 2, x, 2, channels)
    total = cells + coarse.movedim(1, -1)[:, :, None, :, None, :, None]
    return total.reshape(batch, 2 * z, 2 * y, 2 * x, channels).movedim(-1, 1)


def _without_nyquist(volumes: Tensor) -> Tensor:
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
