"""What the adapted and the matched recipe share: their optimizers, and two kinds of example.

With m the halves' mean and d half their difference:

- upright: the input is m + a d and the target m − d / a, whose noise is independent. The
  subtomogram is only mirrored, so its noise keeps the direction that it has when it is refined.
- rotated: DeepDeWedge's example. The filled m is rotated and loses a new wedge, which was measured.
"""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from ddw.events import warn
from ddw.models.model import Model
from ddw.networks.gated import GatedUNet
from ddw.networks.mirrors import SharedWeights
from ddw.networks.muon import Muon, kernels_and_biases, scale_gradients
from ddw.physics.fourier import from_spectrum, spectrum
from ddw.physics.placing import constants
from ddw.physics.signal import Signal
from ddw.physics.wedge import Wedge, shared_mirrors
from ddw.recipes.base import Arguments, Defaults, Examples, Generators, Recipe
from ddw.recipes.recorruption import Noise, correlated_part
from ddw.recipes.turning import randomly_rotated, upright
from ddw.settings.stages import FitSettings
from ddw.subtomos.dataset import Imaging, Subtomo

_VOXELS_PER_STEP, _LARGEST_BATCH = {"cpu": 2**16, "cuda": 2**20}, 4  # on each device

Example = tuple[Tensor, Tensor, Tensor]  # as in `Examples`


class FromHalves(Recipe):
    defaults = {"cpu": Defaults(56, 256, 1), "cuda": Defaults(64, 1024, 16)}
    smallest_good_box = 24
    gradient_limit = 1.0
    replayable = True
    bias_rate: ClassVar[float]

    @classmethod
    def asked_network(cls, settings: FitSettings) -> Arguments:
        if settings.unet_params_dict and settings.recipe:
            warn(f"The {cls.name} recipe ignores --unet-params-dict and its --adam-params-dict.")
        return {"width": settings.width} if settings.width else {}

    @classmethod
    def stride(cls, network: Arguments) -> int:
        return GatedUNet.stride

    @classmethod
    def default_batch(cls, box: int, device_type: str) -> int:
        return min(max(round(_VOXELS_PER_STEP[device_type] / box**3), 1), _LARGEST_BATCH)

    @classmethod
    def adam(cls, settings: FitSettings, given: Arguments, saved_rate: float | None) -> Arguments:
        """The rate in a config of DeepDeWedge's is meant for its U-Net."""
        own = {"lr": cls.bias_rate, "betas": (0.9, 0.99)}
        return own | ({} if settings.unet_params_dict else given)

    def optimizers(self, model: Model, adam: Arguments) -> list[torch.optim.Optimizer]:
        kernels, biases = kernels_and_biases(model)
        dtype = torch.bfloat16 if model.dtype == torch.bfloat16 else torch.float32
        own = self.constants
        muon = Muon(kernels, own.kernel_rate, own.weight_decay, own.momentum, dtype)
        together: Arguments = {"foreach": not adam.get("fused")}
        return [muon, torch.optim.Adam(biases, **together | adam)]

    def rates(self, step: int, progress: float, adam: Arguments) -> list[float]:
        """Up quickly, then straight down to zero."""
        factor = min((step + 1) / self.constants.warm_up_steps, 1.0) * max(1 - progress, 0)
        return [factor * self.constants.kernel_rate, factor * adam["lr"]]

    def adjust_gradients(self) -> None:
        """All steps count alike. Now and then a specimen gives 20 times the usual gradient."""
        self._shared.share_gradients()
        scale_gradients(self._parameters, lambda length: self.constants.gradient_length / length)

    def _prepare(self, measures: Tensor, imagings: Sequence[Imaging], model: Model) -> None:
        """For each tomogram, `measures` has a count and the mean `measure_halves`."""
        wedges = [one.wedge for one in imagings]
        signals = map(Signal.of, measures[:, 1:], measures[:, 0].tolist(), wedges)
        self._parameters = list(model.parameters())
        self._shared = SharedWeights(model.unet.convolutions(), shared_mirrors(wedges))
        self._masks: dict[Wedge, Tensor] = {}
        self._noises = [
            Noise(signal, float(np.interp(signal.share, self.constants.signal_shares, (0, 1))))
            for signal in signals
        ]

    def _from_halves(self, subtomos: Sequence[Subtomo], rngs: Generators) -> Examples:
        examples = map(self._example, subtomos, rngs)
        return Examples(*map(torch.stack, zip(*examples, strict=True)))

    def _example(self, subtomo: Subtomo, rng: np.random.Generator) -> Example:
        """Its weight is 0 where the target was not measured, and otherwise at least 1."""
        shares, snr = self.constants.rotated_shares, self._noises[subtomo.tomogram].snr_level
        turned = rng.random() < max(shares[0], shares[1] * snr)
        return self._rotated(subtomo, rng) if turned else self._upright(subtomo, rng)

    def _upright(self, subtomo: Subtomo, rng: np.random.Generator) -> Example:
        (mean, noise), added = self._cropped(subtomo, rng), self.constants.added_noise
        return (
            mean.add(noise, alpha=added),
            spectrum(mean.sub(noise, alpha=1 / added)),
            self._mask(subtomo),
        )

    def _rotated(self, subtomo: Subtomo, rng: np.random.Generator) -> Example:
        noise, added = self._noises[subtomo.tomogram], self.constants.added_noise
        exact = 1 - self.constants.interpolated_share * noise.snr_level
        both, matrix = randomly_rotated(subtomo, self.box, exact, rng, noise.sample)
        (mean, difference), mask = spectrum(both), self._mask(subtomo)
        known = subtomo.wedge.mask(both.shape, both.device, constants(matrix, both.device))
        # A filled wedge has no noise, which the network never meets in what was measured.
        fresh = spectrum(self._cropped(subtomo, rng)[1]) * (1 - known)
        shown = from_spectrum(mask * (mean + added * difference + fresh), both.shape)
        weight = known * (mask + self.constants.rotated_wedge_weight * (1 - mask))
        taken = mask * difference
        if noise.is_strong:
            taken = correlated_part(difference, mask, subtomo.wedge)
        return shown, mean - taken / added, weight

    def _cropped(self, subtomo: Subtomo, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """m and a sample of its noise, from anywhere in the subtomogram."""
        first, second = upright(subtomo.halves, self.box, subtomo.wedge, rng)
        mean = first.lerp(second, 0.5)
        difference = (first if rng.random() < 0.5 else second) - mean
        return mean, self._noises[subtomo.tomogram].sample(difference)

    def _mask(self, subtomo: Subtomo) -> Tensor:
        if subtomo.wedge not in self._masks:
            self._masks[subtomo.wedge] = subtomo.wedge.mask((self.box,) * 3, subtomo.halves.device)
        return self._masks[subtomo.wedge]
