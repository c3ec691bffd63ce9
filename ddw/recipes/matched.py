"""A fit that is matched to each tomogram's own signal and noise. It mixes three kinds of example.

With m the halves' mean and d half their difference:

- upright: the input is m + a d and the target m − d / a, whose noise is independent. The
  subtomogram is only mirrored, so its noise keeps the direction that it has when it is refined.
- turned: DeepDeWedge's example. The filled m is rotated and loses a new wedge, which was measured.
- simulated: a random specimen with the tomogram's wedge and spectrum, and with d as its noise.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from ddw.models.model import Model
from ddw.networks.filtered import FILTER_REACH, FilteredNet
from ddw.networks.mirrors import SharedWeights
from ddw.physics.fourier import filtered, from_spectrum, radii, spectrum
from ddw.physics.placing import constants
from ddw.physics.signal import Signal, by_frequency, measure_halves
from ddw.physics.texture import bright_probability, gathering, texture_shares
from ddw.physics.wedge import Wedge, shared_mirrors, typical_wedge
from ddw.recipes.base import Arguments, Defaults, Examples, Generators
from ddw.recipes.compact import CompactRecipe
from ddw.recipes.prior import PRIOR_FADES, Prior, Reference
from ddw.recipes.recorruption import displaced, guessable
from ddw.recipes.turning import posed, upright
from ddw.subtomos.dataset import Subtomo
from ddw.subtomos.folder import SubtomoFolder
from ddw.tomograms.tomogram import ASSUMED_VOXEL_SIZE

_ADDED_NOISE = 0.6
_WEDGE_WEIGHT = 2.0
_TURNED_WEDGE_WEIGHT = 4.0
_CLEAR_SHARES = (0.18, 0.35)  # of signal in the halves' mean, between which `clarity` rises
# Of the mean power, at real dose and on clean data, whose faintest shells hold only artefacts.
_EMPHASIS_FLOORS = (0.1, 2.0)
_PRIOR_ALONE = 0.15  # of a fit at real dose
# Cycles across the box. A specimen is little larger than the box, so its background is not that of
# a tomogram. A fit that learns it draws clouds in empty ice.
_COARSEST_SIMULATED = 1.8
_HANDOVER = 0.2  # of a fit, over which the prior gives way
_PRIOR_SHARES = (0.5, 0.15)  # of the examples at real dose, until it fades and at the end
# Of the examples from the halves, at real dose and on clean data. With few turned ones, a long fit
# learns the noise of the upright ones by heart.
_TURNED = (0.6, 0.95)
_GRADIENT_LENGTH = 0.01
_LARGEST_BOX = {"cpu": 64, "cuda": 80}
_SHRINKING_VOXELS, _SMALLEST_BOX_SHARE = (11.0, 20.0), 0.625  # Å
_SPECIMENS = {"cpu": 400, "cuda": 4000}

Example = tuple[Tensor, Tensor, Tensor]  # as in `Examples`


@dataclass(frozen=True)
class _Weights:
    """Of one tomogram, at each frequency of the box."""

    emphasis: Tensor  # keeps the strongest shells from taking all the effort
    simulated_emphasis: Tensor
    clarity: float  # from 0 at real dose to 1 for clean data
    signal: Signal
    _gains: dict[tuple[int, ...], Tensor | None] = field(default_factory=dict)

    @classmethod
    def of(cls, signal: Signal, shape: tuple[int, ...], device: torch.device) -> Self:
        total = by_frequency(signal.power + signal.noise, shape)
        clarity = _clarity(signal)
        emphasis = (total + np.interp(clarity, (0, 1), _EMPHASIS_FLOORS) * total.mean()) ** -0.5
        emphasis = emphasis / emphasis.mean()
        return cls(
            emphasis.to(device),
            (emphasis * (radii(shape) * shape[0] > _COARSEST_SIMULATED)).to(device),
            clarity,
            signal,
        )

    @property
    def noisy(self) -> bool:
        """Only then was a fit seen to learn from clues to the noise, and hiding them takes time."""
        return self.clarity < 0.5

    def as_noise(self, difference: Tensor) -> Tensor:
        """Turns a cube of d into a sample of the noise of m."""
        shape = tuple(difference.shape)
        if shape not in self._gains:
            ratio = self.signal.true_noise(shape)
            self._gains[shape] = None if (ratio == 1).all() else ratio.sqrt().to(difference.device)
        if self.noisy and self.signal.streaks.any():
            difference = displaced(difference, self.signal.wedge)
        gain = self._gains[shape]
        return difference if gain is None else filtered(difference, gain)


class Matched(CompactRecipe):
    name = "matched"
    defaults = {"cpu": Defaults(56, 256, 1), "cuda": Defaults(64, 1024, 16)}
    takes_prior = True
    smallest_good_box = 24
    update_share = 0.06
    kernel_rate = 0.04
    bias_rate = 0.02
    weight_decay = 0.01
    momentum = 0.8
    level_share = 0.0
    base_network = {"width": 16}
    widths = {64: 25_000 * 64**3, 32: 6_000 * 64**3, 16: 0}
    steps = {"cpu": 3000, "cuda": 16000}
    voxels_per_step = {"cpu": 2**16, "cuda": 2**20}

    @classmethod
    def stride(cls, network: Arguments) -> int:
        return FilteredNet.stride

    @classmethod
    def default_box(cls, folder: SubtomoFolder, device_type: str) -> int:
        """Coarse voxels give the same context in a smaller box, and so more steps."""
        voxel_size = folder.manifest.tomograms[0].voxel_size if folder.manifest else 0
        shrunk = np.interp(voxel_size, _SHRINKING_VOXELS, (1, _SMALLEST_BOX_SHARE))
        return min(int(0.87 * folder.edge), int(shrunk * _LARGEST_BOX[device_type]))

    def measure(self, subtomo: Subtomo) -> Tensor:
        (first, second), voxel_size = subtomo.halves, self._voxel_size
        gathered = gathering((first + second) / 2, (first - second) / 2, voxel_size)
        moments = torch.stack([gathered, gathered**2])
        return torch.cat([moments, measure_halves(subtomo.halves, subtomo.wedge)])

    def calibrate(
        self, means: Tensor, wedges: Sequence[Wedge], model: Model, seed: int, fresh: bool
    ) -> None:
        reference = Reference(self.box, self._voxel_size, seed)
        pooled = Signal.of(means[:, 3:].mean(0), float(means[:, 0].sum()), typical_wedge(wedges))
        texture = (1 - _clarity(pooled)) * texture_shares(
            float(means[:, 1].abs().mean()),
            reference.gathering(pooled, pooled.wedge),
            pooled.frequencies / self._voxel_size,
        )
        pooled = pooled.with_texture(texture)
        signals = [
            Signal.of(row[3:], float(row[0]), wedge).with_texture(texture)
            for row, wedge in zip(means, wedges, strict=True)
        ]
        shape, device = (self.box,) * 3, model.device
        self._parameters = list(model.parameters())
        self._shared = SharedWeights(model.unet.convolutions(), shared_mirrors(wedges))
        if fresh:
            self._shared.share_values()
            model.unet.kernels[:, 0].copy_(_kernels(pooled))
            model.unet.gain.fill_((0.7 * by_frequency(pooled.power, shape).mean()).sqrt())
        self._masks: dict[Wedge, Tensor] = {}
        self._weights = [_Weights.of(signal, shape, device) for signal in signals]
        self._prior = None
        if self.card.prior:
            count = _SPECIMENS.get(device.type, _SPECIMENS["cuda"])
            bright = [bright_probability(*row[[1, 2, 0]].tolist()) for row in means]
            self._prior = Prior(self.box, reference, signals, bright, count, seed, device)

    def examples(self, subtomos: Sequence[Subtomo], rngs: Generators, progress: float) -> Examples:
        examples = [self._example(*one, progress) for one in zip(subtomos, rngs, strict=True)]
        return Examples(*map(torch.stack, zip(*examples, strict=True)))

    def adjust_gradients(self) -> None:
        """All steps count alike. Now and then a specimen gives 20 times the usual gradient."""
        self._shared.share_gradients()
        gradients = [one.grad for one in self._parameters if one.grad is not None]
        length = nn.utils.get_total_norm([one for one in gradients if one.ndim > 1], foreach=True)
        torch._foreach_mul_(gradients, _GRADIENT_LENGTH / (length + 1e-12))

    def _example(self, subtomo: Subtomo, rng: np.random.Generator, progress: float) -> Example:
        """The prior comes first and then gives way. Validation is on the real halves alone."""
        clarity = self._weights[subtomo.tomogram].clarity
        alone = _PRIOR_ALONE * (1 - clarity)
        middle, end = (share * (1 - clarity) for share in _PRIOR_SHARES)
        simulated = np.interp(
            progress, (alone, alone + _HANDOVER, PRIOR_FADES, 1), (1, middle, middle, end)
        )
        if self._prior and rng.random() < simulated and progress < 1:
            return self._simulated(self._prior.draw(subtomo, rng, progress), subtomo, rng)
        turned = max(_TURNED[0], _TURNED[1] * clarity)
        return self._turned(subtomo, rng) if rng.random() < turned else self._upright(subtomo, rng)

    def _upright(self, subtomo: Subtomo, rng: np.random.Generator) -> Example:
        mean, noise = self._cropped(subtomo, rng)
        return (
            mean.add(noise, alpha=_ADDED_NOISE),
            spectrum(mean.sub(noise, alpha=1 / _ADDED_NOISE)),
            self._weights[subtomo.tomogram].emphasis * self._mask(subtomo),
        )

    def _turned(self, subtomo: Subtomo, rng: np.random.Generator) -> Example:
        weights = self._weights[subtomo.tomogram]
        exact = 1 - 0.75 * weights.clarity
        both, matrix = posed(subtomo, self.box, exact, rng, tipped=True, as_noise=weights.as_noise)
        (mean, difference), mask = spectrum(both), self._mask(subtomo)
        known = subtomo.wedge.mask(both.shape, both.device, constants(matrix, both.device))
        # A filled wedge has no noise, which the network never meets in what was measured.
        fresh = spectrum(self._cropped(subtomo, rng)[1]) * (1 - known)
        shown = from_spectrum(mask * (mean + _ADDED_NOISE * difference + fresh), both.shape)
        weight = known * (mask + _TURNED_WEDGE_WEIGHT * (1 - mask))
        taken = guessable(difference, mask, subtomo.wedge) if weights.noisy else mask * difference
        return shown, mean - taken / _ADDED_NOISE, weights.emphasis * weight

    def _simulated(self, specimen: Tensor, subtomo: Subtomo, rng: np.random.Generator) -> Example:
        recorded, truth = specimen
        noise, weights = self._cropped(subtomo, rng)[1], self._weights[subtomo.tomogram]
        shown = recorded.add(noise, alpha=rng.uniform(0.95, 1.15))
        weight = _WEDGE_WEIGHT + (1 - _WEDGE_WEIGHT) * self._mask(subtomo)
        return shown, spectrum(truth), weights.simulated_emphasis * weight

    def _cropped(self, subtomo: Subtomo, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """m and a sample of its noise, from anywhere in the subtomogram."""
        first, second = upright(subtomo.halves, self.box, subtomo.wedge, rng)
        mean = first.lerp(second, 0.5)
        difference = (first if rng.random() < 0.5 else second) - mean
        return mean, self._weights[subtomo.tomogram].as_noise(difference)

    @property
    def _voxel_size(self) -> float:
        return self.card.voxel_size or ASSUMED_VOXEL_SIZE

    def _mask(self, subtomo: Subtomo) -> Tensor:
        if subtomo.wedge not in self._masks:
            self._masks[subtomo.wedge] = subtomo.wedge.mask((self.box,) * 3, subtomo.halves.device)
        return self._masks[subtomo.wedge]


def _clarity(signal: Signal) -> float:
    return float(np.interp(signal.share, _CLEAR_SHARES, (0, 1)))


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
