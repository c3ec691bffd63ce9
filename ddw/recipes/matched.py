"""A fit that is matched to each tomogram's own signal and noise. It mixes three kinds of example.

With m the halves' mean and d half their difference:

- upright: the input is m + a d and the target m − d / a, whose noise is independent. The
  subtomogram is only mirrored, so its noise keeps the direction that it has when it is refined.
- turned: DeepDeWedge's example. The filled m is rotated and loses a new wedge, which was measured.
- simulated: a random specimen with the tomogram's wedge and spectrum, and with d as its noise.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from ddw.networks.filtered import FILTER_REACH, FilteredNet
from ddw.physics.fourier import filtered, from_spectrum, spectrum
from ddw.physics.placing import constants
from ddw.physics.signal import Signal, by_frequency, measure_halves
from ddw.physics.wedge import Wedge
from ddw.recipes.base import Arguments, Defaults, Examples, Generators
from ddw.recipes.compact import CompactRecipe
from ddw.recipes.model import Model
from ddw.recipes.prior import Prior
from ddw.recipes.turning import posed, upright
from ddw.subtomos.dataset import Subtomo
from ddw.subtomos.folder import SubtomoFolder
from ddw.tomograms.tomogram import ASSUMED_VOXEL_SIZE

_ADDED_NOISE = 0.6
_WEDGE_WEIGHT = 2.0
_LARGEST_BOX = {"cpu": 48, "cuda": 80}
_SPECIMENS = {"cpu": 400, "cuda": 4000}

Example = tuple[Tensor, Tensor, Tensor]  # as in `Examples`


@dataclass(frozen=True)
class _Weights:
    """Of one tomogram, at each frequency of the box."""

    emphasis: Tensor  # keeps the strongest shells from taking all the effort
    true_noise: Tensor
    noise_share: float  # the mean of `true_noise` over the power of d
    clarity: float  # from 0 at real dose to 1 for clean data


class Matched(CompactRecipe):
    name = "matched"
    defaults = {"cpu": Defaults(48, 256, 1), "cuda": Defaults(64, 1024, 16)}
    takes_prior = True
    update_share = 0.06
    kernel_rate = 0.04
    bias_rate = 0.02
    momentum = 0.7
    level_share = 0.0
    base_network = {"width": 16}
    widths = {64: 60_000 * 48**3, 32: 8_000 * 48**3, 16: 0}
    steps = {"cpu": 4000, "cuda": 16000}
    voxels_per_step = {"cpu": 2**17, "cuda": 2**20}

    @classmethod
    def stride(cls, network: Arguments) -> int:
        return FilteredNet.stride

    @classmethod
    def default_box(cls, folder: SubtomoFolder, device_type: str) -> int:
        return min(int(0.87 * folder.edge), _LARGEST_BOX[device_type])

    def network(self) -> nn.Module:
        return FilteredNet(**self.card.network)

    def measure(self, subtomo: Subtomo) -> Tensor:
        return measure_halves(subtomo.halves, subtomo.wedge)

    def calibrate(self, means: Tensor, model: Model, seed: int, fresh: bool) -> None:
        signals = [Signal.of(row[1:], float(row[0])) for row in means]
        shape, device = (self.box,) * 3, model.device
        if fresh:
            pooled = Signal.of(means[:, 1:].mean(0), float(means[:, 0].sum()))
            model.unet.kernels[:, 0].copy_(_kernels(pooled))
            model.unet.gain.fill_((0.7 * by_frequency(pooled.power, shape).mean()).sqrt())
        self._masks: dict[Wedge, Tensor] = {}
        self._weights = [
            _Weights(
                _emphasis(signal, shape).to(device),
                signal.true_noise(shape).to(device),
                _noise_share(signal, shape),
                float(np.interp(signal.share, (0.12, 0.35), (0, 1))),
            )
            for signal in signals
        ]
        voxel_size = self.card.voxel_size or ASSUMED_VOXEL_SIZE
        self._prior = None
        if self.card.prior:
            count = _SPECIMENS.get(device.type, _SPECIMENS["cuda"])
            self._prior = Prior(self.box, voxel_size, signals, count, seed, device)

    def examples(self, subtomos: Sequence[Subtomo], rngs: Generators, progress: float) -> Examples:
        examples = [self._example(*one, progress) for one in zip(subtomos, rngs, strict=True)]
        return Examples(*map(torch.stack, zip(*examples, strict=True)))

    def _example(self, subtomo: Subtomo, rng: np.random.Generator, progress: float) -> Example:
        """The prior comes first and then gives way. Validation is on the real halves alone."""
        clarity = self._weights[subtomo.tomogram].clarity
        last = 0.4 * (1 - clarity)
        simulated = float(
            np.interp(progress, (0.4 * (1 - clarity), 0.6 - 0.4 * clarity), (1, last))
        )
        if self._prior and rng.random() < simulated and progress < 1:
            return self._simulated(self._prior.draw(subtomo, rng, progress), subtomo, rng)
        turned = max(0.1 if self._prior else 0.2, 0.8 * clarity)
        return self._turned(subtomo, rng) if rng.random() < turned else self._upright(subtomo, rng)

    def _upright(self, subtomo: Subtomo, rng: np.random.Generator) -> Example:
        weights, (mean, difference) = self._weights[subtomo.tomogram], self._cropped(subtomo, rng)
        spectra = spectrum(torch.stack([mean, difference]))
        target = spectra[0] - spectra[1] * (weights.true_noise / _ADDED_NOISE)
        return (
            mean + _ADDED_NOISE * difference,
            target,
            weights.emphasis * self._mask(subtomo),
        )

    def _turned(self, subtomo: Subtomo, rng: np.random.Generator) -> Example:
        weights = self._weights[subtomo.tomogram]
        both, matrix = posed(subtomo, self.box, 1 - 0.75 * weights.clarity, rng)
        (mean, difference), mask = spectrum(both), self._mask(subtomo)
        known = subtomo.wedge.mask(both.shape, both.device, constants(matrix, both.device))
        # A filled wedge has no noise, which the network never meets in what was measured.
        fresh = spectrum(self._cropped(subtomo, rng)[1]) * (1 - known)
        shown = from_spectrum(mask * (mean + _ADDED_NOISE * difference + fresh), both.shape)
        weight = known * (weights.clarity * mask + (_WEDGE_WEIGHT + 1) * (1 - mask))
        return (
            shown,
            mean - mask * difference * (weights.noise_share / _ADDED_NOISE),
            weights.emphasis * weight,
        )

    def _simulated(self, specimen: Tensor, subtomo: Subtomo, rng: np.random.Generator) -> Example:
        recorded, truth = specimen
        noise, weights = self._cropped(subtomo, rng)[1], self._weights[subtomo.tomogram]
        if weights.noise_share < 1:
            noise = filtered(noise, weights.true_noise.sqrt())
        shown = recorded.add(noise, alpha=rng.uniform(0.95, 1.15))
        weight = _WEDGE_WEIGHT + (1 - _WEDGE_WEIGHT) * self._mask(subtomo)
        return shown, spectrum(truth), weights.emphasis * weight

    def _cropped(self, subtomo: Subtomo, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """m and ±d from anywhere in the subtomogram, mirrored in a way that keeps the wedge."""
        first, second = upright(subtomo.halves, self.box, subtomo.wedge, rng)
        mean = first.lerp(second, 0.5)
        return mean, (first if rng.random() < 0.5 else second) - mean

    def _mask(self, subtomo: Subtomo) -> Tensor:
        if subtomo.wedge not in self._masks:
            self._masks[subtomo.wedge] = subtomo.wedge.mask((self.box,) * 3, subtomo.halves.device)
        return self._masks[subtomo.wedge]


def _noise_share(signal: Signal, shape: tuple[int, ...]) -> float:
    noise = by_frequency(signal.noise, shape)
    return (
        float((signal.true_noise(shape) * noise).sum() / noise.sum())
        if signal.streaks.any()
        else 1.0
    )


def _emphasis(signal: Signal, shape: tuple[int, ...]) -> Tensor:
    total = by_frequency(signal.power + signal.noise, shape)
    emphasis = (total + 0.1 * total.mean()) ** -0.5
    return emphasis / emphasis.mean()


def _kernels(signal: Signal) -> Tensor:
    """For `FilteredNet`: one that evens out the input, and the Wiener filter."""
    shape = (8 * FILTER_REACH,) * 3
    power, noise = (by_frequency(curve, shape) for curve in (signal.power, signal.noise))
    total = power + noise + 1e-3 * (power + noise).mean()
    before = ((power + 0.02 * noise) / total).sqrt() * total**-0.25
    gains = torch.stack([before, (power / (power + noise)) ** 4])
    spread = torch.fft.irfftn(gains, shape, (1, 2, 3)).roll((FILTER_REACH,) * 3, (1, 2, 3))
    edge = 2 * FILTER_REACH + 1
    kernels = spread[:, :edge, :edge, :edge].clone()
    fade = torch.hann_window(edge + 4, periodic=False)[2:-2].sqrt()
    kernels[0] *= fade[:, None, None] * fade[:, None] * fade
    kernels[0] /= (0.7 * total * torch.fft.rfftn(kernels[0], shape).abs().square()).mean().sqrt()
    return kernels


RECIPE = Matched
