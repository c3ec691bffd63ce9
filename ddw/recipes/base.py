"""What a recipe must say. Fitting, wedge updates, refining and the report know only this.

M is a subtomogram's wedge mask, and M_R that mask after a rotation R.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from ddw import heartbeat
from ddw.physics.ctf import Ctf
from ddw.physics.fourier import from_spectrum, mean_power, radii, spectrum
from ddw.physics.scale import Scale
from ddw.physics.wedge import Wedge
from ddw.recipes.model import Model, ModelCard
from ddw.settings.stages import FitSettings, RecipeName
from ddw.subtomos.dataset import Subtomo
from ddw.subtomos.folder import SubtomoFolder
from ddw.tomograms.tomogram import Statistics
from ddw.volumes.tiling import Tiling

Generators = Sequence[np.random.Generator]
Arguments = dict[str, Any]


@dataclass(frozen=True)
class Defaults:
    """For one kind of device."""

    subtomo_size: int  # of the subtomograms that `ddw run` cuts, at most
    max_subtomos: int
    agreement_steps: int  # between the ranks' agreements on the loss, the clock and a stop


@dataclass(frozen=True)
class Examples:
    """(batch, z, y, x) inputs, the spectra of their targets, and each frequency's weight."""

    inputs: Tensor
    targets: Tensor
    weights: Tensor


@dataclass(frozen=True)
class TileOptions:
    subtomo_size: int | None = None
    subtomo_overlap: int | None = None
    tile_size: int | None = None


