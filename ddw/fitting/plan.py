"""Every choice of a fit, made once, agreed between the ranks and kept in its checkpoints."""

from typing import Any, Literal

from pydantic import BaseModel

from ddw.inference.model import ModelCard

MAX_MEASURED_CUBES = 256  # for validation and statistics, so that their cost has a bound

Chore = Literal["validation", "update", "checkpoint"]


class Plan(BaseModel, frozen=True):
    """The fit ends at the first of `max_steps` and `time_limit`."""

    card: ModelCard
    seed: int
    batch_size: int | None  # on each device, as it was asked for
    global_batch: int
    max_steps: int | None
    time_limit: float | None
    every: dict[Chore, int | None]  # epochs between chores; None: spaced by steps
    adam: dict[str, Any]
    validated_cubes: int = MAX_MEASURED_CUBES  # at most
    filled_cubes: int | None = None  # fitting cubes in each generation; None: all

    @property
    def subtomo_size(self) -> int:
        assert self.card.subtomo_size is not None
        return self.card.subtomo_size
