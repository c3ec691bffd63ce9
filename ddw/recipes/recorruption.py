"""The noise that a fit adds to an input and takes from its target.

It must cancel all that the input's noise tells of the target's, and tell nothing itself. A long fit
finds any such clue, and then draws in a tomogram what the clue predicts.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from ddw.physics.fourier import filtered, from_spectrum, spectrum
from ddw.physics.signal import Signal
from ddw.physics.wedge import Wedge

_TIED_VOXELS = 4  # from the faces that cut the streaks
_BLANK = 0.02  # of the usual amplitude


@dataclass(frozen=True)
class Noise:
    """Of one tomogram."""

    signal: Signal
    snr_level: float  # from 0 at real dose to 1 for clean data
    _gains: dict[tuple[int, ...], Tensor | None] = field(default_factory=dict)

    @property
    def is_strong(self) -> bool:
        """Only then does a fit need the corrections below, which take time."""
        return self.snr_level < 0.5

    def sample(self, difference: Tensor) -> Tensor:
        """Turns a cube of d into a sample of the noise of m."""
        shape = tuple(difference.shape)
        if shape not in self._gains:
            ratio = self.signal.true_noise(shape)
            self._gains[shape] = None if (ratio == 1).all() else ratio.sqrt().to(difference.device)
        if self.is_strong and self.signal.streaks.any():
            difference = flipped_noise(difference, self.signal.wedge)
        gain = self._gains[shape]
        return difference if gain is None else filtered(difference, gain)


def correlated_part(noise: Tensor, mask: Tensor, wedge: Wedge) -> Tensor:
    """Of the spectrum of a cube's noise: the part under `mask`, and what that part tells of.

    The faces cut the noise's streaks, which ties it to the hidden noise beside them. A network that
    is asked for the latter learns to draw a checkerboard on the faces of a tomogram.
    """
    hidden = from_spectrum(noise * (1 - mask), (len(mask),) * 3)
    inner = slice(_TIED_VOXELS, -_TIED_VOXELS)
    hidden[inner, slice(None) if wedge.upright else inner, inner] = 0
    return mask * noise + (1 - mask) * spectrum(hidden)


def flipped_noise(difference: Tensor, wedge: Wedge) -> Tensor:
    """The same noise, but no longer beside the density whose streaks it holds.

    Halves that are split by tilt differ by ripples along the tangents of a membrane. A network that
    always meets them there learns to draw them. Blank regions stay where they are.
    """
    size = difference.abs()
    size = size + size.roll(1, 1) + size.roll(-1, 1)
    blank = size < _BLANK * size.mean()
    axes = (0, 2) if wedge.upright else (0, 1, 2)  # either keeps the direction of each tilt
    return torch.where(blank | blank.flip(axes), difference, difference.flip(axes))
