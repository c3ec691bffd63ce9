"""The general model, which was trained on simulations alone and needs no fit."""

import copy
from pathlib import Path
from typing import Any, Self

from ddw.models.model import Model
from ddw.networks.whitened import WhitenedNet
from ddw.physics.whitening import Whitening

SHIPPED_WEIGHTS = Path(__file__).with_name("general.safetensors")


class GeneralModel(Model):
    """It knows bright density, and answers once it has a tomogram's `Whitening`."""

    network_class = WhitenedNet
    streams = True
    whitens = True
    whitening: Whitening

    @property
    def voxel_sizes(self) -> tuple[float, float]:
        return 7.0, 20.0

    def with_whitening(self, whitening: Whitening | None) -> Self:
        assert whitening
        model = copy.copy(self)
        model.whitening = whitening
        return model

    @property
    def network_arguments(self) -> tuple[Any, ...]:
        return (self.whitening,)
