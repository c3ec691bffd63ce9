"""The best that a linear filter can make of two halves, to compare a result with."""

import torch
from torch import Tensor
from torch.nn import functional

from ddw.physics.fourier import filtered, frequencies, spectrum, taper

_BANDS = 25  # to a cycle a voxel; more make the gains noisy
_CLIP = 4.0  # deviations; gold would pass for signal everywhere


def best_linear(halves: Tensor, result: Tensor) -> Tensor:
    """The mean of (2, z, y, x) halves under a Wiener filter, with a mean of 0.

    Each band across and along the tilt axis has its own gain: the share of signal that the halves
    show in it, or the gain that best imitates the `result`, if that is more. Halves that are split
    by tilt show only part of their signal, and a poor result must not make this picture poor.
    """
    volumes = torch.cat([halves, result[None]])
    volumes = volumes - volumes.mean((1, 2, 3), keepdim=True)
    volumes = volumes / (unit := volumes[:2].abs().mean().clamp(min=1e-37))
    limit = _CLIP * volumes[:2].std()
    first, second, restored = spectrum(volumes.clamp(-limit, limit) * taper(result.shape))
    z, y, x = frequencies(tuple(result.shape)).unbind(-1)
    places = torch.stack([y.abs(), z.hypot(x)], -1)
    columns, rows = (places * (_BANDS - 1)).round().long().flatten(0, 2).T
    mean = (first + second) / 2
    shared, imitated, power = (
        (rows * _BANDS + columns).bincount((one * other.conj()).real.flatten(), _BANDS**2)
        for one, other in ((first, second), (restored, mean), (mean, mean))
    )
    gains = (shared.maximum(imitated) / power).nan_to_num().clamp(0, 1).view(1, 1, _BANDS, _BANDS)
    smooth = functional.grid_sample(gains, 2 * places.flatten(0, 1)[None] - 1, align_corners=True)
    return filtered(volumes[:2].mean(0), smooth.view(y.shape)) * unit
