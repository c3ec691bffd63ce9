"""A fit that is matched to each tomogram's own signal and noise. It mixes three kinds of example.

With m the halves' mean and d half their difference:

- upright: the input is m + a d and the target m − d / a, whose noise is independent. The
  subtomogram is only mirrored, so its noise keeps the direction that it has when it is refined.
- rotated: DeepDeWedge's example. The filled m is rotated and loses a new wedge, which was measured.
- simulated: a random specimen with the tomogram's wedge and spectrum, and with d as its noise.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from ddw.events import warn
from ddw.models.model import Model
from ddw.networks.filtered import FilteredNet
from ddw.networks.mirrors import SharedWeights
from ddw.networks.muon import Muon
from ddw.physics.fourier import from_spectrum, spectrum
from ddw.physics.placing import constants
from ddw.physics.signal import Signal, by_frequency, measure_halves
from ddw.physics.texture import bright_probability, skewness, texture_shares
from ddw.physics.wedge import Wedge, shared_mirrors, typical_wedge
from ddw.recipes.base import Arguments, Defaults, Examples, Generators, Recipe
from ddw.recipes.constants import Constants
from ddw.recipes.prior import Prior, Reference
from ddw.recipes.recorruption import correlated_part
from ddw.recipes.turning import randomly_rotated, upright
from ddw.recipes.weighting import Weighting, network_filters, snr_level
from ddw.settings.stages import FitSettings
from ddw.subtomos.dataset import Subtomo
from ddw.subtomos.folder import SubtomoFolder
from ddw.tomograms.tomogram import ASSUMED_VOXEL_SIZE

_WIDTH = 16
# The least budget, in voxels fitted at the usual width, at which each width is chosen.
_WIDTHS = {64: 25_000 * 64**3, 32: 6_000 * 64**3, _WIDTH: 0}
_STEPS = {"cpu": 3000, "cuda": 16000}  # of a default fit on one device
_VOXELS_PER_STEP, _LARGEST_BATCH = {"cpu": 2**16, "cuda": 2**20}, 4  # on each device
_LARGEST_BOX = {"cpu": 64, "cuda": 80}
_SHRINKING_VOXELS, _SMALLEST_BOX_SHARE = (11.0, 20.0), 0.625  # Å
_SPECIMENS = {"cpu": 400, "cuda": 4000}

Example = tuple[Tensor, Tensor, Tensor]  # as in `Examples`


class Matched(Recipe):
    name = "matched"
    defaults = {"cpu": Defaults(56, 256, 1), "cuda": Defaults(64, 1024, 16)}
    default_constants = Constants()
    takes_prior = True
    smallest_good_box = 24
    gradient_limit = 1.0
    replayable = True

    @classmethod
    def asked_network(cls, settings: FitSettings) -> Arguments:
        if settings.unet_params_dict and settings.recipe:
            warn("The matched recipe ignores --unet-params-dict, and --adam-params-dict with it.")
        return {"width": settings.width} if settings.width else {}

    @classmethod
    def stride(cls, network: Arguments) -> int:
        return FilteredNet.stride

    @classmethod
    def default_box(cls, folder: SubtomoFolder, device_type: str) -> int:
        """Coarse voxels give the same context in a smaller box, and so more steps."""
        voxel_size = folder.manifest.tomograms[0].voxel_size if folder.manifest else 0
        shrunk = np.interp(voxel_size, _SHRINKING_VOXELS, (1, _SMALLEST_BOX_SHARE))
        return min(int(0.87 * folder.edge), int(shrunk * _LARGEST_BOX[device_type]))

    @classmethod
    def default_batch(cls, box: int, device_type: str) -> int:
        return min(max(round(_VOXELS_PER_STEP[device_type] / box**3), 1), _LARGEST_BATCH)

    @classmethod
    def default_steps(cls, steps_per_epoch: int, ranks: int, device_type: str, warm: bool) -> int:
        """The budget counts samples, so more devices end sooner."""
        return _STEPS[device_type] // (4 if warm else 1) // ranks

    @classmethod
    def default_network(cls, voxels: float) -> Arguments:
        return {"width": max(width for width, least in _WIDTHS.items() if voxels >= least)}

    @classmethod
    def adam(cls, settings: FitSettings, given: Arguments, saved_rate: float | None) -> Arguments:
        """The rate in a config of DeepDeWedge's is meant for its U-Net."""
        return {"lr": 0.02, "betas": (0.9, 0.99)} | ({} if settings.unet_params_dict else given)

    def optimizers(self, model: Model, adam: Arguments) -> list[torch.optim.Optimizer]:
        kernels = [p for p in model.parameters() if p.ndim > 1]
        biases = [p for p in model.parameters() if p.ndim == 1]
        dtype = torch.bfloat16 if model.dtype == torch.bfloat16 else torch.float32
        own = self.constants
        muon = Muon(kernels, own.kernel_rate, own.weight_decay, own.momentum, dtype)
        together: Arguments = {"foreach": not adam.get("fused")}
        return [muon, torch.optim.Adam(biases, **together | adam)]

    def rates(self, step: int, progress: float, adam: Arguments) -> list[float]:
        """Up quickly, then straight down to zero."""
        factor = min((step + 1) / self.constants.warm_up_steps, 1.0) * max(1 - progress, 0)
        return [factor * self.constants.kernel_rate, factor * adam["lr"]]

    def measure(self, subtomo: Subtomo) -> Tensor:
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
        shape, device = (self.box,) * 3, model.device
        self._parameters = list(model.parameters())
        self._shared = SharedWeights(model.unet.convolutions(), shared_mirrors(wedges))
        self._masks: dict[Wedge, Tensor] = {}
        self._weights = [Weighting.of(signal, shape, self.constants, device) for signal in signals]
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

    def adjust_gradients(self) -> None:
        """All steps count alike. Now and then a specimen gives 20 times the usual gradient."""
        self._shared.share_gradients()
        gradients = [one.grad for one in self._parameters if one.grad is not None]
        length = nn.utils.get_total_norm([one for one in gradients if one.ndim > 1], foreach=True)
        torch._foreach_mul_(gradients, self.constants.gradient_length / (length + 1e-12))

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
        share = max(own.rotated_shares[0], own.rotated_shares[1] * snr)
        return self._rotated(subtomo, rng) if rng.random() < share else self._upright(subtomo, rng)

    def _upright(self, subtomo: Subtomo, rng: np.random.Generator) -> Example:
        (mean, noise), added = self._cropped(subtomo, rng), self.constants.added_noise
        return (
            mean.add(noise, alpha=added),
            spectrum(mean.sub(noise, alpha=1 / added)),
            self._weights[subtomo.tomogram].emphasis * self._mask(subtomo),
        )

    def _rotated(self, subtomo: Subtomo, rng: np.random.Generator) -> Example:
        weights, added = self._weights[subtomo.tomogram], self.constants.added_noise
        exact = 1 - self.constants.interpolated_share * weights.snr_level
        both, matrix = randomly_rotated(subtomo, self.box, exact, rng, weights.as_noise)
        (mean, difference), mask = spectrum(both), self._mask(subtomo)
        known = subtomo.wedge.mask(both.shape, both.device, constants(matrix, both.device))
        # A filled wedge has no noise, which the network never meets in what was measured.
        fresh = spectrum(self._cropped(subtomo, rng)[1]) * (1 - known)
        shown = from_spectrum(mask * (mean + added * difference + fresh), both.shape)
        weight = known * (mask + self.constants.rotated_wedge_weight * (1 - mask))
        taken = (
            correlated_part(difference, mask, subtomo.wedge) if weights.noisy else mask * difference
        )
        return shown, mean - taken / added, weights.emphasis * weight

    def _simulated(self, specimen: Tensor, subtomo: Subtomo, rng: np.random.Generator) -> Example:
        recorded, truth = specimen
        noise, weights = self._cropped(subtomo, rng)[1], self._weights[subtomo.tomogram]
        shown = recorded.add(noise, alpha=rng.uniform(*self.constants.noise_range))
        hidden = self.constants.simulated_wedge_weight
        weight = hidden + (1 - hidden) * self._mask(subtomo)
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
