"""The streaks that a missing wedge draws out of small, dense objects such as gold beads.

They stay within the objects' XZ planes, so each plane is treated alone.
"""

from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from ddw.physics.wedge import Wedge

MAX_OBJECT_VOXELS = 2048  # in one plane, for objects that lie together; more are left alone
REACH = 256  # voxels, over which a streak is faded out

_APART = 16  # columns between objects that are solved for separately
_HALF_STEP = 1.25  # degrees: a tilt stands for the angles halfway to its neighbours
_EDGE = 1.5  # degrees: how uncertain the direction of a streak is
_DAMPING = 0.01
_NEGLIGIBLE = 1e-8  # share of the power, below which a shape is rounding error


def streaks(plane: Tensor, spots: Tensor, wedge: Wedge) -> Tensor:
    """What the objects within `spots` add to the rest of a (z, x) plane of mean zero.

    The objects are found by least squares. The strength of their streaks, and the angle of each
    edge, are then fitted to the plane. So a spot that has none, such as a hot voxel, gives none.
    """
    spread, objects = _spread(wedge, *plane.shape), torch.zeros_like(plane)
    columns, rows = spots.T.nonzero().T
    gaps = (columns.diff() > _APART).nonzero().flatten() + 1
    for z, x in zip(rows.tensor_split(gaps), columns.tensor_split(gaps), strict=True):
        if len(z) <= MAX_OBJECT_VOXELS:
            coupling = spread.between(z, x) + _DAMPING * torch.eye(len(z))
            objects[z, x] = torch.linalg.solve(coupling, plane[z, x])
    shapes = spread.of(objects).masked_fill(spots, 0).flatten(1).double()
    inverse = torch.linalg.pinv(shapes @ shapes.T, rtol=_NEGLIGIBLE, hermitian=True)
    return (inverse @ (shapes @ plane.flatten().double()) @ shapes).float().view(plane.shape)


@dataclass(frozen=True)
class _Spread:
    """A point's image through the measured sector, and through a sliver about each of its edges."""

    measured: Tensor  # periodic, with the point at (0, 0)
    spectra: Tensor

    def between(self, z: Tensor, x: Tensor) -> Tensor:
        return self.measured[z[:, None] - z, x[:, None] - x]

    def of(self, objects: Tensor) -> Tensor:
        size = self.measured.shape
        images = torch.fft.irfft2(torch.fft.rfft2(objects, size) * self.spectra, size)
        return images[:, : objects.shape[0], : objects.shape[1]]


@lru_cache(maxsize=4)
def _spread(wedge: Wedge, depth: int, width: int) -> _Spread:
    edges = max(wedge.tilt_min - _HALF_STEP, -89.9), min(wedge.tilt_max + _HALF_STEP, 89.9)
    sectors = [Wedge(*edges), *(Wedge(edge - _EDGE, edge + _EDGE) for edge in edges)]
    reaches = min(depth, REACH), min(width, REACH)
    z, x = (torch.arange(1 - reach, reach) for reach in reaches)
    z, grid = z[:, None], 8 * max(reaches)  # so wide that the periodic copies are faint
    fade = (torch.cos(z * (torch.pi / 2 / REACH)) * torch.cos(x * (torch.pi / 2 / REACH))).square()
    size = [(length + min(length, REACH)) // 32 * 32 + 32 for length in (depth, width)]
    images = torch.zeros(len(sectors), *size)
    for image, sector in zip(images, sectors, strict=True):
        image[z, x] = torch.fft.irfft2(sector.mask((grid, 1, grid))[:, 0])[z, x] * fade
    return _Spread(images[0].clone(), torch.fft.rfft2(images))
