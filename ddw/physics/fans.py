"""The fan of rays around a gold bead that is not in the same place in all tilts.

Beads move under the beam, and an alignment is never perfect. Each tilt then draws a ray of its own,
which no fixed object explains. A network would draw those rays as rows of molecules.
"""

import math
from functools import lru_cache

import torch
from torch import Tensor

from ddw.physics.placing import uploaded
from ddw.physics.wedge import Wedge

_REACH = 80  # voxels
_STEP = 6.0  # degrees between two rays
_ORDERS = 4  # a ray's strength, its shift, its width and its skew
_WIDTH = 1.05  # of a ray, over the deviation of its object along X
_NOISE = 0.5  # the variance of the mean of standardized halves


def fan(
    plane: Tensor, spots: Tensor, points: Tensor, mass: float, wedge: Wedge
) -> tuple[tuple[slice, ...], Tensor]:
    """The part of a (z, x) plane that an object's rays reach, and their image outside `spots`.

    The plane holds the object at `points`. A ray is expected to be about as strong as `mass` would
    make it, so a faint object takes little from the specimen around it.
    """
    values = plane[uploaded(points, plane.device).unbind(1)].cpu()
    masses = (values * math.copysign(1, mass)).clamp(min=1e-9)
    centre = masses @ points.float() / masses.sum()
    variance = float(masses @ (points[:, 1] - centre[1]) ** 2 / masses.sum())
    width = 2 ** (round(math.log2(max(_WIDTH**2 * variance, 2))) / 2)  # few, for the cache
    corner = (centre.round().long() - _REACH).tolist()
    window = tuple(
        slice(max(start, 0), min(start + 2 * _REACH + 1, length))
        for start, length in zip(corner, plane.shape, strict=True)
    )
    z, x = (slice(w.start - at, w.stop - at) for w, at in zip(window, corner, strict=True))
    rays = (_rays(wedge, width, plane.device)[:, z, x] * (mass * ~spots[window])).flatten(1)
    coupling = (rays @ rays.T).cpu().double() + _NOISE * torch.eye(len(rays))
    strengths = torch.linalg.solve(coupling, (rays @ plane[window].flatten()).cpu().double())
    return window, (uploaded(strengths.float(), plane.device) @ rays).view(plane[window].shape)


@lru_cache(maxsize=8)
def _rays(wedge: Wedge, width: float, device: torch.device) -> Tensor:
    """A central Gaussian of mass 1 and its derivatives, each seen through a few tilts."""
    grid, places = 4 * _REACH, torch.arange(-_REACH, _REACH + 1)
    kz, kx = torch.fft.fftfreq(grid)[:, None], torch.fft.rfftfreq(grid)
    k = 2 * math.pi * width * kz.hypot(kx)
    tilts = [torch.linspace(a, b, math.ceil((b - a) / _STEP) + 1) for a, b in wedge.sectors]
    apart = (kz.atan2(kx).rad2deg() - torch.cat(tilts)[:, None, None]).abs()
    seen = (1 - apart / _STEP).clamp(min=0) * torch.exp(-k * k / 2)
    fade = (2 * torch.cos(places * (math.pi / 2 / (_REACH + 1)))).clamp(max=1)
    images = (torch.fft.irfft2(seen * (1j * k) ** order) for order in range(_ORDERS))
    cut = torch.cat([image[:, places[:, None], places] for image in images])
    return (cut * fade[:, None] * fade).to(device)