class Recipe(ABC):
    name: ClassVar[RecipeName]
    defaults: ClassVar[dict[str, Defaults]]  # by the device's type
    epochs_between_tasks: ClassVar[int | None] = None  # None: they are spaced by steps
    update_share: ClassVar[float] = 0.14  # of a fit, for wedge updates that are spaced by steps
    techniques: ClassVar[tuple[str, ...]] = ()  # that the report's methods paragraph cites
    takes_prior: ClassVar[bool] = False
    smallest_good_box: ClassVar[int] = 0
    resolving_samples: ClassVar[int] = 0  # with fewer, a fit is known to merge close layers
    replayable: ClassVar[bool] = False  # whether its network can be captured as a CUDA graph
    gradient_limit: ClassVar[float | None] = None
    scales_each_tomogram: ClassVar[bool] = True  # False: by the statistics of all its inputs
    erases_beads: ClassVar[bool] = True
    reflects_ends: ClassVar[bool] = True  # False: a tile holds the mean past the volume's ends
    needs_wedge: ClassVar[bool] = False  # to restore a tomogram
    # Mirrorings that leave any wedge as it is. The answers under them are averaged.
    views: ClassVar[tuple[tuple[int, ...], ...]] = ((), (2,), (1, 3), (1, 2, 3))
    # The noise that a test adds to the halves' mean, as a share of their half difference.
    test_mix: ClassVar[float] = 0.25
    tested_voxels: ClassVar[int] = 2**22  # that a report can afford on a CPU

    def __init__(self, card: ModelCard) -> None:
        self.card = card

    @property
    def box(self) -> int:
        """The edge of what the network is fitted on."""
        assert self.card.subtomo_size is not None
        return self.card.subtomo_size

    # Planning

    @classmethod
    def is_implied_by(cls, settings: FitSettings) -> bool:
        """Whether options other than --recipe ask for this one."""
        return False

    @classmethod
    @abstractmethod
    def asked_network(cls, settings: FitSettings) -> Arguments:
        """The network's arguments that the options give. Refuses or warns of those unsuited."""

    @classmethod
    @abstractmethod
    def stride(cls, network: Arguments) -> int:
        """Which every edge of an input must be a multiple of."""

    @classmethod
    @abstractmethod
    def default_box(cls, folder: SubtomoFolder, device_type: str) -> int: ...

    @classmethod
    @abstractmethod
    def default_batch(cls, box: int, device_type: str) -> int:
        """On each device."""

    @classmethod
    @abstractmethod
    def default_steps(cls, steps_per_epoch: int, ranks: int, device_type: str, warm: bool) -> int:
        """A `warm` fit starts from fitted weights."""

    @classmethod
    @abstractmethod
    def default_network(cls, voxels: Callable[[], float], timed: bool) -> Arguments:
        """`voxels` gives the fit's budget. If it is `timed`, a smaller network gets more steps."""

    @classmethod
    @abstractmethod
    def adam(cls, settings: FitSettings, given: Arguments, saved_rate: float | None) -> Arguments:
        """Adam's arguments, from those `given` and the rate in a checkpoint of DeepDeWedge's."""

    # Fitting

    @abstractmethod
    def network(self) -> nn.Module: ...

    def measure(self, subtomo: Subtomo) -> Tensor | None:
        """What the recipe needs to know of a tomogram. Its mean over subtomograms is kept."""
        return None

    def calibrate(self, means: Tensor, model: Model, seed: int, fresh: bool) -> None:  # noqa: B027
        """For each tomogram: a count, and the mean `measure`. A `fresh` model is not yet fitted."""

    @abstractmethod
    def examples(self, subtomos: Sequence[Subtomo], rngs: Generators, progress: float) -> Examples:
        """`progress` runs from 0 to 1 over the fit, and is 1 for validation."""

    def losses(
        self, model: Model, subtomos: Sequence[Subtomo], rngs: Generators, progress: float = 1.0
    ) -> Tensor:
        """For each subtomogram, the mean over frequencies of weight · |output − target|²."""
        return self.losses_on(model, *self.task(subtomos, rngs, progress))

    def task(self, subtomos: Sequence[Subtomo], rngs: Generators, progress: float) -> list[Tensor]:
        """The arguments of `losses_on`. All that is random about a step is in them."""
        batch = self.examples(subtomos, rngs, progress)
        return [batch.inputs, batch.targets, batch.weights, *_remainders(subtomos, batch.targets)]

    def losses_on(
        self,
        model: Callable[[Tensor], Tensor],
        inputs: Tensor,
        targets: Tensor,
        weights: Tensor,
        remainders: Tensor | None = None,
    ) -> Tensor:
        outputs = spectrum(model(inputs))
        recorded = outputs if remainders is None else outputs * remainders
        return mean_power(recorded - targets, weights, self.box)

    def adjust_gradients(self) -> None:  # noqa: B027
        """Those of the calibrated model, once the ranks have averaged them."""

    def filled(self, model: Model, subtomo: Subtomo) -> Tensor:
        """The wedge update of a prepared subtomogram v: M v + (1 − M) f(v)."""
        halves = subtomo.halves
        shown, mask = (
            self.shown(halves, subtomo.wedge)[:1],
            subtomo.wedge.mask(halves.shape, halves.device),
        )
        guess = as_recorded(spectrum(model.on_any_size(shown)), [subtomo])[0]
        kept = spectrum(self.to_fill(halves))
        return from_spectrum(mask * kept + (1 - mask) * guess, halves.shape)

    def to_fill(self, halves: Tensor) -> Tensor:
        """The volume whose wedge an update fills."""
        return halves.mean(0)

    @abstractmethod
    def optimizers(self, model: Model, adam: Arguments) -> list[torch.optim.Optimizer]: ...

    @abstractmethod
    def rates(self, step: int, progress: float, adam: Arguments) -> list[float]:
        """Each optimizer's learning rate."""

    # Restoring

    def scales(self, statistics: Statistics) -> list[Scale]:
        """What standardizes each half of a tomogram."""
        deviation = Scale.pooled(statistics.bulk_scales).deviation
        return [Scale(scale.mean, deviation) for scale in statistics.bulk_scales]

    def shown(self, halves: Tensor, wedge: Wedge | None) -> Tensor:
        """What the network is shown of standardized (halves, z, y, x); its answers are averaged.

        It treats each XZ plane by itself.
        """
        return halves.mean(0, keepdim=True)

    def shown_count(self, halves: int) -> int:
        return len(self.shown(torch.zeros(halves, 2, 1, 2), None))

    def answer(self, model: Model, tiles: Tensor, wanted: Sequence[range]) -> Tensor:
        """The mean over `views`. Of each tile, only the zyx box `wanted` will be used."""
        total: Tensor = model(tiles)
        for view in self.views[1:]:
            total += model(tiles.flip(view)).flip(view)
            heartbeat.beat()
        return total.div_(len(self.views))

    @abstractmethod
    def tiling(self, model: Model, options: TileOptions) -> Tiling: ...

    def test_edge(self, wanted: int) -> int:
        """The edge of the blocks on which a report tests the model."""
        return wanted


def as_recorded(volumes: Tensor, subtomos: Sequence[Subtomo]) -> Tensor:
    """Spectra of CTF-free volumes, as each subtomogram would show them."""
    remainders = _remainders(subtomos, volumes)
    return volumes * remainders[0] if remainders else volumes


def _remainders(subtomos: Sequence[Subtomo], spectra: Tensor) -> list[Tensor]:
    """The batch of what is left of each CTF, if there is any."""
    if not any(subtomo.ctf for subtomo in subtomos):
        return []
    return [
        torch.stack([_remainder(one.ctf, spectra.shape[1], spectra.device) for one in subtomos])
    ]


@lru_cache(maxsize=128)
def _remainder(ctf: Ctf | None, edge: int, device: torch.device) -> Tensor:
    """Kept, because making it copies a table to the device and waits."""
    radius = radii((edge,) * 3, device)
    return ctf.remainder(radius) if ctf else torch.ones_like(radius)
