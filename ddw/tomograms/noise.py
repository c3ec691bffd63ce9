"""Stand-in halves for a tomogram that has none.

The mean m of real halves and their half difference d hold independent noise of one spectrum, and
the halves are m ± d. A single tomogram is m, so any fresh noise of that spectrum can serve as d
(Pang et al., Recorrupted-to-Recorrupted, CVPR 2021). Back-projected noise is white along the tilt
axis, so its spectrum can be read off the highest frequencies along y, where no signal is left.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from ddw.physics.fourier import filtered, mean_power
from ddw.volumes.volume import reflected

_ORDER = 4  # of the difference along y
_GAIN = 70**0.5  # what that difference does to the deviation of white noise
_ROWS = 192
_ROWS_AT_ONCE = 8


@dataclass(frozen=True)
class NoiseModel:
    amplitude: Tensor  # (z, 1, x // 2 + 1)
    shape: tuple[int, ...]

    @classmethod
    def of(cls, shape: tuple[int, ...], read: Callable[[Sequence[range]], Tensor]) -> Self:
        depth, height, width = shape
        first = max(0, (height - _ROWS) // 2)
        starts = range(first, max(min(height - _ORDER, first + _ROWS), 1), _ROWS_AT_ONCE)
        power = torch.zeros(depth, 1, width // 2 + 1, dtype=torch.float64)
        for start in starts:
            rows = read(
                (range(depth), range(start, start + _ROWS_AT_ONCE + _ORDER), range(width))
            ).double()
            planes = torch.fft.rfft2(rows.diff(_ORDER, dim=1) / _GAIN, dim=(0, 2), norm="ortho")
            power += planes.abs().square().mean(1, keepdim=True) / len(starts)
        return cls(power.sqrt().float(), shape)

    @property
    def deviation(self) -> float:
        amplitude = self.amplitude.double()
        return float(mean_power(amplitude + 0j, torch.tensor(1.0), self.shape[2])) ** 0.5

    def read(self, box: tuple[range, ...]) -> Tensor:
        """Noise for a zyx box: the same for a voxel whichever box asks for it."""
        z, y, x = (reflected(wanted, n) for wanted, n in zip(box, self.shape, strict=True))
        size, planes = (self.shape[0], 1, self.shape[2]), []
        for row in y.tolist():
            white = torch.randn(size, generator=torch.Generator().manual_seed(row))
            planes.append(filtered(white, self.amplitude)[z][..., x])
        return torch.cat(planes, dim=1)
