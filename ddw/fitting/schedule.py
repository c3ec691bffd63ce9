"""Where a fit stands, and what is due. All ranks hold the same state, so all decide alike."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from pydantic import BaseModel

from ddw.fitting.plan import MAX_MEASURED_CUBES, Chore, Plan
from ddw.subtomos.folder import Cube, CubeFolder
from ddw.subtomos.manifest import Split

# When spaced by steps: at most this many times, and this share of the fit.
_SPACING: dict[Chore, tuple[int, float]] = {
    "update": (10, 0.14),
    "validation": (20, 0.03),
    "checkpoint": (3, math.inf),
}
_FORWARD_COST = 0.3  # of a pass without gradients, as a share of a fitting step's


class State(BaseModel):
    epoch: int = 0
    position: int = 0  # cubes of this epoch that are done
    step: int = 0
    samples: int = 0
    seconds: float = 0.0  # by rank 0's clock, across resumes
    validation_seconds: float = 0.0
    closing_seconds: float = 0.0  # what to keep back for the last step, validation and checkpoint
    loss_sum: float = 0.0
    generation: int = 0
    finished: bool = False
    last_done: dict[Chore, float] = {}  # the progress at which each chore last ran
    checkpoints_due: list[str] = []  # the files that this very state belongs in
    history: list[dict[str, int | float]] = []


@dataclass(frozen=True)
class Draw:
    """A cube, and the entropy of all that is random about its use."""

    cube: Cube
    entropy: tuple[int, ...]

    def generator(self) -> np.random.Generator:
        return np.random.default_rng(self.entropy)


@dataclass(frozen=True)
class Schedule:
    plan: Plan
    folder: CubeFolder

    @property
    def epoch_size(self) -> int:
        return self.folder.counts["fitting"]

    def batches(self, state: State) -> Iterator[list[Draw]]:
        """The global batches left in the epoch. They depend on the seed and the epoch alone."""
        seed, epoch, size = self.plan.seed, state.epoch, self.plan.global_batch
        order = np.random.default_rng([seed, 0, epoch]).permutation(self.epoch_size).tolist()
        for first in range(state.position, self.epoch_size, size):
            numbers = order[first : first + size]
            yield [Draw(Cube("fitting", number), (seed, 1, epoch, number)) for number in numbers]

    def fixed_draws(self, split: Split, at_most: int = MAX_MEASURED_CUBES) -> list[Draw]:
        """Cubes that get the same rotation every time."""
        return [
            Draw(cube, (self.plan.seed, 2, cube.number))
            for cube in self.folder.cubes(split, at_most)
        ]

    def cubes_in_use(self) -> list[Cube]:
        return self.folder.cubes("fitting") + self.folder.cubes("val", self.plan.validated_cubes)

    def periodic_checkpoints(self) -> int:
        """How many the fit will write, as far as that is known beforehand."""
        every, steps = self.plan.every["checkpoint"], self.plan.max_steps
        if every and steps and not self.plan.time_limit:
            return 1 + steps // math.ceil(self.epoch_size / self.plan.global_batch) // every
        return 1 + _SPACING["checkpoint"][0]

    def progress(self, state: State) -> float:
        by_steps = state.step / self.plan.max_steps if self.plan.max_steps else 0.0
        if self.plan.time_limit is None:
            return by_steps
        usable = max(self.plan.time_limit - state.closing_seconds, 1e-3)
        return max(by_steps, state.seconds / usable if state.step else 0.0)

    def due(self, chore: Chore, state: State) -> bool:
        """At the end of the epoch that `state` is in."""
        progress, every = self.progress(state), self.plan.every[chore]
        if progress >= 1 and chore != "update":
            return True
        cost = self._cost(chore) * progress / max(state.samples, 1)  # as a share of the fit
        if chore == "update" and self.plan.time_limit and progress + 2 * cost > 1:
            return False
        if every is not None:
            return (state.epoch + 1) % every == 0
        most, share = _SPACING[chore]
        count = min(most, int(min(share / max(cost, 1e-9), most)))
        gap, last = 1 / (count + 1), state.last_done.get(chore, 0.0)
        return progress - last >= 0.9 * gap and progress <= 1 - gap / 2

    def _cost(self, chore: Chore) -> float:
        """In fitting samples."""
        validated = min(self.folder.counts["val"], self.plan.validated_cubes)
        if chore == "update":
            growth = (self.folder.edge / self.plan.subtomo_size) ** 3
            return (self.epoch_size + validated) * growth * _FORWARD_COST
        return validated * 2 * _FORWARD_COST if chore == "validation" else 0.0
