"""The two parts of the general model, which are trained one after the other."""

from collections.abc import Callable
from typing import Any, ClassVar

from numpy.random import Generator
from torch import Tensor

from ddw.networks.whitened import WhitenedNet
from ddw.pretraining.caps import CapSlab, cap_example, cap_loss
from ddw.pretraining.examples import Simulation, Slab, loss
from ddw.settings.pretraining import PretrainSettings

_CROPS_IN_A_BOX = 16


class UNetPart:
    """`network` has the arguments of a new one."""

    network: ClassVar = {"widths": [32, 64, 96], "down_blocks": [1, 2], "up_blocks": [1, 1]}
    mirrors = (0,), (1,), (2,)  # a mirrored measurement is as likely as the measurement

    def __init__(self, model: WhitenedNet, settings: PretrainSettings) -> None:
        self._model, self._shape = model, settings.box

    def slab(self, rng: Generator) -> Slab:
        return Slab.of(Simulation.random(rng), rng)

    def boxes(self, any_slab: Callable[[], Slab], rng: Generator) -> list[Tensor]:
        return [any_slab().box(self._shape, rng)]

    def loss(self, boxes: Tensor) -> Tensor:
        return loss(self._model(boxes[:, 0]), boxes[:, 1])


class CapPart:
    network: ClassVar = {"cap_widths": [32, 64]}
    mirrors = (0,), (1,)

    def __init__(self, model: WhitenedNet, settings: PretrainSettings) -> None:
        assert model.caps
        self._model, self._caps = model.requires_grad_(False), model.caps.requires_grad_()

    def slab(self, rng: Generator) -> CapSlab:
        device = self._caps.head.device
        return CapSlab.random(lambda shown: self._model(shown.to(device)).cpu(), rng)

    def boxes(self, any_slab: Callable[[], CapSlab], rng: Generator) -> list[Tensor]:
        return [cap_example(any_slab, rng) for _ in range(_CROPS_IN_A_BOX)]

    def loss(self, boxes: Tensor) -> Tensor:
        return cap_loss(self._caps, boxes)


PARTS: dict[str, Any] = {"unet": UNetPart, "caps": CapPart}
