"""Every choice of a fit, made once, agreed between the ranks and kept in its checkpoints."""

from typing import Any, Literal

from pydantic import Field

from ddw.models.model import ModelCard
from ddw.recipes.constants import Constants
from ddw.storage.versioned import Stored

MAX_MEASURED_SUBTOMOS = 256  # for validation and statistics, so that their cost has a bound

Task = Literal["validation", "update", "checkpoint"]


class Plan(Stored):
    """The fit ends at the first of `max_steps` and `time_limit`."""

    card: ModelCard
    seed: int
    batch_size: int | None  # on each device, as it was asked for
    global_batch: int
    max_steps: int | None
    time_limit: float | None
    every: dict[Task, int | None]  # epochs between the runs of a task; None: spaced by steps
    adam: dict[str, Any]
    constants: Constants | None = None  # None: today's, or the paper recipe
    had_a_start: bool = False  # whether it began with the weights of --init-from
    validated_subtomos: int = Field(MAX_MEASURED_SUBTOMOS, alias="validated_cubes")  # at most
    # Fitting subtomograms in each generation; None: all.
    filled_subtomos: int | None = Field(None, alias="filled_cubes")

    @property
    def choices(self) -> dict[str, Any]:
        """Its own values, its card's and its network's. Many are named like their options."""
        return self.model_dump() | self.card.model_dump() | self.card.network
