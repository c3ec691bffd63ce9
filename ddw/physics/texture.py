"""How much of a tomogram's fine signal is texture: real, but too dense to be told from noise.

Molecules and membranes put their fine detail where their density is. Solvent and small molecules
put it everywhere. A network that takes such texture for molecules sees some where there are none.
"""

import math

import numpy as np
from torch import Tensor

from ddw.physics.fourier import from_spectrum, radii, spectrum

_COARSE = (330.0, 110.0)  # Å; the density of molecules, and not that of whole regions
_FINE = (100.0, 28.0)  # Å; the detail
_FINEST = 0.36  # cycles a voxel; aliasing spreads finer detail
_ALL_TEXTURE_FROM = 80.0  # Å; less of what is coarser is texture
_USUAL = 0.4  # of the skewness of random specimens: below it, there is texture
_MOST_TEXTURE = 0.88
_OVERLAP = 2.0  # subtomograms to one observation


def skewness(volume: Tensor, difference: Tensor | None, voxel_size: float) -> Tensor:
    """The covariance of coarse density with the power of fine detail. Noise adds nothing to it.

    Its sign is that of density. `difference` is half that of the halves, whose mean is `volume`.
    """
    shape, whole = volume.shape, spectrum(volume - volume.mean())
    k = radii(shape, volume.device) / voxel_size
    band = (k > 1 / _FINE[0]) & (k < min(1 / _FINE[1], _FINEST / voxel_size))
    detail = from_spectrum(whole * band, shape).square()
    if difference is not None:  # thick places are noisier
        detail -= from_spectrum(spectrum(difference) * band, shape).square()
    coarse = (k > 1 / _COARSE[0]) & (k < 1 / _COARSE[1])
    return (from_spectrum(whole * coarse, shape) * detail).mean()


def texture_shares(measured: float, expected: float, frequencies: Tensor) -> Tensor:
    """At `frequencies` in 1/Å, from a tomogram's `skewness` and that of specimens like it."""
    ratio = abs(measured / expected) if expected else 1.0
    share = float(np.clip(1 - (ratio / _USUAL) ** 2, 0, _MOST_TEXTURE))
    return share * (frequencies * _ALL_TEXTURE_FROM).clamp(max=1).square()


def bright_probability(mean: float, mean_square: float, count: float) -> float:
    """That density is bright, from the `skewness` of `count` subtomograms."""
    error = math.sqrt(max(mean_square - mean**2, 0.01 * mean**2) * _OVERLAP / count)
    return (1 + math.tanh(1.5 * mean / error)) / 2 if error else 0.5
