"""A fit from random weights, matched to each tomogram's own signal and noise.

To the examples from the halves it adds simulated ones: a random specimen with the tomogram's wedge
and spectrum, and with the halves' difference as its noise.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ddw.models.model import Model
from ddw.physics.fourier import spectrum
from ddw.physics.signal import Signal, by_frequency, measure_halves
from ddw.physics.texture import bright_probability, skewness, texture_shares
from ddw.physics.wedge import Wedge, typical_wedge
from ddw.recipes.base import Arguments, Examples, Generators
from ddw.recipes.constants import Constants
from ddw.recipes.from_halves import Example, FromHalves
from ddw.recipes.prior import Prior, Reference
from ddw.recipes.weighting import network_filters, snr_level
from ddw.subtomos.dataset import Subtomo
from ddw.subtomos.folder import SubtomoFolder
from ddw.tomograms.tomogram import ASSUMED_VOXEL_SIZE

_WIDTH = 16
# The least budget, in voxels fitted at the usual width, at which each width is chosen.
_WIDTHS = {64: 25_000 * 64**3, 32: 6_000 * 64**3, _WIDTH: 0}
_STEPS = {"cpu": 3000, "cuda": 16000}  # of a default fit on one device
_LARGEST_BOX = {"cpu": 64, "cuda": 80}
_SHRINKING_VOXELS, _SMALLEST_BOX_SHARE = (11.0, 20.0), 0.625  # Å
_SPECIMENS = {"cpu": 400, "cuda": 4000}


class Matched(FromHalves):
    name = "matched"
    default_constants = Constants()
    bias_rate = 0.02

    @classmethod
    def default_box(cls, folder: SubtomoFolder, device_type: str) -> int:
        """Coarse voxels give the same context in a smaller box, and so more steps."""
        shrunk = np.interp(folder.voxel_size(), _SHRINKING_VOXELS, (1, _SMALLEST_BOX_SHARE))
        return min(int(0.87 * folder.edge), int(shrunk * _LARGEST_BOX[device_type]))

    @classmethod
    def default_steps(cls, steps_per_epoch: int, ranks: int, device_type: str, warm: bool) -> int:
        """The budget counts samples, so more devices end sooner."""
        return _STEPS[device_type] // (4 if warm else 1) // ranks

    @classmethod
    def default_network(cls, voxels: float) -> Arguments:
        return {"width": max(width for width, least in _WIDTHS.items() if voxels >= least)}

    @property
    def _voxel_size(self) -> float:
        return self.card.voxel_size or ASSUMED_VOXEL_SIZE

    def measure(self, subtomo: Subtomo, model: Model) -> Tensor:
        (first, second), voxel_size = subtomo.halves, self._voxel_size
        skew = skewness((first + second) / 2, (first - second) / 2, voxel_size)
        moments = torch.stack([skew, skew**2])
        return torch.cat([moments, measure_halves(subtomo.halves, subtomo.wedge)])

    def calibrate(self, means: Tensor, wedges: Sequence[Wedge], model: Model, seed: int) -> None:
        reference = Reference(self.box, self._voxel_size, seed)
        pooled = Signal.of(means[:, 3:].mean(0), float(means[:, 0].sum()), typical_wedge(wedges))
        texture = (1 - snr_level(pooled, self.constants)) * texture_shares(
            float(means[:, 1].abs().mean()),
            reference.skewness(pooled, pooled.wedge),
            pooled.frequencies / self._voxel_size,
        )
        self._pooled = pooled.with_texture(texture)
        signals = [
            Signal.of(row[3:], float(row[0]), wedge).with_texture(texture)
            for row, wedge in zip(means, wedges, strict=True)
        ]
        self._prepare(signals, wedges, model)
        device = model.device
        self._prior = None
        if self.card.prior:
            count = _SPECIMENS.get(device.type, _SPECIMENS["cuda"])
            bright = [bright_probability(*row[[1, 2, 0]].tolist()) for row in means]
            self._prior = Prior(
                self.box, reference, signals, bright, count, seed, self.constants, device
            )

    def initialize(self, model: Model, fresh: bool) -> None:
        """The network's filters always suit the data of this fit, wherever its weights are from."""
        if fresh:
            self._shared.share_values()
        power = by_frequency(self._pooled.power, (self.box,) * 3)
        model.unet.kernels[:, 0].copy_(network_filters(self._pooled))
        model.unet.gain.fill_((0.7 * power.mean()).sqrt())

    def examples(self, subtomos: Sequence[Subtomo], rngs: Generators, progress: float) -> Examples:
        examples = [self._example(*one, progress) for one in zip(subtomos, rngs, strict=True)]
        return Examples(*map(torch.stack, zip(*examples, strict=True)))

    def _example(self, subtomo: Subtomo, rng: np.random.Generator, progress: float) -> Example:
        """The prior comes first and then gives way. Validation is on the real halves alone."""
        own, snr = self.constants, self._weights[subtomo.tomogram].snr_level
        alone = own.prior_alone * (1 - snr)
        middle, end = (share * (1 - snr) for share in own.prior_shares)
        simulated = np.interp(
            progress,
            (alone, alone + own.prior_handover, own.prior_fades, 1),
            (1, middle, middle, end),
        )
        if self._prior and rng.random() < simulated and progress < 1:
            return self._simulated(self._prior.draw(subtomo, rng, progress), subtomo, rng)
        shown, target, weight = self._real(subtomo, rng)
        return shown, target, self._weights[subtomo.tomogram].emphasis * weight

    def _simulated(self, specimen: Tensor, subtomo: Subtomo, rng: np.random.Generator) -> Example:
        recorded, truth = specimen
        noise, weights = self._cropped(subtomo, rng)[1], self._weights[subtomo.tomogram]
        shown = recorded.add(noise, alpha=rng.uniform(*self.constants.noise_range))
        hidden = self.constants.simulated_wedge_weight
        weight = hidden + (1 - hidden) * self._mask(subtomo)
        return shown, spectrum(truth), weights.simulated_emphasis * weight
