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


def cubes_per_update(samples: float, growth: float) -> int:
    """What a fit can afford to fill, if a stored cube has `growth` times the voxels of a sample."""
    updates, share = _SPACING["update"]
    return int(share * samples / updates / (growth * _FORWARD_COST))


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
        """The global batches left in the epoch, from the cubes of the present generation."""
        seed, epoch, size = self.plan.seed, state.epoch, self.plan.global_batch
        order = np.random.default_rng([seed, 0, epoch]).permutation(self.epoch_size).tolist()
        cubes = self._fitting_cubes(state.generation)
        for first in range(state.position, self.epoch_size, size):
            turns = order[first : first + size]
            yield [Draw(cubes[turn % len(cubes)], (seed, 1, epoch, turn)) for turn in turns]

    def fixed_draws(self, split: Split, at_most: int = MAX_MEASURED_CUBES) -> list[Draw]:
        """Cubes that get the same rotation every time."""
        return [
            Draw(cube, (self.plan.seed, 2, cube.number))
            for cube in self.folder.cubes(split, at_most)
        ]

    def cubes_to_fill(self, generation: int) -> list[Cube]:
        return self._fitting_cubes(generation) + self.folder.cubes("val", self.plan.validated_cubes)

    def _fitting_cubes(self, generation: int) -> list[Cube]:
        """Where a generation holds only some, they take turns in a fixed, shuffled order."""
        count = self.plan.filled_cubes
        if not (count and generation):
            return self.folder.cubes("fitting")
        order = np.random.default_rng([self.plan.seed, 3]).permutation(self.epoch_size)
        turns = np.arange((generation - 1) * count, generation * count)
        return [Cube("fitting", number) for number in order.take(turns, mode="wrap").tolist()]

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
        """At the end of the epoch that `state` is in; but see `update_interrupts`."""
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
        slack = 1.0 if chore == "update" else 0.9  # the others can only come as an epoch ends
        return progress - last >= slack * gap and progress <= 1 - gap / 2

    def update_interrupts(self, state: State) -> bool:
        """An update that is spaced by steps does not wait for the epoch's end."""
        within = self.plan.every["update"] is None and state.position < self.epoch_size
        return within and self.due("update", state)

    def _cost(self, chore: Chore) -> float:
        """In fitting samples."""
        validated = min(self.folder.counts["val"], self.plan.validated_cubes)
        if chore == "update":
            growth = (self.folder.edge / self.plan.subtomo_size) ** 3
            filled = (self.plan.filled_cubes or self.epoch_size) + validated
            return filled * growth * _FORWARD_COST
        return validated * 2 * _FORWARD_COST if chore == "validation" else 0.0
