"""A fit that starts from the general model, and believes the halves only where they can be trusted.

In fine detail, halves that are split by frame share the streaks of far membranes and the texture of
the cytosol, and a fit on them learns to draw both. So the target is the halves only at coarse
frequencies that were measured. Everywhere else it is the general model's own answer.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ddw.models.adapted import AdaptedModel
from ddw.models.general import SHIPPED_WEIGHTS, VOXEL_SIZES
from ddw.models.model import Model
from ddw.models.weights import Weights
from ddw.physics.contrast import contrast_terms
from ddw.physics.fourier import filtered, radii, spectrum
from ddw.physics.resampling import LEAST_FACTOR, MOST_FACTOR
from ddw.physics.signal import Signal, measure_halves
from ddw.physics.wedge import Wedge
from ddw.physics.whitening import CELLS, CUBE, Whitening, error_weights, gains, power_by_cell
from ddw.recipes.base import Arguments, Examples, Generators, as_recorded
from ddw.recipes.constants import Constants
from ddw.recipes.from_halves import FromHalves
from ddw.settings.stages import FitSettings
from ddw.subtomos.dataset import Imaging, Subtomo
from ddw.subtomos.folder import SubtomoFolder, SubtomoId

_STEPS = 600  # of a default fit on one device
_CLEAN = 0.28  # the share of signal from which a fit from random weights is the better one
_SAMPLED_SUBTOMOS = 12
_LEAST_RESAMPLED_EDGE = 28
_LARGEST_BOX = {"cpu": 48, "cuda": 64}


class Adapted(FromHalves):
    name = "adapted"
    default_constants = Constants(
        added_noise=0.5, rotated_shares=(0.5, 0.5), kernel_rate=0.004, weight_decay=0, momentum=0.9
    )
    bias_rate = 0.0008
    first_weights = SHIPPED_WEIGHTS
    voxel_sizes = VOXEL_SIZES

    @classmethod
    def objection(cls, settings: FitSettings, folder: SubtomoFolder) -> str | None:
        """Why the general model is no start for this fit."""
        seen = cls.resampled(folder)
        objections = {
            "it was trained on simulations": settings.prior is False,
            "it has its own width": settings.width,
            "its voxel size is too far from theirs": not all(
                LEAST_FACTOR <= factor <= MOST_FACTOR for factor in seen.factors
            ),
            "the subtomograms are too small for its larger voxels": (
                seen.edge < min(folder.edge, _LEAST_RESAMPLED_EDGE)
            ),
        }
        if why := next(filter(objections.get, objections), None):
            return why
        insists = settings.recipe or settings.resume_from_checkpoint
        return None if insists or _signal_share(seen) < _CLEAN else "the halves have little noise"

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
        middle = slice(start := max(subtomo.halves.shape[-1] - CUBE, 0) // 2, start + CUBE)
        cube = subtomo.halves[:, middle, middle, middle].mean(0)
        power = power_by_cell(cube.cpu())
        answer = model.with_whitening(Whitening.of(power)).on_any_size
        voxel_size = subtomo.imaging.voxel_size
        with torch.no_grad():
            lead = contrast_terms(answer, cube, voxel_size)[:1] if power.any() else torch.zeros(1)
        signal = measure_halves(subtomo.halves, subtomo.wedge).cpu()
        return torch.cat([lead.float(), power.sqrt(), signal])

    def calibrate(self, means: Tensor, imagings: Sequence[Imaging], model: Model) -> None:
        counts, contrasts, amplitudes, halves = means.tensor_split([1, 2, 2 + CELLS], dim=1)
        self._prepare(torch.cat([counts, halves], dim=1), imagings, model)
        assert isinstance(model, AdaptedModel)
        self._general = model.before_fit()
        self._whitenings = [
            Whitening.of(own.float() ** 2, imaging.ctf).signed(-1 if contrast < 0 else 1)
            for own, contrast, imaging in zip(amplitudes, contrasts, imagings, strict=True)
        ]
        self._filters = [
            self._filters_of(*one).to(model.device)
            for one in zip(self._whitenings, imagings, strict=True)
        ]
        self._emphasis = error_weights((self.box,) * 3, model.device)

    def applied(self, model: Model, tomogram: int) -> Model:
        return model.with_whitening(self._whitenings[tomogram])

    @torch.no_grad()
    def examples(self, subtomos: Sequence[Subtomo], rngs: Generators, validating: bool) -> Examples:
        """They are whitened, for the U-Net alone. Validation is on the trusted halves alone."""
        shown, targets, weights = self._from_halves(subtomos, rngs)
        filters = torch.stack([self._filters[one.tomogram] for one in subtomos], dim=1)
        inputs, targets = filtered(shown, filters[0]), targets * filters[1]
        trust, weights = weights.clamp(max=1) * filters[2], weights.clamp(min=1) * self._emphasis
        if validating:
            return Examples(inputs, targets, weights * trust)
        answers = as_recorded(spectrum(self._general(inputs)), subtomos)
        return Examples(inputs, answers + trust * (targets - answers), weights)

    def _filters_of(self, whitening: Whitening, imaging: Imaging) -> Tensor:
        """The gains into the network's input and into its answer, and the trust in the halves."""
        shape, own = (self.box,) * 3, self.constants
        unit = math.hypot(1, own.added_noise)  # so that an input has the usual deviation
        into_input, into_answer = gains(whitening.kernel, shape), whitening.into_answer(shape)
        fineness = radii(shape) * (own.trusted_angstrom / imaging.voxel_size)
        return torch.stack([into_input / unit, into_answer / unit, 1 / (1 + fineness**8)])


def _signal_share(folder: SubtomoFolder) -> float:
    """In a typical subtomogram, so that a few with gold do not count."""

    def share(subtomo: SubtomoId) -> float:
        halves, manifest = folder.halves(subtomo), folder.manifest
        wedge = manifest and manifest.tomograms[folder.tomogram_of(subtomo)].wedge
        wedge = wedge or Wedge(-60, 60)
        halves = (halves - halves.mean()) / halves.std().clamp(min=1e-30)
        return Signal.of(measure_halves(halves, wedge).double(), 1, wedge).share

    return float(np.median([*map(share, folder.subtomos("fitting", _SAMPLED_SUBTOMOS))]))
