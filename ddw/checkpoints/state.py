"""Where a fit stands. All ranks hold the same state, so all decide alike."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field
from torch import Tensor

from ddw.checkpoints.plan import Plan, Task
from ddw.checkpoints.request import FitRequest
from ddw.storage.versioned import Stored

Row = dict[str, int | float]  # of metrics.csv


class FitState(BaseModel):
    epoch: int = 0
    position: int = 0  # subtomograms of this epoch that are done
    step: int = 0
    samples: int = 0
    seconds: float = 0.0  # by rank 0's clock, across resumes
    validation_seconds: float = 0.0
    closing_seconds: float = 0.0  # what to keep back for the last step, validation and checkpoint
    loss_sum: float = 0.0
    generation: int = 0
    finished: bool = False
    last_done: dict[Task, float] = {}  # the progress at which each task last ran
    checkpoints_due: list[str] = []  # the files that this very state belongs in
    history: list[Row] = []
    calibration: list[list[float]] = []  # for each tomogram, the mean of `Recipe.measure`


class SavedFit(Stored):
    """What a checkpoint holds of its fit, besides the model and the optimizers."""

    model_config = ConfigDict(arbitrary_types_allowed=True)

    plan: Plan
    state: FitState
    subtomos: str = Field(alias="cubes")  # the identity of their folder
    filling_weights: dict[str, Tensor] | None = None  # those that made the current generation
    scaler: dict[str, Any] = Field(default_factory=dict)  # for float16
    request: FitRequest | None = None  # as in fit.json

    def as_stored(self) -> dict[str, Any]:
        return self.model_dump() | {"plan": self.plan.model_dump(mode="json")}
