"""The best that a linear filter can make of two halves, to compare a result with."""

import numpy as np
import torch
from torch import Tensor

from ddw.physics.fourier import filtered, radii, spectrum, taper

_SHELLS = 40  # to a cycle a voxel
_CLIP = 4.0  # deviations; gold would pass for signal everywhere


def best_linear(halves: Tensor, result: Tensor) -> Tensor:
    """The mean of (2, z, y, x) halves under a Wiener filter, with a mean of 0.

    Each shell has its own gain: the share of signal that the halves show in it, or the gain that
    best imitates the `result`, if that is more. Halves that are split by tilt show only part of
    their signal, and a poor result must not make this picture poor. Gains for each direction would
    draw stripes across the tilt axis, near which the noise is lowest.
    """
    volumes = torch.cat([halves, result[None]])
    volumes = volumes - volumes.mean((1, 2, 3), keepdim=True)
    volumes = volumes / (unit := volumes[:2].abs().mean().clamp(min=1e-37))
    limit = _CLIP * volumes[:2].std()
    first, second, restored = spectrum(volumes.clamp(-limit, limit) * taper(result.shape))
    places = radii(result.shape) * _SHELLS
    shells, mean = places.round().long().flatten(), (first + second) / 2
    shared, imitated, power = (
        shells.bincount((one * other.conj()).real.flatten())
        for one, other in ((first, second), (restored, mean), (mean, mean))
    )
    gains = (shared.maximum(imitated) / power).nan_to_num().clamp(0, 1)
    smooth = np.interp(places, range(len(gains)), gains)
    return filtered(volumes[:2].mean(0), torch.from_numpy(smooth).float()) * unit
