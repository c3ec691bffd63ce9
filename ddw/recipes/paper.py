"""DeepDeWedge as published (Wiedemann and Heckel, 2024): the input is M·R v0, the target R v1."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ddw.errors import SettingsError
from ddw.events import note
from ddw.models.model import Model
from ddw.physics.fourier import filtered, spectrum
from ddw.physics.placing import constants
from ddw.physics.rotation import random_rotation, rotated
from ddw.recipes.base import Arguments, Defaults, Examples, Generators, Recipe
from ddw.settings.stages import FitSettings, UnetParams
from ddw.subtomos.dataset import Subtomo
from ddw.subtomos.folder import SubtomoFolder

WEDGE_WEIGHT = 2.0
_EPOCHS, _BATCH = 1000, 5


class Paper(Recipe):
    name = "paper"
    defaults = {"cpu": Defaults(32, 256, 1), "cuda": Defaults(64, 1024, 1)}
    epochs_between_tasks = 10
    scales_each_tomogram = False

    @classmethod
    def asked_network(cls, settings: FitSettings) -> Arguments:
        if settings.width:
            raise SettingsError(
                "--width is not for the paper recipe. Leave it out; fit-model takes chans in "
                "--unet-params-dict."
            )
        if settings.unet_params_dict and settings.recipe is None:
            note("Hint: without --unet-params-dict, the result is better and comes much sooner.")
        return settings.unet_params_dict.network_arguments if settings.unet_params_dict else {}

    @classmethod
    def stride(cls, network: Arguments) -> int:
        return int(2 ** (UnetParams().network_arguments | network)["num_downsample_layers"])

    @classmethod
    def default_box(cls, folder: SubtomoFolder, device_type: str) -> int:
        return folder.manifest.subtomo_size if folder.manifest else int(folder.edge / 2**0.5)

    @classmethod
    def default_batch(cls, box: int, device_type: str) -> int:
        return _BATCH

    @classmethod
    def default_steps(cls, steps_per_epoch: int, ranks: int, device_type: str, warm: bool) -> int:
        return _EPOCHS * steps_per_epoch

    @classmethod
    def default_network(cls, voxels: float) -> Arguments:
        return UnetParams().network_arguments

    @classmethod
    def adam(cls, settings: FitSettings, given: Arguments, saved_rate: float | None) -> Arguments:
        # With a dict that has no rate, DeepDeWedge gets Adam's own default.
        return {"lr": saved_rate or (1e-3 if settings.adam_params_dict else 4e-4)} | given

    def examples(self, subtomos: Sequence[Subtomo], rngs: Generators, validating: bool) -> Examples:
        halves = torch.stack(
            [
                s.halves if s.filled is None else torch.stack([s.filled, s.halves[1]])
                for s in subtomos
            ]
        )
        rotations = constants([random_rotation(rng) for rng in rngs], halves.device)
        first, second = rotated(halves, rotations, self.box).unbind(1)
        shape, pairs = first.shape[1:], zip(subtomos, rotations, strict=True)
        mask = torch.stack([one.wedge.mask(shape, halves.device) for one in subtomos])
        turned = torch.stack([one.wedge.mask(shape, rotation=matrix) for one, matrix in pairs])
        weights = loss_weights(mask * turned, (1 - mask) * turned, WEDGE_WEIGHT)
        return Examples(filtered(first, mask), spectrum(second), weights)

    def to_fill(self, halves: Tensor) -> Tensor:
        return halves[0]

    def optimizers(self, model: Model, adam: Arguments) -> list[torch.optim.Optimizer]:
        return [torch.optim.Adam(model.parameters(), **adam)]

    def rates(self, step: int, progress: float, adam: Arguments) -> list[float]:
        return [adam["lr"]]


def loss_weights(measured: Tensor, hidden: Tensor, wedge_weight: float) -> Tensor:
    """Those of mean |M·M_R e|² + w · mean |(1 − M)·M_R e|², from M·M_R and (1 − M)·M_R."""
    return measured**2 + wedge_weight * hidden**2
