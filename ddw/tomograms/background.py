"""A strong, smooth background, as uneven ice leaves it if no high-pass filter was applied.

It would outweigh the specimen at low frequencies, and the general model has never met one. So no
network is shown it, and a result gets it back as it was measured.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from ddw.physics.outliers import median_deviation
from ddw.physics.placing import HOST, uploaded
from ddw.tomograms.scan import Scan
from ddw.volumes.volume import reflected

_KNOT_CELLS = 20  # about 80 nm. A smaller volume cannot tell a background from its specimen.
_STRONG = 1.7  # times the deviation of what it leaves; crops of a specimen reach about 1.5
_ROUNDS = 24  # of conjugate gradients, at most


@dataclass(frozen=True)
class Background:
    """A cubic spline over a zyx volume of this shape."""

    weights: Tensor
    shape: tuple[int, ...]

    @classmethod
    def found_in(cls, scan: Scan, edge: int, shape: tuple[int, ...]) -> Self | None:
        """From cells of `edge` voxels. None if it is weak."""
        _, width, length = sorted(scan.cells.shape)
        if min(2 * width, length) < _KNOT_CELLS:
            return None
        both = torch.stack([scan.cells, scan.shares.float()])
        ends = [side for length in both.shape[:0:-1] for side in (0, length % 2)]
        cells, shares = functional.avg_pool3d(functional.pad(both, ends), 2)  # for speed
        counts = [max(round(length / _KNOT_CELLS), 1) + 3 for length in scan.cells.shape]
        bases = [
            _basis(_middles(n, 2 * edge), count) for n, count in zip(shape, counts, strict=True)
        ]
        fitted = _fitted(cells, shares, [torch.linalg.qr(one).Q for one in bases])
        # By medians: around one dense object, the spline would only ring.
        full = shares > 0.8 * shares.max()
        smooth, detail = fitted[full], (cells / shares - fitted)[full]
        if median_deviation(smooth - smooth.median()) <= _STRONG * median_deviation(detail):
            return None
        return cls(_along_each_axis(fitted, [*map(torch.linalg.pinv, bases)]), shape)

    def in_cells(self, edge: int) -> Tensor:
        places = (_middles(length, edge) for length in self.shape)
        return _along_each_axis(self.weights, [*map(_basis, places, self.weights.shape)])

    def at(self, box: Sequence[range], device: torch.device = HOST) -> Tensor:
        """Past its ends the volume is reflected."""
        axes = zip(box, self.shape, self.weights.shape, strict=True)
        bases = [_basis((reflected(span, n) + 0.5) / n, count) for span, n, count in axes]
        placed, *bases = (uploaded(one, device) for one in (self.weights, *bases))
        return _along_each_axis(placed, bases)

    def times(self, factor: float) -> Self:
        return replace(self, weights=self.weights * factor)


def _middles(length: int, edge: int) -> Tensor:
    """Of the cells along an axis, from 0 to 1. The last may be a part."""
    starts = torch.arange(0, length, edge)
    return (starts + (starts + edge).clamp(max=length)) / (2 * length)


def _fitted(cells: Tensor, shares: Tensor, bases: Sequence[Tensor]) -> Tensor:
    """By least squares over the filled `shares` of the cells, with orthonormal bases."""
    inverses = [one.T for one in bases]
    residual = direction = _along_each_axis(cells, inverses).double()
    weights, enough = torch.zeros_like(residual), 1e-9 * residual.square().sum()
    for _ in range(_ROUNDS):
        if (power := residual.square().sum()) <= enough:
            break
        image = _along_each_axis(_along_each_axis(direction.float(), bases) * shares, inverses)
        step = power / (direction * image).sum()
        weights, residual = weights + step * direction, residual - step * image
        direction = residual + residual.square().sum() / power * direction
    return _along_each_axis(weights.float(), bases)


def _basis(places: Tensor, count: int) -> Tensor:
    """(places, count): evenly spaced B-splines, for places from 0 to 1."""
    away = (places[:, None] * (count - 3) + 1 - torch.arange(count)).abs()
    return ((2 - away).clamp(min=0) ** 3 - 4 * (1 - away).clamp(min=0) ** 3) / 6


def _along_each_axis(values: Tensor, matrices: Sequence[Tensor]) -> Tensor:
    for matrix in matrices:
        values = torch.tensordot(values, matrix, ([0], [1]))
    return values
