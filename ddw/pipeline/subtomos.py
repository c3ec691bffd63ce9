"""The subtomograms of a run: those of the project's earlier fit, or new ones."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from ddw.distributed.world import World
from ddw.errors import InputError
from ddw.events import note, warn
from ddw.layout import Project
from ddw.pipeline.changes import Comparison, listed, stated_options
from ddw.pipeline.config import halves_options
from ddw.pipeline.earlier import FIT_OPTIONS, EarlierRun, within
from ddw.pipeline.selection import eligible, own_masks
from ddw.preparing.masks import candidates_in_specimen, mask_digest
from ddw.preparing.stage import (
    Candidates,
    NoSubtomosLeft,
    OtherSubtomos,
    candidates_in,
    cut_again,
    cut_subtomos,
)
from ddw.project.run_record import Options, RunRecord
from ddw.recipes.registry import recipe_named
from ddw.settings.config import checked
from ddw.settings.stages import Cutting
from ddw.settings.workflows import RunSettings
from ddw.storage.atomic import check_space
from ddw.storage.remote import absolute
from ddw.storage.versioned import DamagedFile
from ddw.subtomos.folder import SubtomoFolder, SubtomoId
from ddw.subtomos.manifest import SPLITS
from ddw.surveying.inventory import Entry, Inventory
from ddw.surveying.proposal import disk_bytes, spread_evenly, subtomo_options
from ddw.volumes.source import open_source

_FEW_SUBTOMOS = 6


@dataclass(frozen=True)
class Prepared:
    record: RunRecord
    final: str | None = None  # the last checkpoint, if nothing is left for fit-model to do


@dataclass(frozen=True)
class Preparation:
    settings: RunSettings
    project: Project
    inventory: Inventory
    earlier: EarlierRun | None
    world: World

    def prepared(self) -> Prepared:
        """The record of the fit that the project's subtomograms are now there for."""
        settings, project, earlier = self.settings, self.project, self.earlier
        compared = None
        if earlier:
            compared = Comparison(earlier, settings, project, self.inventory, self.world)
        prepared = (compared and self._kept(compared)) or Prepared(self._new(compared))
        update = {
            "stated": prepared.record.stated | stated_options(settings),
            "logdir": settings.logdir and within(project.root, settings.logdir),
        }
        record = prepared.record.model_copy(update=update)
        self.world.on_rank_zero(lambda: record.write(project.run_record))
        return replace(prepared, record=record)

    def _kept(self, compared: Comparison) -> Prepared | None:
        earlier = compared.earlier
        if changes := compared.changes():
            if earlier.fit:
                note(
                    f"A new fit starts, for a change in {listed(changes)}. The earlier fit stays "
                    f"in {self.settings.logs_folder}/{earlier.fit.version}."
                )
            return None
        if earlier.has_subtomos and not earlier.final and not self._are_whole():
            earlier = replace(earlier, has_subtomos=False)
        record, has_subtomos = earlier.record, earlier.has_subtomos
        if earlier.manifest and all(compared.fitted):
            record = self._followed(earlier, list(filter(None, compared.fitted)))
            has_subtomos = True
        if not (has_subtomos or earlier.final):
            compared.require_leave("The subtomograms of the unfinished fit are damaged or gone")
            return None
        for file, entry in zip(record.fitted, compared.fitted, strict=False):
            if entry is None and self.world.is_rank_zero:
                warn(f"The project's fit used {file}, which is absent now. The fit is kept.")
        if earlier.manifest is None and self.world.is_rank_zero:
            warn(
                f"{self.project.subtomos} is gone, so ddw cannot tell whether the tomograms have "
                "changed since the fit. The fit is kept."
            )
        needs_mending = has_subtomos and not (earlier.fit and earlier.fit.has_record)
        return Prepared(record, None if needs_mending else earlier.final)

    def _are_whole(self) -> bool:
        folder = self.world.on_rank_zero(lambda: SubtomoFolder.open(self.project.subtomos))

        def is_whole(subtomo: SubtomoId) -> bool:
            with suppress(InputError):
                return all(len(folder.read(subtomo, half)) for half in (0, 1))
            return False

        subtomos = [subtomo for split in SPLITS for subtomo in folder.subtomos(split)]
        return all(self.world.map_partitioned(subtomos, is_whole))

    def _followed(self, earlier: EarlierRun, present: Sequence[Entry]) -> RunRecord:
        """The record, with the places where its tomograms are now. Lost subtomograms come back."""
        assert earlier.manifest is not None
        origins, entries = [], []
        for origin, entry in zip(earlier.manifest.tomograms, present, strict=True):
            tomogram = replace(entry.tomogram, stated_wedge=origin.wedge)
            files, digests = list(map(absolute, tomogram.files)), list(tomogram.statistics.digests)
            origins.append(origin.model_copy(update={"files": files, "digests": digests}))
            entries.append(replace(entry, tomogram=tomogram))
        manifest = earlier.manifest.model_copy(update={"tomograms": origins})
        if not earlier.has_subtomos:
            tomograms = [entry.tomogram for entry in entries]
            cut_again(tomograms, manifest, self.project.subtomos, self.world)
        update = {
            "fitted": [origin.files[0] for origin in origins],
            "halves": halves_options(entries),
            "manifest": manifest.model_dump(),
        }
        return earlier.record.model_copy(update=update)

    def _new(self, compared: Comparison | None) -> RunRecord:
        settings, earlier, fitted = self.settings, self.earlier, self._chosen(compared)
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
        cutting |= settings.model_dump(include={"seed"}, exclude_defaults=True)
        return RunRecord(
            device="cuda" if on_gpu else "cpu",
            fit_on=settings.fit_on,
            halves=halves_options(fitted),
            cutting=cutting,
            fitting=({} if settings.init_from else {"recipe": recipe.name})
            | settings.model_dump(include=FIT_OPTIONS, exclude_defaults=True),
            **self._cut(fitted, checked(Cutting, cutting | {"project_dir": self.project.root})),
        )

    def _cut(self, fitted: Sequence[Entry], cutting: Cutting) -> Options:
        """Returns what the record holds of the subtomograms and the masks."""
        project, world = self.project, self.world
        if self.settings.mask:
            world.require_shared(project.root, "--project-dir")
            masked = world.map_partitioned(fitted, lambda entry: self._masked(entry, cutting))
            found = [candidates for candidates, _, _ in masked]
        else:
            masked, found = [], [candidates_in(entry.tomogram, None, cutting) for entry in fitted]
        found = [one.validated_on_specimen(cutting.stored_edge) for one in found]
        try:
            cut_subtomos(found, cutting, world)
        except NoSubtomosLeft:
            larger = ", or give larger masks" if self.settings.mask_files else ""
            raise InputError(
                f"No subtomogram is left for fitting. Lower --subtomo-size{larger}."
            ) from None
        except (OtherSubtomos, InputError) as error:
            if self.earlier:
                cut_subtomos(found, cutting.model_copy(update={"overwrite": True}), world)
            elif isinstance(error, OtherSubtomos | DamagedFile):
                raise InputError(
                    f"{project.root} holds subtomograms that `ddw run` did not make. "
                    "Choose another --project-dir."
                ) from None
            else:
                raise
        manifest = world.on_rank_zero(lambda: SubtomoFolder.open(project.subtomos).manifest)
        assert manifest is not None
        if (count := len(manifest.subtomos["fitting"])) < _FEW_SUBTOMOS and world.is_rank_zero:
            warn(
                f"Only {count} subtomogram(s) are left for fitting, so the model may learn them by "
                "heart. Fit on more or larger tomograms, or lower --subtomo-size."
            )
        return {
            "fitted": [absolute(entry.tomogram.name) for entry in fitted],
            "manifest": manifest.model_dump(),
            "masks": [within(project.masks, file) for _, file, _ in masked],
            "mask_digests": [digest for _, _, digest in masked],
        }

    def _masked(self, entry: Entry, cutting: Cutting) -> tuple[Candidates, str, str]:
        """With the mask's file and its digest."""
        own = own_masks(self.inventory.entries, self.settings.mask_files).get(entry.name)
        if own is None:
            path = self.project.masks / f"{entry.name}.mrc"
            found = candidates_in_specimen(entry.tomogram, path, cutting)
            return found, str(path), mask_digest(open_source(path))
        mask = open_source(own, self.settings.staging_dir)
        found = candidates_in(entry.tomogram, mask, cutting)
        if not len(found.corners):
            raise InputError(
                f"{own} marks too little of {entry.name} for one subtomogram of "
                f"{cutting.stored_edge}³. Mark more of it with 1, or lower --subtomo-size."
            )
        return found, own, mask_digest(mask)

    def _chosen(self, compared: Comparison | None) -> list[Entry]:
        """Those that the earlier run fitted on if all are there, or else some that can be read."""
        settings, inventory = self.settings, self.inventory
        by_name = settings.fit_only or settings.mask_files
        again: list[str] = []
        if compared and compared.earlier.record.fit_on == settings.fit_on and not by_name:
            again = [entry.name if entry else "" for entry in compared.fitted]
        while True:
            allowed = eligible(inventory, settings)
            usable = {entry.name: entry for entry in allowed if entry.tomogram.wedge}
            if again and set(again) <= usable.keys():
                chosen = [usable[name] for name in dict.fromkeys(again)]
            else:
                count = len(allowed) if settings.fit_only else settings.fit_on
                chosen = spread_evenly(allowed, count)
            if not chosen or (settings.fit_only and len(usable) < len(allowed)):
                name = next(entry.name for entry in allowed if entry.name not in usable)
                raise InputError(
                    f"The data of {name} shows no single missing wedge: it may be dual-axis, or "
                    "filled already. If it has one, give --tilt-range."
                )
            if len(sound := inventory.measure(chosen, self.world)) == len(chosen):
                return sound
