"""The chance that a feature of a result is real, from what the result and its input show near it.

A small network judges each voxel by local measures: the power of the result's detail at several
scales and in each direction, and how much of that detail is in the input. Neither the units nor the
contrast matter. `benchmarks.confidence train` makes its weights, from simulations.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from ddw import heartbeat
from ddw.tomograms.cells import local_mean
from ddw.volumes.filtering import widened
from ddw.volumes.volume import cut, needed_for, offsets

JUDGE_WEIGHTS = Path(__file__).with_name("judge.safetensors")
_MEASURES, _WIDTH = 12, 24
_WINDOWS, _BACKGROUND = (1, 2, 4), 6  # in steps
_FLOOR = 0.01  # of the input's variance: fainter detail is all alike
_VOXELS_AT_ONCE = 2**22
_FINE_ANGSTROM = 6.0  # smaller voxels get steps of two


def judge_network() -> nn.Module:
    """From the measures to the log odds."""
    return nn.Sequential(nn.Linear(_MEASURES, _WIDTH), nn.SiLU(), nn.Linear(_WIDTH, 1))


@dataclass(frozen=True)
class Judge:
    """For (z, y, x) volumes with voxels of this size."""

    voxel_size: float

    @property
    def reach(self) -> int:
        return 2 * (_BACKGROUND + max(_WINDOWS)) * self._step

    def variance(self, given: Tensor) -> float:
        """Of an input's coarse detail. It holds the noise, so what is made of noise is faint."""
        return float(self._smoothed(self._detail(given), _WINDOWS[1]).var())

    def chances(self, result: Tensor, given: Tensor, variance: float, rows: range) -> Tensor:
        """On these rows. It works in parts, since the measures take about 100 bytes a voxel."""
        depth, height, width = result.shape
        chances = result.new_empty(depth, len(rows), width)
        for part in cut(rows, max(_VOXELS_AT_ONCE // (depth * width), 2 * self.reach)):
            wide = needed_for(widened(part, self.reach), height)
            near, own = slice(wide.start, wide.stop), offsets(part, wide)
            measures = [
                one[:, own].clone()
                for one in self.measures(result[:, near], given[:, near], variance)
            ]
            for z, section in enumerate(zip(*measures, strict=True)):
                chances[z, offsets(part, rows)] = _shipped()(torch.stack(section, -1))[..., 0]
            del measures, section
        return chances.sigmoid_()

    def measures(self, result: Tensor, given: Tensor, variance: float) -> Iterator[Tensor]:
        """One volume after another, to save memory."""
        detail, given = (self._detail(one).div_(variance**0.5) for one in (result, given))
        narrow, middle, wide = _WINDOWS
        coarse = self._smoothed(detail, narrow)

        def log_power(values: Tensor, window: int = 0) -> Tensor:
            return self._smoothed(values.square(), window).add_(_FLOOR).log_()

        yield from (log_power(detail, window) for window in (0, *_WINDOWS))
        yield log_power(coarse)
        yield log_power(detail - coarse, middle)
        for axis in range(3):
            yield log_power(torch.gradient(detail, dim=axis)[0] * self._step, middle)
        yield self._smoothed(given, narrow).mul_(coarse).asinh_()
        yield from (self._smoothed(detail * given, window).asinh_() for window in (middle, wide))

    @property
    def _step(self) -> int:
        return 2 if self.voxel_size < _FINE_ANGSTROM else 1

    def _detail(self, volume: Tensor) -> Tensor:
        return volume - self._smoothed(volume, _BACKGROUND)

    def _smoothed(self, volume: Tensor, window: int) -> Tensor:
        """Twice the mean over that many steps on each side, along each axis."""
        heartbeat.beat()
        reach = window * self._step
        return local_mean(local_mean(volume, reach), reach) if reach else volume


@cache
def _shipped() -> nn.Module:
    with torch.device("meta"):  # so that it draws no random numbers
        network = judge_network()
    network.load_state_dict(load_file(JUDGE_WEIGHTS), assign=True)
    return network.requires_grad_(False)
