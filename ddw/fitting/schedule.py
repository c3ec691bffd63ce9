"""What a fit reads next, and which tasks are due, from its plan and its state alone."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ddw.checkpoints.checkpoint import Checkpoint
from ddw.checkpoints.plan import MAX_MEASURED_SUBTOMOS, Plan, Task
from ddw.checkpoints.state import FitState
from ddw.errors import SettingsError
from ddw.recipes.registry import recipe_named
from ddw.subtomos.folder import SubtomoFolder, SubtomoId
from ddw.subtomos.manifest import Split

# When spaced by steps: at most this many times, and this share of the fit. The recipe sets the
# share of its updates.
_MOST_RUNS: dict[Task, int] = {"update": 10, "validation": 20, "checkpoint": 3}
_SHARES: dict[Task, float] = {"validation": 0.03, "checkpoint": math.inf}
_FORWARD_COST = 0.3  # of a pass without gradients, as a share of a fitting step's


def subtomos_per_update(samples: float, growth: float, share: float) -> int:
    """What a fit can afford to fill, if a stored one has `growth` times the voxels of a sample."""
    return int(share * samples / _MOST_RUNS["update"] / (growth * _FORWARD_COST))


@dataclass(frozen=True)
class Draw:
    """A subtomogram, and the entropy of all that is random about its use."""

    subtomo: SubtomoId
    entropy: tuple[int, ...]

    def generator(self) -> np.random.Generator:
        return np.random.default_rng(self.entropy)


@dataclass(frozen=True)
class Schedule:
    plan: Plan
    folder: SubtomoFolder

    @property
    def epoch_size(self) -> int:
        return self.folder.counts["fitting"]

    @property
    def epoch_steps(self) -> int:
        return math.ceil(self.epoch_size / self.plan.global_batch)

    def carried_over(self, checkpoint: Checkpoint) -> FitState:
        """Another fit's state, as the start of this one."""
        theirs, own = checkpoint.fit, (self.folder.identity, self.plan.global_batch)
        state = theirs.state.model_copy(deep=True) if theirs else FitState(epoch=checkpoint.epoch)
        if not theirs or (theirs.subtomos, theirs.plan.global_batch) != own:
            # Its epochs may have had another number of steps, so those are counted anew.
            state.position, state.loss_sum, state.calibration = 0, 0.0, []
            state.step = state.epoch * self.epoch_steps
            state.samples = state.epoch * self.epoch_size
        state.finished, state.checkpoints_due = False, []
        state.last_done = dict.fromkeys(state.last_done, self.progress(state))
        if self.progress(state) >= 1 and not state.position:
            raise SettingsError(
                f"That checkpoint has {state.epoch} epochs and {state.seconds:.0f} s behind it. "
                "Raise --num-epochs or --time-limit, or start from it with --init-from."
            )
        return state

    def batches(self, state: FitState) -> Iterator[list[Draw]]:
        """The global batches left in the epoch, from the subtomograms of the present generation."""
        seed, epoch, size = self.plan.seed, state.epoch, self.plan.global_batch
        order = np.random.default_rng([seed, 0, epoch]).permutation(self.epoch_size).tolist()
        subtomos = self._fitting_subtomos(state.generation)
        for first in range(state.position, self.epoch_size, size):
            turns = order[first : first + size]
            yield [Draw(subtomos[turn % len(subtomos)], (seed, 1, epoch, turn)) for turn in turns]

    def fixed_draws(self, split: Split, at_most: int = MAX_MEASURED_SUBTOMOS) -> list[Draw]:
        """Subtomograms that get the same rotation every time."""
        return [
            Draw(subtomo, (self.plan.seed, 2, subtomo.number))
            for subtomo in self.folder.subtomos(split, at_most)
        ]

    def subtomos_to_fill(self, generation: int) -> list[SubtomoId]:
        return self._fitting_subtomos(generation) + self.folder.subtomos(
            "val", self.plan.validated_subtomos
        )

    def _fitting_subtomos(self, generation: int) -> list[SubtomoId]:
        """Where a generation holds only some, they take turns in a fixed, shuffled order."""
        count = self.plan.filled_subtomos
        if not (count and generation):
            return self.folder.subtomos("fitting")
        order = np.random.default_rng([self.plan.seed, 3]).permutation(self.epoch_size)
        turns = np.arange((generation - 1) * count, generation * count)
        return [SubtomoId("fitting", number) for number in order.take(turns, mode="wrap").tolist()]

    def periodic_checkpoints(self) -> int:
        """How many the fit will write, as far as that is known beforehand."""
        every, steps = self.plan.every["checkpoint"], self.plan.max_steps
        if every and steps and not self.plan.time_limit:
            return 1 + steps // self.epoch_steps // every
        return 1 + _MOST_RUNS["checkpoint"]

    def progress(self, state: FitState) -> float:
        by_steps = state.step / self.plan.max_steps if self.plan.max_steps else 0.0
        if self.plan.time_limit is None:
            return by_steps
        usable = max(self.plan.time_limit - state.closing_seconds, 1e-3)
        return max(by_steps, state.seconds / usable if state.step else 0.0)

    def due(self, task: Task, state: FitState) -> bool:
        """At the end of the epoch that `state` is in; but see `update_interrupts`."""
        progress, every = self.progress(state), self.plan.every[task]
        if progress >= 1 and task != "update":
            return True
        cost = self._cost(task) * progress / max(state.samples, 1)  # as a share of the fit
        if task == "update" and self.plan.time_limit and progress + 2 * cost > 1:
            return False
        if every is not None:
            return (state.epoch + 1) % every == 0
        most = _MOST_RUNS[task]
        share = _SHARES.get(task, recipe_named(self.plan.card.recipe).update_share)
        count = min(most, int(min(share / max(cost, 1e-9), most)))
        gap, last = 1 / (count + 1), state.last_done.get(task, 0.0)
        slack = 1.0 if task == "update" else 0.9  # the others can only come as an epoch ends
        return progress - last >= slack * gap and progress <= 1 - gap / 2

    def update_interrupts(self, state: FitState) -> bool:
        """An update that is spaced by steps does not wait for the epoch's end."""
        within = self.plan.every["update"] is None and state.position < self.epoch_size
        return within and self.due("update", state)

    def _cost(self, task: Task) -> float:
        """In fitting samples."""
        validated = min(self.folder.counts["val"], self.plan.validated_subtomos)
        if task == "update":
            growth = (self.folder.edge / (self.plan.card.subtomo_size or self.folder.edge)) ** 3
            filled = (self.plan.filled_subtomos or self.epoch_size) + validated
            return filled * growth * _FORWARD_COST
        return validated * 2 * _FORWARD_COST if task == "validation" else 0.0
