"""A fit that starts from the general model, and believes the halves only where they can be trusted.

In fine detail, halves that are split by frame share the streaks of far membranes and the texture of
the cytosol, and a fit on them learns to draw both. So the target is the halves only at coarse
frequencies that were measured. Everywhere else it is the general model's own answer.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ddw.models.general import SHIPPED_WEIGHTS, VOXEL_SIZES
from ddw.models.model import Model
from ddw.models.weights import Weights
from ddw.physics.contrast import contrast_match
from ddw.physics.fourier import filtered, radii, spectrum
from ddw.physics.signal import Signal, measure_halves
from ddw.physics.wedge import Wedge
from ddw.physics.whitening import CELLS, CUBE, Whitening, error_weights, gains, power_by_cell
from ddw.recipes.base import Arguments, Examples, Generators
from ddw.recipes.constants import Constants
from ddw.recipes.from_halves import FromHalves
from ddw.recipes.weighting import Weighting
from ddw.settings.stages import FitSettings
from ddw.subtomos.dataset import Subtomo
from ddw.subtomos.folder import SubtomoFolder

_STEPS = 1000  # of a default fit on one device
_LARGEST_BOX = {"cpu": 48, "cuda": 64}


@dataclass(frozen=True)
class _Gains:
    """Of one tomogram, at each frequency of the box."""

    shown: Tensor  # from an input to what the U-Net takes
    target: Tensor  # from a target to what it answers
    trust: Tensor  # in the halves, from 0 to 1

    @classmethod
    def of(cls, whitening: Whitening, trust: Tensor, added_noise: float) -> Self:
        shape, unit = (len(trust),) * 3, math.hypot(1, added_noise)
        both = gains(whitening.kernel, shape), whitening.into_answer(shape)
        shown, target = (one.to(trust.device) / unit for one in both)
        return cls(shown, target, trust)


class Adapted(FromHalves):
    name = "adapted"
    default_constants = Constants(
        added_noise=0.5, rotated_shares=(0.5, 0.5), kernel_rate=0.004, weight_decay=0, momentum=0.9
    )
    bias_rate = 0.0008
    first_weights = SHIPPED_WEIGHTS

    @classmethod
    def objection(cls, settings: FitSettings, folder: SubtomoFolder) -> str | None:
        origins = folder.manifest.tomograms if folder.manifest else []
        sizes, (least, most) = [one.voxel_size for one in origins] or [0], VOXEL_SIZES
        objections = {
            "it was trained on simulations": settings.prior is False,
            "it has its own width": settings.width,
            "it does not correct the CTF": any(one.ctf for one in origins),
            "it needs to know the voxel size": not all(sizes),
            f"it is for voxels of {least:g} to {most:g} Å": not all(
                0.95 * least <= size <= 1.05 * most for size in sizes
            ),
        }
        return next((why for why in objections if objections[why]), None)

    @classmethod
    def default_box(cls, folder: SubtomoFolder, device_type: str) -> int:
        return min(int(0.87 * folder.edge), _LARGEST_BOX[device_type])

    @classmethod
    def default_steps(cls, steps_per_epoch: int, ranks: int, device_type: str, warm: bool) -> int:
        return _STEPS // ranks

    @classmethod
    def default_network(cls, voxels: float) -> Arguments:
        return Weights.read(SHIPPED_WEIGHTS).network

    def measure(self, subtomo: Subtomo, model: Model) -> Tensor:
        """Its contrast, its amplitudes, which a few odd ones hardly move, and its signal."""
        cube = subtomo.halves[:, :CUBE, :CUBE, :CUBE].mean(0)
        power = power_by_cell(cube.cpu())
        answer = model.with_whitening(Whitening.of(power)).on_any_size
        with torch.no_grad():
            contrast = contrast_match(answer, [cube], self._voxel_size) if power.any() else 0.0
        signal = measure_halves(subtomo.halves, subtomo.wedge).cpu()
        return torch.cat([torch.tensor([contrast]), power.sqrt(), signal])

    def calibrate(self, means: Tensor, wedges: Sequence[Wedge], model: Model, seed: int) -> None:
        counts, contrasts, amplitudes, halves = means.tensor_split([1, 2, 2 + CELLS], dim=1)
        signals = map(Signal.of, halves, counts[:, 0].tolist(), wedges)
        self._prepare(signals, wedges, model)
        self._general = model.before_fit() or model
        self._whitenings = [
            Whitening.of(own.float() ** 2).signed(-1 if contrast < 0 else 1)
            for own, contrast in zip(amplitudes, contrasts, strict=True)
        ]
        self._gains = [
            _Gains.of(whitening, self._trust(weights, model.device), self.constants.added_noise)
            for whitening, weights in zip(self._whitenings, self._weights, strict=True)
        ]
        self._emphasis = error_weights((self.box,) * 3, model.device)

    def applied(self, model: Model, tomogram: int) -> Model:
        return model.with_whitening(self._whitenings[tomogram])

    @torch.no_grad()
    def examples(self, subtomos: Sequence[Subtomo], rngs: Generators, progress: float) -> Examples:
        """They are whitened, for the U-Net alone. Validation is on the trusted halves alone."""
        examples = map(self._example, subtomos, rngs)
        inputs, targets, weights, trust = map(torch.stack, zip(*examples, strict=True))
        if progress >= 1:
            return Examples(inputs, targets, weights * trust)
        answers = spectrum(self._general(inputs))
        return Examples(inputs, answers + trust * (targets - answers), weights)

    def _example(self, subtomo: Subtomo, rng: np.random.Generator) -> tuple[Tensor, ...]:
        """With the trust in its target."""
        (shown, target, weight), own = self._real(subtomo, rng), self._gains[subtomo.tomogram]
        emphasis, trust = weight.clamp(min=1) * self._emphasis, weight.clamp(max=1) * own.trust
        return filtered(shown, own.shown), target * own.target, emphasis, trust

    def _trust(self, weights: Weighting, device: torch.device) -> Tensor:
        """Clean halves are believed at every frequency."""
        k = radii((self.box,) * 3, device) / self._voxel_size
        coarse = 1 / (1 + (k * self.constants.trusted_angstrom) ** 8)
        return coarse + (1 - coarse) * weights.snr_level
