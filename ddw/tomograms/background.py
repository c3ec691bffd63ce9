"""A strong, smooth background, as uneven ice leaves it if no high-pass filter was applied.

It would outweigh the specimen at low frequencies, and the general model has never met one. So no
network is shown it, and a result gets it back as it was measured.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from ddw.physics.outliers import median_deviation
from ddw.physics.placing import HOST, uploaded
from ddw.tomograms.cells import local_mean
from ddw.volumes.volume import reflected

_KNOT_ANGSTROM = 800.0
_STRONG = 4.0  # times the deviation of the specimen's coarse detail
_ROUNDS = 24  # of conjugate gradients, at most


@dataclass(frozen=True)
class Background:
    """A cubic spline over a zyx volume of this shape."""

    weights: Tensor
    shape: tuple[int, ...]

    @classmethod
    def found_in(
        cls, cells: Tensor, edge: int, shape: tuple[int, ...], voxel_size: float
    ) -> Self | None:
        """From a centred volume in cells of `edge` voxels, where blank is 0. None if it is weak."""
        z, y, x = (length // edge for length in shape)  # the last cell may be a part
        if not (held := (cells := cells[:z, :y, :x]) != 0).any():
            return None
        counts = [max(round(n * voxel_size / _KNOT_ANGSTROM), 1) + 3 for n in shape]
        places = [(torch.arange(n // edge) + 0.5) * edge / n for n in shape]
        bases = list(map(_basis, places, counts))
        fitted = _fitted(cells, held, [torch.linalg.qr(one).Q for one in bases])
        # By medians: around one dense object, the spline would only ring.
        smooth, detail = fitted[held], local_mean((cells - fitted) * held, 2)[held]
        is_strong = median_deviation(smooth - smooth.median()) > _STRONG * median_deviation(detail)
        weights = _along_each_axis(fitted, [torch.linalg.pinv(one) for one in bases])
        return cls(weights, shape) if is_strong else None

    def at(self, box: Sequence[range], device: torch.device = HOST) -> Tensor:
        """Past its ends the volume is reflected."""
        axes = zip(box, self.shape, self.weights.shape, strict=True)
        bases = [_basis((reflected(span, n) + 0.5) / n, count) for span, n, count in axes]
        placed, *bases = (uploaded(one, device) for one in (self.weights, *bases))
        return _along_each_axis(placed, bases)

    def times(self, factor: float) -> Self:
        return replace(self, weights=self.weights * factor)


def _fitted(cells: Tensor, held: Tensor, bases: Sequence[Tensor]) -> Tensor:
    """By least squares over the `held` cells, with orthonormal bases. Other cells are 0."""
    inverses = [one.T for one in bases]
    residual = direction = _along_each_axis(cells, inverses).double()
    weights, enough = torch.zeros_like(residual), 1e-9 * residual.square().sum()
    for _ in range(_ROUNDS):
        if (power := residual.square().sum()) <= enough:
            break
        image = _along_each_axis(_along_each_axis(direction.float(), bases) * held, inverses)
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
