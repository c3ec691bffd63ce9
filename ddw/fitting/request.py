"""What a fit-model command asks for, so that --resume can find the fit that answers it."""

import hashlib
import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ddw.checkpoints.checkpoint import Checkpoint
from ddw.checkpoints.plan import Plan
from ddw.checkpoints.state import SavedFit
from ddw.checkpoints.versions import FitRecord
from ddw.distributed.world import World
from ddw.errors import SettingsError
from ddw.fitting.planning import Planner
from ddw.models.registry import MODELS
from ddw.physics.wedge import Wedge
from ddw.recipes.registry import asked_recipe, recipe_named
from ddw.settings.groups import Computing, Folders, Wedges
from ddw.settings.stages import FitSettings
from ddw.subtomos.folder import SubtomoFolder

_NO_EFFECT_ON_MODEL = {
    *Computing.model_fields,
    *Folders.model_fields,
    *Wedges.model_fields,
    *("subtomo_dir", "logdir", "logger", "resume", "batch_size", "recipe"),
    *("save_n_models_with_lowest_fitting_loss", "save_n_models_with_lowest_val_loss"),
}
_CHOSEN_BY_THE_FIT = {"width", "seed", "subtomo_size", "prior"}


@dataclass(frozen=True)
class Request:
    settings: FitSettings
    folder: SubtomoFolder
    wedges: Sequence[Wedge]
    world: World
    start: Checkpoint | None

    def planner(self, recipe: str | None = None) -> Planner:
        settings = self.settings.model_copy(update={"recipe": recipe}) if recipe else self.settings
        return Planner(settings, self.folder, self.wedges, self.world, self.start)

    def digest(self, recipe: str) -> str:
        """Equal for two commands that ask for the same fit by this recipe."""
        options = self.settings.model_dump(
            mode="json", exclude=_NO_EFFECT_ON_MODEL, exclude_defaults=True
        )
        named = options.keys() & {"init_from", "resume_from_checkpoint"}
        options |= dict.fromkeys(named, self.start and self.start.digest)
        facts = [options, recipe, self.folder.identity, [wedge.limits for wedge in self.wedges]]
        return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:16]

    def is_answered_by(self, record: FitRecord) -> bool:
        """A command that names no recipe goes on with any, since the default may have changed."""
        asked, batch = asked_recipe(self.settings), self.settings.batch_size
        same_batch = (
            batch == record.batch_size or (batch or 0) * self.world.size == record.global_batch
        )
        return same_batch and record.request in map(self.digest, [asked] if asked else MODELS)

    def ways_to_leave_out(self) -> Iterator[tuple[str, ...]]:
        """Each set of the given options that a fit would choose by itself."""
        given = sorted(self.settings.model_dump(include=_CHOSEN_BY_THE_FIT, exclude_none=True))
        for count in range(1, len(given) + 1):
            yield from itertools.combinations(given, count)

    def without(self, names: Sequence[str]) -> "Request":
        return replace(self, settings=self.settings.model_copy(update=dict.fromkeys(names)))

    def agrees(self, plan: Plan, names: Sequence[str]) -> bool:
        """Whether these options have the values that the plan has."""
        return all(plan.choices.get(name) == getattr(self.settings, name) for name in names)

    def record_of(self, saved: SavedFit) -> FitRecord:
        """The fit.json of a saved fit. One that does not hold its request is known by its plan."""
        plan = saved.plan
        own = self.digest(plan.card.recipe) if self._would_plan(saved) else ""
        return FitRecord(
            request=saved.request or own,
            batch_size=plan.batch_size,
            global_batch=plan.global_batch,
            subtomo_dir=str(self.folder.root.absolute()),
        )

    def _would_plan(self, saved: SavedFit) -> bool:
        theirs = saved.plan
        if saved.request or saved.subtomos != self.folder.identity:
            return False
        try:
            ours = self.planner(theirs.card.recipe).plan()
        except SettingsError:
            return False
        # The network's defaults are not compared, since they differ between releases.
        compared = {"max_steps", "time_limit", "every", "adam"}
        asked = recipe_named(theirs.card.recipe).asked_network(self.settings)
        return (
            ours.model_dump(mode="json", include=compared)
            == theirs.model_dump(mode="json", include=compared)
            and (ours.card.subtomo_size, ours.card.wedge)
            == (theirs.card.subtomo_size, theirs.card.wedge)
            and asked.items() <= theirs.card.network.items()
            and self.settings.seed in (None, theirs.seed)
        )
