"""A fit from random weights on the halves alone, matched to their signal and noise."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ddw.models.model import Model
from ddw.networks.filtered import filters_for
from ddw.physics.signal import Signal, by_frequency, measure_halves
from ddw.physics.wedge import typical_wedge
from ddw.recipes.base import Arguments, Examples, Generators
from ddw.recipes.constants import Constants
from ddw.recipes.from_halves import FromHalves
from ddw.recipes.recorruption import Noise
from ddw.subtomos.dataset import Imaging, Subtomo
from ddw.subtomos.folder import SubtomoFolder

_WIDTH = 16
# The least budget, in voxels fitted at the usual width, at which each width is chosen.
_WIDTHS = {64: 25_000 * 64**3, 32: 6_000 * 64**3, _WIDTH: 0}
_STEPS = {"cpu": 3000, "cuda": 16000}  # of a default fit on one device
_LARGEST_BOX = {"cpu": 64, "cuda": 80}
_SHRINKING_VOXELS, _SMALLEST_BOX_SHARE = (11.0, 20.0), 0.625  # Å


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

    def measure(self, subtomo: Subtomo, model: Model) -> Tensor:
        return measure_halves(subtomo.halves, subtomo.wedge)

    def calibrate(self, means: Tensor, imagings: Sequence[Imaging], model: Model) -> None:
        typical = typical_wedge([one.wedge for one in imagings])
        self._pooled = Signal.of(means[:, 1:].mean(0), float(means[:, 0].sum()), typical)
        self._prepare(means, imagings, model)
        self._emphases = [self._emphasis(one).to(model.device) for one in self._noises]

    def initialize(self, model: Model, fresh: bool) -> None:
        """The network's filters always suit the data of this fit, wherever its weights are from."""
        if fresh:
            self._shared.share_values()
        power = by_frequency(self._pooled.power, (self.box,) * 3)
        model.unet.kernels[:, 0].copy_(filters_for(self._pooled))
        model.unet.gain.fill_((0.7 * power.mean()).sqrt())

    def examples(self, subtomos: Sequence[Subtomo], rngs: Generators, validating: bool) -> Examples:
        inputs, targets, weights = self._from_halves(subtomos, rngs)
        emphases = torch.stack([self._emphases[one.tomogram] for one in subtomos])
        return Examples(inputs, targets, emphases * weights)

    def _emphasis(self, noise: Noise) -> Tensor:
        """It keeps the strongest shells from taking all the effort."""
        total = by_frequency(noise.signal.power + noise.signal.noise, (self.box,) * 3)
        floor = np.interp(noise.snr_level, (0, 1), self.constants.emphasis_floors)
        emphasis: Tensor = (total + floor * total.mean()) ** -0.5
        return emphasis / emphasis.mean()
