"""The fan of rays around a gold bead that is not in the same place in all tilts.

Beads move under the beam, and an alignment is never perfect. Each tilt then draws a ray of its own,
which no fixed object explains. A network would draw those rays as rows of molecules.
"""

import math
from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from ddw.physics.placing import uploaded
from ddw.physics.wedge import Wedge

_REACH = 80  # voxels
_STEP = 6  # degrees between two rays
_TILTS = range(-90, 91, _STEP)
# The most by which a ray's strength, place, width and skew differ from those of its object. A
# membrane in line with a bead looks like a ray too, and these limits leave most of it.
_LIMITS = torch.tensor([0.3, 1.0, 0.7, 0.3])
_NOISE = 0.5  # the variance of the mean of standardized halves

Window = tuple[slice, ...]


def fan(
    plane: Tensor, spots: Tensor, points: Tensor, mass: float, wedge: Wedge
) -> tuple[Window, Tensor]:
    """The part of a (z, x) plane that an object's rays reach, and their image outside `spots`.

    The plane holds the object at `points`. Its rays are no stronger than its `mass` can make them.
    """
    values = plane[uploaded(points, plane.device).unbind(1)].cpu()
    weights = (values * math.copysign(1, mass)).clamp(min=1e-9)
    centre = weights @ points.float() / weights.sum()
    variance = float(weights @ (points[:, 1] - centre[1]) ** 2 / weights.sum())
    width = 2 ** (round(math.log2(max(variance, 2))) / 2)  # few, for the cache
    middle = centre.round().long()
    window, (z, x) = overlap(middle - _REACH, middle + _REACH + 1, plane.shape)
    measured = [
        rays[:, z, x]
        for tilt, rays in zip(_TILTS, _rays(width, plane.device), strict=True)
        if any(low - _STEP < tilt < high + _STEP for low, high in wedge.sectors)
    ]
    rays = torch.cat(measured).mul_(mass * ~spots[window]).flatten(1)
    coupling = (rays @ rays.T).cpu().double() + _NOISE * torch.eye(len(rays))
    shares = torch.linalg.solve(coupling, (rays @ plane[window].flatten()).cpu().double())
    image = uploaded(shares.clamp(-1, 1).float(), plane.device) @ rays
    return window, image.view(plane[window].shape)


def overlap(starts: Tensor, stops: Tensor, plane: Sequence[int]) -> tuple[Window, Window]:
    """What a rectangle shares with a plane of this shape: in the plane, and in the rectangle."""
    axes = zip(starts.tolist(), stops.tolist(), plane, strict=True)
    window = tuple(slice(max(start, 0), min(stop, length)) for start, stop, length in axes)
    pairs = zip(window, starts.tolist(), strict=True)
    return window, tuple(slice(part.start - start, part.stop - start) for part, start in pairs)


@lru_cache(maxsize=8)
def _rays(width: float, device: torch.device) -> Tensor:
    """For each tilt: its image of a central Gaussian of mass 1, and of that one's derivatives."""
    grid, places = 4 * _REACH, torch.arange(-_REACH, _REACH + 1)
    kz, kx = torch.fft.fftfreq(grid)[:, None], torch.fft.rfftfreq(grid)
    k, angles = 2 * math.pi * width * kz.hypot(kx), kz.atan2(kx).rad2deg()
    spectra = torch.stack([limit * (1j * k) ** order for order, limit in enumerate(_LIMITS)])
    spectra *= torch.exp(-k * k / 2)
    fade = (2 * torch.cos(places * (math.pi / 2 / (_REACH + 1)))).clamp(max=1)
    shares = ((1 - (angles - tilt).abs() / _STEP).clamp(min=0) for tilt in _TILTS)
    images = [torch.fft.irfft2(spectra * share)[:, places[:, None], places] for share in shares]
    return (torch.stack(images) * fade[:, None] * fade).to(device)
