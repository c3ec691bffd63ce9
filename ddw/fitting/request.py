"""What a fit-model command asks for, and how that differs from an earlier fit's request."""

from pathlib import Path

from ddw.checkpoints.plan import Plan
from ddw.checkpoints.request import FitRequest
from ddw.fitting.planning import Planner
from ddw.recipes.registry import asked_recipe
from ddw.settings.groups import Computing, Folders, Wedges
from ddw.tomograms.record import MadeFrom

_NO_EFFECT_ON_MODEL = {
    *Computing.model_fields,
    *Folders.model_fields,
    *Wedges.model_fields,
    *("subtomo_dir", "logdir", "logger", "resume"),
    *("save_n_models_with_lowest_fitting_loss", "save_n_models_with_lowest_val_loss"),
}
_CHOSEN_BY_THE_FIT = ("recipe", "width", "seed", "subtomo_size", "prior", "global_batch")


def request_of(asked: Planner, plan: Plan) -> FitRequest:
    """The recipe counts as chosen: a command that names none goes on with any."""
    given = {name: value for name, value in _given(asked).items() if name != "recipe"}
    chosen = {name: plan.choices.get(name) for name in _CHOSEN_BY_THE_FIT if name not in given}
    return FitRequest(given=given, chosen=chosen)


def changes_since(earlier: FitRequest, asked: Planner) -> list[str]:
    """Other ranks may share the same global batch."""
    given, before = _given(asked), earlier.made_from
    if given.get("batch_size", 0) * asked.world.size == before.get("global_batch"):
        given["batch_size"] = before.get("batch_size")
    return earlier.differences(given)


def _given(asked: Planner) -> MadeFrom:
    settings, limits = asked.settings, dict.fromkeys(wedge.limits for wedge in asked.wedges)
    given = {"subtomograms": asked.folder.identity, "tilts": [list(pair) for pair in limits]}
    options = settings.model_dump(mode="json", exclude=_NO_EFFECT_ON_MODEL, exclude_none=True)
    logs = Path(settings.logs_folder).resolve()
    for name, value in (options | {"recipe": asked_recipe(settings)}).items():
        if isinstance(value, dict):
            given |= {f"{name}.{key}": entry for key, entry in value.items()}
        elif name in ("init_from", "resume_from_checkpoint") and asked.start:
            # The project that the new fit joins will come to stand for that fit.
            own = logs.is_relative_to(Path(f"{value}").resolve())
            given[name] = "this project" if own else asked.start.digest
        elif value is not None:
            given[name] = value
    return given
