"""What the two recipes do differently: how cubes become examples, and how weights are moved.

M is a sample's wedge mask, and M_R that mask after the sample's rotation R.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ddw.fitting.muon import Muon
from ddw.fitting.plan import Plan
from ddw.fitting.samples import Sample, as_recorded
from ddw.inference.model import Model
from ddw.networks.outliers import near_outliers
from ddw.physics.fourier import filtered, from_spectrum, mean_power, radii, spectrum
from ddw.physics.rotation import permuted, random_rotation, rotated
from ddw.physics.wedge import wedge_mask

Generators = Sequence[np.random.Generator]


@dataclass(frozen=True)
class Examples:
    """`targets` are spectra. `measured` is M·M_R, and `hidden` is (1 − M)·M_R."""

    inputs: Tensor
    targets: Tensor
    measured: Tensor
    hidden: Tensor


def masked_loss(errors: Tensor, measured: Tensor, hidden: Tensor, wedge_weight: float) -> Tensor:
    """mean |M·M_R e|² + w · mean |(1 − M)·M_R e|², for the spectrum of each cube of errors e."""
    return mean_power(errors, measured**2 + wedge_weight * hidden**2, errors.shape[-2])


class Recipe(ABC):
    wedge_weight: float
    gradient_limit: float | None = None
    scales_each_pair: bool
    removes_streaks = False

    def __init__(self, plan: Plan) -> None:
        self.plan = plan

    def losses(self, model: Model, samples: Sequence[Sample], rngs: Generators) -> Tensor:
        batch = self.examples(samples, rngs)
        errors = as_recorded(spectrum(model(batch.inputs)), samples) - batch.targets
        errors = errors * self.emphasis(errors.device)
        return masked_loss(errors, batch.measured, batch.hidden, self.wedge_weight)

    def emphasis(self, device: torch.device) -> Tensor | float:
        """A gain on the errors at each frequency."""
        return 1.0

    def filled(self, model: Model, sample: Sample) -> Tensor:
        """M v + (1 − M) f(v), for a prepared cube."""
        mask = sample.wedge.mask(sample.halves.shape, sample.halves.device)
        cube, shown = self.cube_to_fill(sample, mask)
        guess = as_recorded(spectrum(model.on_any_size(shown[None])), [sample])[0]
        return from_spectrum(mask * spectrum(cube) + (1 - mask) * guess, cube.shape)

    def _masks(self, samples: Sequence[Sample], rotations: Tensor) -> tuple[Tensor, Tensor]:
        tilts = rotations.new_tensor([sample.wedge.limits for sample in samples])
        shape = (self.plan.subtomo_size,) * 3
        return wedge_mask(tilts, shape), wedge_mask(tilts, shape, rotations)

    @abstractmethod
    def examples(self, samples: Sequence[Sample], rngs: Generators) -> Examples: ...

    @abstractmethod
    def cube_to_fill(self, sample: Sample, mask: Tensor) -> tuple[Tensor, Tensor]:
        """The cube whose wedge is filled, and what the network is shown of it."""

    @abstractmethod
    def optimizers(self, model: Model) -> list[torch.optim.Optimizer]: ...

    @abstractmethod
    def rates(self, step: int, progress: float) -> list[float]:
        """Each optimizer's learning rate."""


class Paper(Recipe):
    """DeepDeWedge as published: the input is M·R v0 and the target R v1."""

    wedge_weight = 2.0
    scales_each_pair = False

    def examples(self, samples: Sequence[Sample], rngs: Generators) -> Examples:
        cubes = torch.stack(
            [
                s.halves if s.filled is None else torch.stack([s.filled, s.halves[1]])
                for s in samples
            ]
        )
        rotations = cubes.new_tensor(np.stack([random_rotation(rng) for rng in rngs]))
        first, second = rotated(cubes, rotations, self.plan.subtomo_size).unbind(1)
        mask, turned = self._masks(samples, rotations)
        return Examples(filtered(first, mask), spectrum(second), mask * turned, (1 - mask) * turned)

    def cube_to_fill(self, sample: Sample, mask: Tensor) -> tuple[Tensor, Tensor]:
        return sample.halves[0], filtered(sample.halves[0], mask)

    def optimizers(self, model: Model) -> list[torch.optim.Optimizer]:
        return [torch.optim.Adam(model.parameters(), **self.plan.adam)]

    def rates(self, step: int, progress: float) -> list[float]:
        return [self.plan.adam["lr"]]


