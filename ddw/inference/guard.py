"""The last guard on a result: at low resolution, where the input is reliable, both must agree."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import functional

from ddw.distributed.world import World
from ddw.tomograms.tomogram import Tomogram

_LEAST_RELIABILITY = 0.05  # of halves that share signal, which opposite streaks can hide
_ASSUMED_RELIABILITY = 0.25  # of a tomogram without halves
_LEAST_SHARE = 0.1  # of the correlation that a perfect result would reach


@dataclass
class Guard:
    """Sums for the correlation of a tomogram and its result, in cells of `edge` voxels."""

    tomogram: Tomogram
    edge: int
    _products: Tensor = field(default_factory=lambda: torch.zeros(3, 3, dtype=torch.float64))

    def binned(self, planes: Tensor) -> Tensor:
        """Of (planes, z, x)."""
        return functional.avg_pool2d(planes, [min(self.edge, n) for n in planes.shape[1:]])

    def add(self, before: Tensor, after: Tensor) -> None:
        """Both are (z, rows, x), and their planes are `binned`."""
        cell = min(self.edge, before.shape[1]), 1
        cells = functional.avg_pool2d(torch.cat([before, after]), cell).cpu().double().view(2, -1)
        values = torch.cat([torch.ones_like(cells[:1]), cells])
        self._products += values @ values.T

    def fault(self, world: World) -> str | None:
        """Why the result is rejected, once all ranks have added their slabs."""
        name, reliability = self.tomogram.name, self.tomogram.statistics.reliability
        if not self.tomogram.findings.shares_signal:
            return (
                f"The halves of {name} share no signal, so whatever the result shows was made up. "
                "Check the alignment of the tilt series"
            )
        reliability = _ASSUMED_RELIABILITY if reliability is None else reliability
        found, expected = self._correlation(world), math.sqrt(max(reliability, _LEAST_RELIABILITY))
        if found >= _LEAST_SHARE * expected:
            return None
        return (
            f"The result of {name} disagrees with its input: at low resolution the two correlate "
            f"at {found:.2f}, where a good result reaches about {expected:.2f}. The fit was too "
            "short, or was made on very different data. Fit for longer on this tomogram"
        )

    def _correlation(self, world: World) -> float:
        sums = torch.tensor(
            world.all_reduce(self._products.flatten().tolist()), dtype=torch.float64
        )
        moments = sums.view(3, 3) / sums[0]
        covariance = moments[1:, 1:] - moments[0, 1:].outer(moments[0, 1:])
        return float((covariance[0, 1] / covariance.diagonal().prod().sqrt()).nan_to_num(0, 0, 0))
