"""Stand-in halves for a tomogram that has none.

The mean m of real halves and their half difference d hold independent noise of one spectrum, and
the halves are m ± d. A single tomogram is m, so any fresh noise of that spectrum can serve as d
(Pang et al., Recorrupted-to-Recorrupted, CVPR 2021). Back-projected noise is white along the tilt
axis, but for a low-pass filter. So its spectrum can be read off the highest frequencies along that
axis which the filter has left, where there is no signal.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from ddw.physics.fourier import filtered_in_slabs, frequencies, mean_power, radii
from ddw.physics.wedge import Wedge
from ddw.volumes.volume import Reader, reflected

_REACH = 8  # rows, over which the noise may be correlated
_PIECE = 4 * _REACH + 1  # rows, whose spectrum is taken at once
_ROWS = 192
_NEAR_THE_AXIS = 0.04, 0.2  # cycles a voxel, where the filter is read
_LEVEL = 0.75  # the least ratio of one shell's power to the last's, where only noise is left
_TURNED_SHELLS = 13  # turning a volume interpolates it, which dims the finer ones
_DEAD = 1e-3  # of the power at coarse detail; a filter leaves less, and that is rounding noise


@dataclass(frozen=True)
class NoiseModel:
    amplitude: Tensor  # (z, 1 or _PIECE, x // 2 + 1); with 1, the noise is white along y
    shape: tuple[int, ...]

    @classmethod
    def of(
        cls, read: Reader, shape: tuple[int, ...], data_box: Sequence[range], wedge: Wedge | None
    ) -> Self:
        size, wedge = (shape[0], _PIECE, shape[2]), wedge or Wedge(-90, 90)
        power, ramp = _power(read, size, data_box), _ramp(wedge, size)
        shells = (radii(size) * _PIECE).round().long()
        near = wedge.axis_distance(size)
        near = (near > _NEAR_THE_AXIS[0]) & (near < _NEAR_THE_AXIS[1]) & (ramp > 0)
        levels = torch.bincount(shells[near], power[near], _PIECE) / torch.bincount(
            shells[near], ramp[near].double(), _PIECE
        ).clamp(min=1e-9)
        levels = levels[: _PIECE // 2 + 1]
        last = _last_level_shell(levels if wedge.upright else levels[:_TURNED_SHELLS])
        gains = (levels[last:] / levels[last]).cummin(0).values.clamp(min=_DEAD)
        gain = gains[(shells - last).clamp(0, len(gains) - 1)]
        if not wedge.upright:
            return cls((ramp * levels[last] * gain).sqrt().float(), shape)
        if last >= len(levels) - 2:
            gain = torch.ones(1, 1, 1)
        weights = torch.sin(torch.pi * frequencies(size)[:1, :, :1, 1]) ** 8
        white = (weights * power).sum(1, keepdim=True) / (weights * gain).sum(1, keepdim=True)
        return cls((white * gain).sqrt().nan_to_num().float(), shape)

    @property
    def deviation(self) -> float:
        amplitude = self.amplitude.double()
        return float(mean_power(amplitude + 0j, torch.tensor(1.0), self.shape[2])) ** 0.5

    def read(self, box: tuple[range, ...]) -> Tensor:
        """Noise for a zyx box: the same for a voxel whichever box asks for it."""
        depth, _, width = self.shape
        z, y, x = map(reflected, box, self.shape)
        reach = self.amplitude.shape[1] // 4
        rows = range(int(y.min()) - reach, int(y.max()) + reach + 1)
        white = torch.empty(depth, len(rows), width)
        for index, row in enumerate(rows):
            generator = torch.Generator().manual_seed(row % 2**31)
            white[:, index] = torch.randn(depth, width, generator=generator)
        return filtered_in_slabs(white, self.amplitude)[..., x][z][:, y - rows.start]


def _power(read: Reader, size: tuple[int, ...], data_box: Sequence[range]) -> Tensor:
    """Of the middle rows, as if the data filled each plane."""
    z, y, x = data_box
    first = y.start + max(0, (len(y) - _ROWS) // 2)
    starts = range(first, max(min(y.stop, first + _ROWS) - _PIECE, first) + 1, _PIECE // 4)
    window = torch.hann_window(_PIECE + 2, periodic=False, dtype=torch.float64)[1:-1, None]
    power = torch.zeros(size[0], _PIECE, size[2] // 2 + 1, dtype=torch.float64)
    for start in starts:
        rows = read((z, range(start, start + _PIECE), x)).double()
        power += torch.fft.rfftn((rows - rows.mean()) * window, size).abs().square()
    return power / (len(starts) * len(z) * len(x) * window.square().sum())


def _ramp(wedge: Wedge, size: tuple[int, ...]) -> Tensor:
    """The shape of white noise after linear back-projection. Two series count alike."""
    first = replace(wedge, second_series=None)
    series = [first]
    if wedge.second_series:
        series.append(Wedge(-wedge.second_series[1], -wedge.second_series[0], about_z=90))
    pairs = ((one.mask(size), one.axis_distance(size)) for one in series)
    return torch.stack([mask * k * k.sinc() ** 4 for mask, k in pairs]).sum(0)


def _last_level_shell(levels: Tensor) -> int:
    """Before a low-pass filter sets in. Without one, that is the last."""
    coarse = _PIECE // 8
    alive = levels[1:] > _DEAD * levels[coarse]
    ratios = (levels[1:] / levels[:-1]).where(alive, 0.0)
    level = (ratios[coarse:] >= min(_LEVEL, float(ratios[coarse:].max()))).nonzero()
    return coarse + 1 + int(level.max())
