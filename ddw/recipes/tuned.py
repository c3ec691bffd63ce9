"""DeepDeWedge's rotations, near the noise level of the halves' mean m, which is what is refined.

With d the halves' half difference, the input is M·R(m + a d) and the target R m − M·R d / a. The
two have independent noise for any a, and a = 1 gives the halves themselves. In the wedge the input
shows nothing, so there the target is m.
"""

from collections.abc import Sequence

import torch
from torch import nn

from ddw.networks.resnet import TunedNet
from ddw.physics.fourier import from_spectrum, radii, spectrum
from ddw.physics.placing import constants
from ddw.recipes.base import Arguments, Defaults, Examples, Generators
from ddw.recipes.compact import CompactRecipe
from ddw.recipes.turning import loss_weights, posed, wedge_masks
from ddw.subtomos.dataset import Subtomo
from ddw.subtomos.folder import SubtomoFolder

_WEDGE_WEIGHT = 3.0
_ADDED_NOISE = 0.5
_EXACT_SHARE = 0.25  # of rotations are symmetries of the cube, which need no interpolation
_BOX_SHARE = 0.87  # of the stored edge: a larger box gains more than its empty corners cost
_LARGEST_BOX = {"cpu": 40, "cuda": 80}


class Tuned(CompactRecipe):
    name = "tuned"
    defaults = {"cpu": Defaults(32, 256, 1), "cuda": Defaults(64, 1024, 16)}
    kernel_rate = 0.02
    bias_rate = 6e-3
    momentum = 0.85
    level_share = 0.5
    base_network = {"width": 32, "depth": 1, "bypass": True}
    widths = {64: 25_000 * 2**16, 48: 7_000 * 2**16, 32: 700 * 2**16, 16: 0}
    steps = {"cpu": 2000, "cuda": 8000}
    voxels_per_step = {"cpu": 2**16, "cuda": 2**20}

    @classmethod
    def stride(cls, network: Arguments) -> int:
        return TunedNet.stride

    @classmethod
    def default_box(cls, folder: SubtomoFolder, device_type: str) -> int:
        return min(int(_BOX_SHARE * folder.edge), _LARGEST_BOX[device_type])

    def network(self) -> nn.Module:
        return TunedNet(**self.card.network)

    def examples(self, subtomos: Sequence[Subtomo], rngs: Generators, progress: float) -> Examples:
        pairs = zip(subtomos, rngs, strict=True)
        both, matrices = zip(
            *(posed(one, self.box, _EXACT_SHARE, rng) for one, rng in pairs), strict=True
        )
        mean, difference = spectrum(torch.stack(both)).unbind(1)
        mask, turned = wedge_masks(subtomos, constants(matrices, mean.device), self.box)
        noise = mask * difference
        inputs = from_spectrum(mask * mean + _ADDED_NOISE * noise, both[0].shape)
        # Errors are weighted by frequency, or the coarse shells would take all the effort.
        emphasis = radii(inputs.shape, inputs.device).clamp(min=0.08) / 0.2
        weights = loss_weights(mask * turned, (1 - mask) * turned, _WEDGE_WEIGHT) * emphasis
        return Examples(inputs, mean - noise / _ADDED_NOISE, weights)


RECIPE = Tuned
