"""What a fit-model command asks for."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ddw.checkpoints.checkpoint import Checkpoint
from ddw.checkpoints.plan import Plan
from ddw.checkpoints.request import FitRequest
from ddw.distributed.world import World
from ddw.fitting.planning import Planner
from ddw.physics.wedge import Wedge
from ddw.recipes.registry import asked_recipe
from ddw.settings.groups import Computing, Folders, Wedges
from ddw.settings.stages import FitSettings
from ddw.subtomos.folder import SubtomoFolder
from ddw.tomograms.record import MadeFrom

_NO_EFFECT_ON_MODEL = {
    *Computing.model_fields,
    *Folders.model_fields,
    *Wedges.model_fields,
    *("subtomo_dir", "logdir", "logger", "resume"),
    *("save_n_models_with_lowest_fitting_loss", "save_n_models_with_lowest_val_loss"),
}
_CHOSEN_BY_THE_FIT = ("recipe", "width", "seed", "subtomo_size", "prior", "global_batch")


@dataclass(frozen=True)
class Request:
    settings: FitSettings
    folder: SubtomoFolder
    wedges: Sequence[Wedge]
    world: World
    start: Checkpoint | None

    def planner(self) -> Planner:
        return Planner(self.settings, self.folder, self.wedges, self.world, self.start)

    def stored(self, plan: Plan) -> FitRequest:
        """The recipe counts as chosen: a command that names none goes on with any."""
        given = {name: value for name, value in self._given().items() if name != "recipe"}
        chosen = {name: plan.choices.get(name) for name in _CHOSEN_BY_THE_FIT if name not in given}
        return FitRequest(given=given, chosen=chosen)

    def differences(self, earlier: FitRequest) -> list[str]:
        """Other ranks may share the same global batch."""
        given, before = self._given(), earlier.made_from
        if given.get("batch_size", 0) * self.world.size == before.get("global_batch"):
            given["batch_size"] = before.get("batch_size")
        return earlier.differences(given)

    def _given(self) -> MadeFrom:
        settings, limits = self.settings, dict.fromkeys(wedge.limits for wedge in self.wedges)
        given = {"subtomograms": self.folder.identity, "tilts": [list(pair) for pair in limits]}
        options = settings.model_dump(mode="json", exclude=_NO_EFFECT_ON_MODEL, exclude_none=True)
        logs = Path(settings.logs_folder).resolve()
        for name, value in (options | {"recipe": asked_recipe(settings)}).items():
            if isinstance(value, dict):
                given |= {f"{name}.{key}": entry for key, entry in value.items()}
            elif name in ("init_from", "resume_from_checkpoint") and self.start:
                # The project that the new fit joins will come to stand for that fit.
                own = logs.is_relative_to(Path(f"{value}").resolve())
                given[name] = "this project" if own else self.start.digest
            elif value is not None:
                given[name] = value
        return given