class Tuned(Recipe):
    """Fits near the noise level of the halves' mean m, which is what it will refine.

    With d their half difference, the input is M·R(m + a d) and the target R m − M·R d / a. The two
    have independent noise for any a, and a = 1 gives the halves themselves. In the wedge the input
    shows nothing, so there the target is m.
    """

    wedge_weight = 3.0
    gradient_limit = 1.0
    scales_each_pair = True
    removes_streaks = True

    _ADDED_NOISE = 0.5
    _EXACT_SHARE = 0.25  # of rotations are symmetries of the cube, which need no interpolation
    _WARM_UP_STEPS = 15
    _WEIGHT_DECAY = 0.05
    KERNEL_RATE = 0.02

    def examples(self, samples: Sequence[Sample], rngs: Generators) -> Examples:
        cubes, matrices = zip(*map(self._posed, samples, rngs), strict=True)
        mean, difference = spectrum(torch.stack(cubes)).unbind(1)
        mask, turned = self._masks(samples, cubes[0].new_tensor(np.stack(matrices)))
        noise = mask * difference
        inputs = from_spectrum(mask * mean + self._ADDED_NOISE * noise, cubes[0].shape)
        return Examples(
            inputs, mean - noise / self._ADDED_NOISE, mask * turned, (1 - mask) * turned
        )

    def emphasis(self, device: torch.device) -> Tensor:
        """Error power is weighted by frequency, or the coarse shells would take all the effort."""
        radius = radii((self.plan.subtomo_size,) * 3, device)
        return (radius.clamp(min=0.08) / 0.2).sqrt()

    def _posed(self, sample: Sample, rng: np.random.Generator) -> tuple[Tensor, np.ndarray]:
        """m and ±d, turned, perhaps mirrored, and cut from anywhere that the stored cube allows."""
        mean, difference = _mean_and_difference(sample)
        mean = mean if sample.filled is None else sample.filled
        cube = torch.stack([mean, difference * rng.choice([-1, 1])])
        size, edge = self.plan.subtomo_size, len(mean)
        if rng.random() < self._EXACT_SHARE:
            symmetry = np.eye(3)[rng.permutation(3)] * rng.choice([-1, 1], 3)
            shift = rng.integers(0, edge - size + 1, 3) - (edge - size) / 2
            return permuted(cube, symmetry, size, shift), symmetry
        matrix = random_rotation(rng) * rng.choice([-1, 1])
        room = np.maximum(edge - 1 - 0.85 * np.abs(matrix).sum(axis=1) * (size - 1), 0) / 2
        shifts = cube.new_tensor(room * rng.uniform(-1, 1, (1, 3)))
        return rotated(cube[None], cube.new_tensor(matrix[None]), size, shifts)[0], matrix

    def cube_to_fill(self, sample: Sample, mask: Tensor) -> tuple[Tensor, Tensor]:
        mean, _ = _mean_and_difference(sample)
        return mean, mean

    def optimizers(self, model: Model) -> list[torch.optim.Optimizer]:
        kernels = [p for p in model.parameters() if p.ndim > 1]
        biases = [p for p in model.parameters() if p.ndim == 1]
        dtype = torch.bfloat16 if model.dtype == torch.bfloat16 else torch.float32
        muon = Muon(kernels, self.KERNEL_RATE, self._WEIGHT_DECAY, dtype)
        return [muon, torch.optim.Adam(biases, **self.plan.adam)]

    def rates(self, step: int, progress: float) -> list[float]:
        """Up quickly, level for the first half, then straight down to zero."""
        factor = min((step + 1) / self._WARM_UP_STEPS, 1.0) * min(2 * max(1 - progress, 0), 1.0)
        return [factor * self.KERNEL_RATE, factor * self.plan.adam["lr"]]


def _mean_and_difference(sample: Sample) -> tuple[Tensor, Tensor]:
    first, second = sample.halves
    mean = (first + second) / 2
    erased = near_outliers(mean)
    return mean.masked_fill(erased, 0), (first - mean).masked_fill_(erased, 0)


def recipe_for(plan: Plan) -> Recipe:
    return Paper(plan) if plan.card.recipe == "paper" else Tuned(plan)
