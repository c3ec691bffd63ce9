"""The simulated prior: random specimens, as one tomogram would have recorded them."""

import math
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from ddw.physics.fourier import from_spectrum, smooth_size, spectrum
from ddw.physics.signal import Signal, by_frequency, by_shell
from ddw.physics.specimens import Specimens
from ddw.physics.wedge import Wedge
from ddw.recipes.turning import upright
from ddw.subtomos.dataset import Subtomo

_MARGIN = 8  # voxels around the box, whose streaks reach into it as they do in a tomogram
_LAYERS = 8
_IN_USE = 24  # specimens at any time; each serves for several examples, since making one is slow
_REFERENCE_SPECIMENS = 16
_CONTRAST_SPREAD = 0.25  # of the logarithm


class Prior:
    """A fit passes through `count` specimens, which depend on the seed alone."""

    def __init__(
        self,
        box: int,
        voxel_size: float,
        signals: list[Signal],
        count: int,
        seed: int,
        device: torch.device,
    ) -> None:
        self._box, self._signals, self._count, self._seed = box, signals, count, seed
        self._made = lru_cache(2 * max(_IN_USE, len(signals)))(self._make)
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

    def draw(self, subtomo: Subtomo, rng: np.random.Generator, progress: float) -> Tensor:
        """A specimen without noise, with the subtomogram's missing wedge and whole."""
        number = (progress * self._count + rng.random() * _IN_USE) // len(self._signals)
        both = self._made(int(number), subtomo.tomogram, subtomo.wedge)
        sign = 1 if rng.random() < self._signals[subtomo.tomogram].bright else -1
        contrast = sign * math.exp(rng.normal(0, _CONTRAST_SPREAD))
        return upright(both, self._box, subtomo.wedge, rng) * contrast

    def _make(self, number: int, tomogram: int, wedge: Wedge) -> Tensor:
        gain, rng = self._gains[tomogram], np.random.default_rng((self._seed, 6, number, tomogram))
        if wedge not in self._masks:
            self._masks[wedge] = wedge.mask(self._shape, gain.device)
        whole = spectrum(self._specimens.draw(rng)) * gain
        both = from_spectrum(torch.stack([whole * self._masks[wedge], whole]), self._shape)
        inner = slice(_MARGIN // 2, -_MARGIN // 2)
        return both[:, inner, inner, inner]
