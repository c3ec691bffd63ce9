"""The streaks that a missing wedge draws out of small, dense objects such as gold beads.

Each XZ plane is treated alone. The streaks of a turned wedge leave their plane, and only the part
within it is found.
"""

from collections.abc import Iterator
from functools import lru_cache

import torch
from torch import Tensor

from ddw.physics.fans import Window, fan, overlap
from ddw.physics.placing import uploaded
from ddw.physics.wedge import Wedge

MAX_OBJECT_VOXELS = 2048  # in one plane, for objects that lie together; more are left alone
REACH = 256  # voxels, over which a streak is faded out

_APART = 2  # voxels between objects that are solved for separately
_HALF_STEP = 1.25  # degrees: a tilt stands for the angles halfway to its neighbours
_EDGE = 1.5  # degrees: how uncertain the direction of a streak is
_DAMPING = 0.01
_LEAST_MASS = 10.0  # in one plane; a lighter object's fan is lost in the noise
_NEGLIGIBLE = 1e-8  # share of the power, below which a shape is rounding error

Extent = tuple[int, ...]


def streaks(plane: Tensor, spots: Tensor, wedge: Wedge) -> Tensor:
    """What the objects within `spots` add to the rest of a (z, x) plane of mean zero.

    Each object is found by least squares. The strength of its streaks, and the angle of each edge,
    are then fitted to what is left of the plane, and last its `fan`. So an object that has no
    streaks gives none.
    """
    left, reaches = plane.clone(), tuple(min(length, REACH) - 1 for length in plane.shape)
    for points in sorted(_groups(spots.nonzero().cpu()), key=len, reverse=True):
        if len(points) <= MAX_OBJECT_VOXELS:
            density = _density(uploaded(points, plane.device), plane, wedge, reaches)
            window, shapes = _images(points, density, wedge, reaches, plane.shape)
            found = _best_mixture(shapes.masked_fill_(spots[window], 0), left[window])
            left[window] -= found
            strength = (found.norm() / shapes[0].norm()).nan_to_num().clamp(max=1)
            if abs(mass := float(strength * density.sum())) > _LEAST_MASS:
                window, rays = fan(left, spots, points, mass, wedge)
                left[window] -= rays
    return plane - left


def _groups(points: Tensor) -> Iterator[Tensor]:
    for axis in (0, 1):
        points = points[points[:, axis].argsort(stable=True)]
        if len(gaps := (points[:, axis].diff() > _APART).nonzero().flatten()):
            for part in points.tensor_split(gaps + 1):
                yield from _groups(part)
            return
    if len(points):
        yield points


def _density(points: Tensor, plane: Tensor, wedge: Wedge, reaches: Extent) -> Tensor:
    """That of an object which lies at `points` alone, and whose image there is as in `plane`."""
    z, x = (
        (along[:, None] - along + reach).clamp(0, 2 * reach)
        for along, reach in zip(points.T, reaches, strict=True)
    )
    coupling = _spread(wedge, reaches, plane.device)[0, z, x]
    coupling.diagonal().add_(_DAMPING)
    density: Tensor = torch.linalg.solve(coupling, plane[points.unbind(1)])
    return density


def _images(
    points: Tensor, density: Tensor, wedge: Wedge, reaches: Extent, plane: Extent
) -> tuple[Window, Tensor]:
    """The part of the plane that an object reaches, and its images there."""
    corner = points.amin(0)
    starts, stops = corner - torch.tensor(reaches), points.amax(0) + torch.tensor(reaches) + 1
    size = tuple(((stops - starts) // 32 * 32 + 32).tolist())
    places = uploaded(points - corner, density.device).unbind(1)
    body = torch.fft.rfft2(density.new_zeros(size).index_put_(places, density))
    images = torch.fft.irfft2(body * _spectra(wedge, reaches, size, body.device), size)
    window, (z, x) = overlap(starts, stops, plane)
    return window, images[:, z, x]


def _best_mixture(shapes: Tensor, target: Tensor) -> Tensor:
    flat = shapes.flatten(1).double()
    inverse: Tensor = torch.linalg.pinv((flat @ flat.T).cpu(), rtol=_NEGLIGIBLE, hermitian=True)
    strengths = uploaded(inverse, flat.device) @ (flat @ target.flatten().double())
    return (strengths @ flat).float().view(target.shape)


@lru_cache(maxsize=4)
def _spectra(wedge: Wedge, reaches: Extent, size: Extent, device: torch.device) -> Tensor:
    spectra: Tensor = torch.fft.rfft2(_spread(wedge, reaches, device), size)
    return spectra


@lru_cache(maxsize=16)
def _spread(wedge: Wedge, reaches: Extent, device: torch.device) -> Tensor:
    """A central point's image through the measured sector, and a sliver about each of its edges."""
    wide = wedge.inset(-_HALF_STEP)
    sectors = [wide, *(Wedge(at - _EDGE, at + _EDGE) for span in wide.sectors for at in span)]
    z, x = (torch.arange(-reach, reach + 1) for reach in reaches)
    z, grid = z[:, None], 8 * (max(reaches) + 1)  # so wide that the periodic copies are faint
    fade = (torch.cos(z * (torch.pi / 2 / REACH)) * torch.cos(x * (torch.pi / 2 / REACH))).square()
    masks = (sector.mask((grid, 1, grid))[:, 0] for sector in sectors)
    return torch.stack([torch.fft.irfft2(mask)[z, x] * fade for mask in masks]).to(device)
