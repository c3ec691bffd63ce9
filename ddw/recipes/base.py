"""What a recipe must say. The fit and its wedge updates know only this.

M is a subtomogram's wedge mask, and M_R that mask after a rotation R.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ddw.models.model import Model, ModelCard
from ddw.physics.ctf import Remainder
from ddw.physics.fourier import from_spectrum, mean_power, radii, spectrum
from ddw.physics.resampling import resampling_factor
from ddw.recipes.constants import Constants
from ddw.settings.stages import FitSettings, RecipeName
from ddw.subtomos.dataset import Imaging, Subtomo
from ddw.subtomos.folder import SubtomoFolder

Generators = Sequence[np.random.Generator]
Arguments = dict[str, Any]


@dataclass(frozen=True)
class Defaults:
    """For one kind of device."""

    subtomo_size: int  # of the subtomograms that `ddw run` cuts, at most
    max_subtomos: int
    agreement_steps: int  # between the ranks' agreements on the loss, the clock and a stop


class Examples(NamedTuple):
    """(batch, z, y, x) inputs, the spectra of their targets, and each frequency's weight."""

    inputs: Tensor
    targets: Tensor
    weights: Tensor


class Recipe(ABC):
    name: ClassVar[RecipeName]
    defaults: ClassVar[dict[str, Defaults]]  # by the device's type
    default_constants: ClassVar[Constants | None] = None  # for a new plan
    epochs_between_tasks: ClassVar[int | None] = None  # None: they are spaced by steps
    update_share: ClassVar[float] = 0.06  # of a fit, for wedge updates that are spaced by steps
    first_weights: ClassVar[Path | None] = None  # None: random ones
    voxel_sizes: ClassVar[tuple[float, float]] = (0, 0)  # in Å, that it fits at; 0: any
    smallest_good_box: ClassVar[int] = 0
    replayable: ClassVar[bool] = False  # whether its network can be captured as a CUDA graph
    gradient_limit: ClassVar[float | None] = None
    scales_each_tomogram: ClassVar[bool] = True  # False: by the statistics of all its inputs

    def __init__(self, card: ModelCard, constants: Constants | None = None) -> None:
        self.card, self.constants = card, constants or Constants()

    @property
    def box(self) -> int:
        """The edge of what the network is fitted on."""
        assert self.card.subtomo_size is not None
        return self.card.subtomo_size

    # Planning

    @classmethod
    def objection(cls, settings: FitSettings, folder: SubtomoFolder) -> str | None:
        """Why its `first_weights` do not suit this fit."""
        return None

    @classmethod
    def resampled(cls, folder: SubtomoFolder) -> SubtomoFolder:
        """The subtomograms as its fit reads them."""
        sizes = [one.voxel_size for one in folder.manifest.tomograms] if folder.manifest else []
        return folder.resampled([resampling_factor(size, cls.voxel_sizes) for size in sizes])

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
    def default_network(cls, voxels: float) -> Arguments:
        """For a fit that can afford so many voxels with the smallest network."""

    @classmethod
    @abstractmethod
    def adam(cls, settings: FitSettings, given: Arguments, saved_rate: float | None) -> Arguments:
        """Adam's arguments, from those `given` and the rate in a checkpoint of DeepDeWedge's."""

    # Fitting

    def measure(self, subtomo: Subtomo, model: Model) -> Tensor | None:
        """What the recipe needs to know of a tomogram. Its mean over subtomograms is kept."""
        return None

    def calibrate(self, means: Tensor, imagings: Sequence[Imaging], model: Model) -> None:  # noqa: B027
        """For each tomogram: a count, and the mean `measure`."""

    def initialize(self, model: Model, fresh: bool) -> None:  # noqa: B027
        """After the first calibration on these subtomograms. A `fresh` model has random weights."""

    def applied(self, model: Model, tomogram: int) -> Model:
        """The model as it answers a subtomogram of this tomogram, and not an example."""
        return model

    @abstractmethod
    def examples(self, subtomos: Sequence[Subtomo], rngs: Generators, validating: bool) -> Examples:
        """One from each subtomogram."""

    def losses(
        self, model: Model, subtomos: Sequence[Subtomo], rngs: Generators, validating: bool = False
    ) -> Tensor:
        """For each subtomogram, the mean over frequencies of weight · |output − target|²."""
        return self.losses_on(model, *self.task(subtomos, rngs, validating))

    def task(
        self, subtomos: Sequence[Subtomo], rngs: Generators, validating: bool = False
    ) -> list[Tensor]:
        """The arguments of `losses_on`. All that is random about a step is in them."""
        batch = self.examples(subtomos, rngs, validating)
        return [*batch, *_remainders(subtomos, batch.targets)]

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
        halves, model = subtomo.halves, self.applied(model, subtomo.tomogram)
        shown, mask = (
            model.shown(halves, subtomo.wedge)[:1],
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


def as_recorded(volumes: Tensor, subtomos: Sequence[Subtomo]) -> Tensor:
    """Spectra of CTF-free volumes, as each subtomogram would show them."""
    remainders = _remainders(subtomos, volumes)
    return volumes * remainders[0] if remainders else volumes


def _remainders(subtomos: Sequence[Subtomo], spectra: Tensor) -> list[Tensor]:
    """The batch of what is left of each CTF, if there is any."""
    if not any(ctfs := [subtomo.imaging.ctf for subtomo in subtomos]):
        return []
    return [torch.stack([_remainder(ctf, spectra.shape[1], spectra.device) for ctf in ctfs])]


@lru_cache(maxsize=128)
def _remainder(ctf: Remainder | None, edge: int, device: torch.device) -> Tensor:
    """Kept, because making it copies a table to the device and waits."""
    radius = radii((edge,) * 3, device)
    return ctf.at(radius) if ctf else torch.ones_like(radius)
