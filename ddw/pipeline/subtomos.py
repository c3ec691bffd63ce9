"""The subtomograms of a run: those of the project's earlier fit, or new ones."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ddw.distributed.world import World
from ddw.errors import InputError
from ddw.events import note
from ddw.pipeline.config import halves_options
from ddw.pipeline.earlier import FIT_OPTIONS, EarlierRun, announce
from ddw.preparing.masks import candidates_in_specimen
from ddw.preparing.stage import OtherSubtomos, candidates_in, cut_subtomos
from ddw.project.layout import Project
from ddw.project.run_record import RunRecord
from ddw.recipes.registry import recipe_named
from ddw.settings.config import checked
from ddw.settings.stages import Cutting
from ddw.settings.workflows import RunSettings
from ddw.storage.atomic import check_space
from ddw.subtomos.folder import SubtomoFolder
from ddw.surveying.inventory import Entry, Inventory
from ddw.surveying.proposal import disk_bytes, spread_evenly, subtomo_options


@dataclass(frozen=True)
class Preparation:
    settings: RunSettings
    project: Project
    inventory: Inventory
    earlier: EarlierRun | None
    world: World

    def prepared(self) -> RunRecord:
        """The record of the fit that the project's subtomograms are now there for."""
        record = (self.earlier and self._kept(self.earlier)) or self._new()
        self.world.on_rank_zero(lambda: record.write(self.project.run_record))
        return record

    def _kept(self, earlier: EarlierRun) -> RunRecord | None:
        settings, record = self.settings, earlier.record
        if not (changes := earlier.changed_options(settings)):
            self.inventory.measure(list(filter(None, self._fitted(earlier))), self.world)
            changes = earlier.changed_facts(self._fitted(earlier), settings)
        if changes:
            if earlier.has_fit:
                announce(changes)
            return None
        present = list(filter(None, self._fitted(earlier)))
        whole = len(present) == len(earlier.origins)
        if whole:
            present = [
                replace(entry, tomogram=replace(entry.tomogram, stated_wedge=origin.wedge))
                for entry, origin in zip(present, earlier.origins, strict=True)
            ]
            record = record.model_copy(update={"halves": halves_options(present)})
        if earlier.has_subtomos:
            return record
        if whole and all(origin.digests for origin in earlier.origins):
            return self._cut(present, record)
        earlier.require_leave(settings, "The subtomograms of the last fit are gone")
        return None

    def _new(self) -> RunRecord:
        settings, earlier, fitted = self.settings, self.earlier, self._chosen()
        on_gpu = self.world.device.type == "cuda" or (earlier and earlier.record.device == "cuda")
        recipe = recipe_named(settings.recipe)
        defaults = recipe.defaults["cuda" if on_gpu else "cpu"]
        cutting = subtomo_options(fitted, defaults, settings.subtomo_size)
        choices = ", ".join(f"{name} {value}" for name, value in cutting.items())
        note(f"Fitting on {', '.join(entry.name for entry in fitted)}, with {choices}.")
        if not earlier:
            needed = disk_bytes(fitted, [], cutting)
            self.world.on_rank_zero(
                lambda: check_space(self.project.root, needed, "the subtomograms and masks")
            )
        record = RunRecord(
            device="cuda" if on_gpu else "cpu",
            fit_on=settings.fit_on,
            halves=halves_options(fitted),
            cutting=cutting | settings.model_dump(include={"seed"}, exclude_defaults=True),
            fitting=({} if settings.init_from else {"recipe": recipe.name})
            | settings.model_dump(include=FIT_OPTIONS, exclude_defaults=True),
            masks=[f"{entry.name}.mrc" for entry in fitted] if settings.mask else [],
        )
        return self._cut(fitted, record)

    def _cut(self, fitted: Sequence[Entry], record: RunRecord) -> RunRecord:
        project, world = self.project, self.world
        cutting = checked(Cutting, record.cutting | {"project_dir": project.root})
        if record.masks:
            world.require_shared(project.root, "--project-dir")
            found = world.map_partitioned(
                list(zip(fitted, record.masks, strict=True)),
                lambda one: candidates_in_specimen(
                    one[0].tomogram, project.masks / one[1], cutting
                ),
            )
        else:
            found = [candidates_in(entry.tomogram, None, cutting) for entry in fitted]
        try:
            cut_subtomos(found, cutting, world)
        except (OtherSubtomos, InputError) as error:
            if self.earlier:
                cut_subtomos(found, cutting.model_copy(update={"overwrite": True}), world)
            elif isinstance(error, OtherSubtomos):
                raise InputError(
                    f"{project.root} holds subtomograms that `ddw run` did not make. "
                    "Choose another --project-dir."
                ) from None
            else:
                raise
        manifest = world.on_rank_zero(lambda: SubtomoFolder.open(project.subtomos).manifest)
        assert manifest is not None
        update = {
            "fitted": [origin.files[0] for origin in manifest.tomograms],
            "origins": [origin.model_dump() for origin in manifest.tomograms],
        }
        return record.model_copy(update=update)

    def _fitted(self, earlier: EarlierRun) -> list[Entry | None]:
        return earlier.entries_in(self.inventory.entries)

    def _chosen(self) -> list[Entry]:
        """Those that the earlier run fitted on if all are there, or else some that can be read."""
        earlier, inventory, count = self.earlier, self.inventory, self.settings.fit_on
        while True:
            again = self._fitted(earlier) if earlier and earlier.record.fit_on == count else []
            chosen = [entry for entry in again if entry and entry.tomogram.wedge]
            if not chosen or len(chosen) < len(again):
                chosen = spread_evenly(inventory.entries, count)
            if not chosen:
                raise InputError(
                    f"The data of {inventory.entries[0].name} shows no single missing wedge: it "
                    "may be dual-axis, or filled already. If it has one, give --tilt-range."
                )
            if len(sound := inventory.measure(chosen, self.world)) == len(chosen):
                return sound
