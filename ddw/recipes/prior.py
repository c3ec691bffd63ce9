"""The simulated prior: random specimens, as one tomogram would have recorded them."""

import math
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from ddw.physics.fourier import from_spectrum, smooth_size, spectrum
from ddw.physics.signal import Signal, by_frequency, by_shell
from ddw.physics.specimens import Specimens
from ddw.physics.texture import skewness
from ddw.physics.wedge import Wedge
from ddw.recipes.constants import Constants
from ddw.recipes.turning import upright
from ddw.subtomos.dataset import Subtomo

_MARGIN = 8  # voxels around the box, whose streaks reach into it as they do in a tomogram
_LAYERS = 8
_IN_USE = 24  # specimens at any time; each serves for several examples, since making one is slow
_REFERENCE_SPECIMENS = 32


class Reference:
    """Random specimens, and what it takes to make them look like a tomogram."""

    def __init__(self, box: int, voxel_size: float, seed: int) -> None:
        self.shape, self._voxel_size = (smooth_size(box + 2 * _MARGIN),) * 3, voxel_size
        self.specimens = Specimens(self.shape[0], voxel_size, _LAYERS, (seed, 4))
        rng = np.random.default_rng((seed, 5))
        draws = (self.specimens.draw(rng) for _ in range(_REFERENCE_SPECIMENS))
        self._spectra = [spectrum(one - one.mean()) for one in draws]
        self._power = torch.stack([one.abs().square() for one in self._spectra]).mean(0)

    def gain(self, signal: Signal) -> Tensor:
        """It gives the specimens the tomogram's CTF, damage and contrast, all in one."""
        own = by_shell(self._power, signal.power)
        own[0] = own[1]
        gain = by_frequency((signal.power / own.clamp(min=1e-12)).sqrt(), self.shape)
        gain[0, 0, 0] = 0
        return gain

    def skewness(self, signal: Signal, wedge: Wedge) -> float:
        """The `skewness` that a tomogram would have if all its signal came from such specimens."""
        gain = self.gain(signal) * wedge.mask(self.shape)
        recorded = (from_spectrum(one * gain, self.shape) for one in self._spectra)
        return float(np.mean([skewness(one, None, self._voxel_size) for one in recorded]))


class Prior:
    """A fit passes through `count` specimens, which depend on the seed alone.

    `bright` is the probability, for each tomogram, that its density is bright.
    """

    def __init__(
        self,
        box: int,
        reference: Reference,
        signals: list[Signal],
        bright: list[float],
        count: int,
        seed: int,
        constants: Constants,
        device: torch.device,
    ) -> None:
        self._box, self._bright, self._count, self._seed = box, bright, count, seed
        self._constants = constants
        self._made = lru_cache(2 * max(_IN_USE, len(signals)))(self._make)
        self._shape, self._specimens = reference.shape, reference.specimens
        self._masks: dict[Wedge, Tensor] = {}
        self._gains = [reference.gain(signal).to(device) for signal in signals]
        self._specimens.move_to(device)

    def draw(self, subtomo: Subtomo, rng: np.random.Generator, progress: float) -> Tensor:
        """A specimen without noise, with the subtomogram's missing wedge and whole."""
        number = (progress * self._count + rng.random() * _IN_USE) // len(self._gains)
        both = self._made(int(number), subtomo.tomogram, subtomo.wedge)
        sign = 1 if rng.random() < self._bright[subtomo.tomogram] else -1
        contrast = sign * math.exp(rng.normal(0, self._constants.contrast_spread))
        return upright(both, self._box, subtomo.wedge, rng) * contrast

    def _make(self, number: int, tomogram: int, wedge: Wedge) -> Tensor:
        gain, rng = self._gains[tomogram], np.random.default_rng((self._seed, 6, number, tomogram))
        if wedge not in self._masks:
            self._masks[wedge] = wedge.mask(self._shape, gain.device)
        density = self._specimens.draw(rng)
        if number * len(self._gains) < self._constants.prior_fades * self._count:
            facing = rng.random() < self._constants.facing_share
            density = self._specimens.with_membrane(density, rng, facing)
        whole = spectrum(density) * gain
        both = from_spectrum(torch.stack([whole * self._masks[wedge], whole]), self._shape)
        inner = slice(_MARGIN // 2, -_MARGIN // 2)
        return both[:, inner, inner, inner]
