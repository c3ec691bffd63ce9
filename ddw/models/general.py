"""The general model, which was trained on simulations alone and needs no fit."""

import copy
from pathlib import Path
from typing import Any, Self

from ddw.models.model import Model
from ddw.networks.whitened import WhitenedNet
from ddw.physics.whitening import Whitening

SHIPPED_WEIGHTS = Path(__file__).with_name("general.safetensors")
VOXEL_SIZES = 9.0, 14.0  # Å. It does better on other tomograms once they are resampled.


class GeneralModel(Model):
    """It knows bright density, and takes whitened volumes until it has a tomogram's `Whitening`."""

    network_class = WhitenedNet
    streams = True
    whitens = True
    whitening: Whitening | None = None

    @property
    def voxel_sizes(self) -> tuple[float, float]:
        return VOXEL_SIZES

    def with_whitening(self, whitening: Whitening) -> Self:
        model = copy.copy(self)
        model.whitening = whitening
        return model

    @property
    def network_arguments(self) -> tuple[Any, ...]:
        return (self.whitening,)
