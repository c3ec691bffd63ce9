"""The simulated prior: random specimens, as one tomogram would have recorded them."""

import math

import numpy as np
import torch
from torch import Tensor

from ddw.physics.fourier import from_spectrum, smooth_size, spectrum
from ddw.physics.signal import Signal, by_frequency, by_shell
from ddw.physics.specimens import Specimens
from ddw.physics.wedge import Wedge

_MARGIN = 8  # voxels around the box, whose streaks reach into it as they do in a tomogram
_LAYERS = 8
_REFERENCE_SPECIMENS = 16
_CONTRAST_SPREAD = 0.25  # of the logarithm


class Prior:
    def __init__(
        self, box: int, voxel_size: float, signals: list[Signal], seed: int, device: torch.device
    ) -> None:
        self._box, self._signals = box, signals
        self._shape = (smooth_size(box + 2 * _MARGIN),) * 3
        self._specimens = Specimens(self._shape[0], voxel_size, _LAYERS, (seed, 4))
        self._masks: dict[Wedge, Tensor] = {}
        rng = np.random.default_rng((seed, 5))
        draws = (self._specimens.draw(rng) for _ in range(_REFERENCE_SPECIMENS))
        power = sum(spectrum(one - one.mean()).abs().square() for one in draws)
        own = by_shell(torch.as_tensor(power) / _REFERENCE_SPECIMENS, signals[0].power)
        own[0] = own[1]
        # This gives the specimens the tomogram's CTF, damage and contrast, all in one.
        gains = [
            by_frequency((one.power / own.clamp(min=1e-12)).sqrt(), self._shape) for one in signals
        ]
        for gain in gains:
            gain[0, 0, 0] = 0
        self._specimens.move_to(device)
        self._gains = [gain.to(device) for gain in gains]

    def draw(self, tomogram: int, wedge: Wedge, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """A specimen without noise, with its missing wedge and whole."""
        gain = self._gains[tomogram]
        if wedge not in self._masks:
            self._masks[wedge] = wedge.mask(self._shape, gain.device)
        sign = 1 if rng.random() < self._signals[tomogram].bright else -1
        contrast = sign * math.exp(rng.normal(0, _CONTRAST_SPREAD))
        whole = spectrum(self._specimens.draw(rng)) * (gain * contrast)
        both = from_spectrum(torch.stack([whole * self._masks[wedge], whole]), self._shape)
        inner = slice(_MARGIN, _MARGIN + self._box)
        recorded, truth = both[:, inner, inner, inner]
        return recorded, truth
