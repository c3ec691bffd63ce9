"""The subtomograms of a run: those of the project's earlier fit, or new ones."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from ddw.distributed.world import World
from ddw.errors import InputError
from ddw.events import note, warn
from ddw.layout import Project
from ddw.pipeline.changes import FIT_OPTIONS, Comparison, stated_options
from ddw.pipeline.config import halves_options
from ddw.pipeline.earlier import EarlierRun
from ddw.pipeline.selection import chosen_for_fit, own_masks
from ddw.preparing.masks import candidates_in_specimen, mask_digest
from ddw.preparing.stage import Candidates, NoSubtomosLeft, candidates_in, cut_again, cut_subtomos
from ddw.project.run_record import RunRecord
from ddw.recipes.registry import recipe_named
from ddw.settings.stages import Cutting
from ddw.settings.workflows import RunSettings
from ddw.storage.atomic import check_space
from ddw.storage.remote import absolute
from ddw.subtomos.folder import SubtomoFolder, SubtomoId
from ddw.subtomos.manifest import SPLITS
from ddw.subtomos.ownership import holds_subtomos
from ddw.surveying.inventory import Inventory
from ddw.surveying.proposal import disk_bytes, subtomo_options
from ddw.tomograms.tomogram import Tomogram
from ddw.volumes.source import open_source

_FEW_SUBTOMOS = 6


@dataclass(frozen=True)
class Preparation:
    settings: RunSettings
    project: Project
    inventory: Inventory
    earlier: EarlierRun | None
    world: World

    def prepared(self) -> tuple[RunRecord, str | None]:
        """The record of the fit to use, and its last checkpoint if it has ended already."""
        settings, project, earlier = self.settings, self.project, self.earlier
        compared = kept = None
        if earlier:
            compared = Comparison(earlier, settings, project, self.inventory, self.world)
            kept = self._kept(compared)
        record = kept or self._new(compared)
        update = {
            "stated": record.stated | stated_options(settings),
            "logdir": settings.logdir and project.relative(settings.logdir),
        }
        record = record.model_copy(update=update)
        self.world.on_rank_zero(lambda: record.write(project.run_record))
        return record, earlier.final if earlier and kept else None

    def _kept(self, compared: Comparison) -> RunRecord | None:
        """With the places where its tomograms are now. Lost subtomograms come back."""
        earlier, record = compared.earlier, compared.earlier.record
        if not (record.manifest or earlier.fit):
            return None
        if changes := compared.changes():
            for cause in filter(None, (change.refusal for change in changes)):
                compared.refuse_without_refit(cause)
            if earlier.fit:
                note(
                    f"A new fit starts, for a change in {', '.join(c.what for c in changes[:3])}. "
                    f"The earlier fit stays in {earlier.fit}."
                )
            return None
        has_subtomos = self._has_subtomos(earlier)
        if record.manifest and all(compared.fitted):
            fitted = list(zip(record.tomograms, filter(None, compared.fitted), strict=True))
            tomograms = [old.found_again_as(one) for old, one in fitted]
            manifest = record.manifest.model_copy(update={"tomograms": tomograms})
            halves = halves_options([one for _, one in fitted])
            record = record.model_copy(update={"manifest": manifest, "halves": halves})
            if not has_subtomos:
                as_fitted = [replace(one, stated_wedge=old.wedge) for old, one in fitted]
                cut_again(as_fitted, manifest, self.project.subtomos, self.world)
        elif not (has_subtomos or earlier.final):
            compared.refuse_without_refit("The subtomograms of the unfinished fit are gone")
            return None
        if self.world.is_rank_zero:
            for old, one in zip(record.tomograms, compared.fitted, strict=True):
                if one is None:
                    warn(f"The fit used {old.files[0]}, which is absent now, or was written again.")
            if not record.manifest:
                warn(f"{self.project.subtomos} is gone, so a change since the fit would not show.")
        return record

    def _has_subtomos(self, earlier: EarlierRun) -> bool:
        """Those of an unfinished fit are all read, to see that they are whole."""
        try:
            folder = self.world.on_rank_zero(lambda: SubtomoFolder.open(self.project.subtomos))
        except InputError:
            return False
        if not earlier.record.manifest or folder.identity != earlier.record.manifest.identity:
            return False

        def is_whole(subtomo: SubtomoId) -> bool:
            with suppress(InputError):
                return all(len(folder.read(subtomo, half)) for half in (0, 1))
            return False

        subtomos = [] if earlier.final else [one for s in SPLITS for one in folder.subtomos(s)]
        return all(self.world.map_partitioned(subtomos, is_whole))

    def _new(self, compared: Comparison | None) -> RunRecord:
        settings, project, world = self.settings, self.project, self.world
        again = compared and compared.earlier.record.fit_on in (None, settings.fit_on)
        before = compared.fitted if compared and again else []
        fitted = chosen_for_fit(self.inventory, settings, before, world)
        recipe = recipe_named(settings.recipe)
        options = subtomo_options(fitted, recipe.defaults[world.device.type], settings.subtomo_size)
        choices = ", ".join(f"{name} {value}" for name, value in options.items())
        note(f"Fitting on {', '.join(one.short_name for one in fitted)}, with {choices}.")
        if not self.earlier:
            world.on_rank_zero(lambda: self._claim_project(disk_bytes(fitted, [], options)))
        cutting = settings.for_cutting(**options, project_dir=str(project.root), overwrite=True)
        masks = self._cut(fitted, cutting)
        manifest = world.on_rank_zero(lambda: SubtomoFolder.open(project.subtomos).manifest)
        assert manifest is not None
        if (count := len(manifest.subtomos["fitting"])) < _FEW_SUBTOMOS and world.is_rank_zero:
            warn(
                f"Only {count} subtomogram(s) are left for fitting, so the model may learn them by "
                "heart. Fit on more or larger tomograms, or lower --subtomo-size."
            )
        return RunRecord(
            manifest=manifest,
            masks=[file for file, _ in masks],
            mask_digests=[digest for _, digest in masks],
            halves=halves_options(fitted),
            cutting=options | settings.model_dump(include={"seed"}, exclude_defaults=True),
            fitting=({} if settings.init_from else {"recipe": recipe.name})
            | settings.model_dump(include=FIT_OPTIONS, exclude_defaults=True),
            fit_on=settings.fit_on,
        )

    def _claim_project(self, needed_bytes: int) -> None:
        """Once there is a record, the project's subtomograms are the run's to replace."""
        project = self.project
        if holds_subtomos(project.subtomos):
            raise InputError(
                f"{project.root} holds subtomograms that `ddw run` did not make. "
                "Choose another --project-dir."
            )
        check_space(project.root, needed_bytes, "the subtomograms and masks")
        RunRecord().write(project.run_record)

    def _cut(self, fitted: Sequence[Tomogram], cutting: Cutting) -> list[tuple[str, str]]:
        """Returns each mask's file and digest."""
        if self.settings.mask:
            self.world.require_shared(self.project.root, "--project-dir")
            masked = self.world.map_partitioned(fitted, lambda one: self._masked(one, cutting))
            found = [candidates for candidates, _, _ in masked]
        else:
            masked, found = [], [candidates_in(one, None, cutting) for one in fitted]
        found = [one.validated_on_specimen(cutting.stored_edge) for one in found]
        try:
            cut_subtomos(found, cutting, self.world)
        except NoSubtomosLeft:
            larger = ", or give larger masks" if self.settings.mask_files else ""
            raise InputError(
                f"No subtomogram is left for fitting. Lower --subtomo-size{larger}."
            ) from None
        return [(file, digest) for _, file, digest in masked]

    def _masked(self, tomogram: Tomogram, cutting: Cutting) -> tuple[Candidates, str, str]:
        masks = own_masks(self.inventory.tomograms, self.settings.mask_files)
        if (own := masks.get(tomogram.short_name)) is None:
            replaceable = self.earlier.record.mask_digests if self.earlier else []
            return candidates_in_specimen(tomogram, cutting, self.project.masks, replaceable)
        mask = open_source(own, self.settings.staging_dir)
        found = candidates_in(tomogram, mask, cutting)
        if not len(found.corners):
            raise InputError(
                f"{own} marks too little of {tomogram.short_name} for one subtomogram of "
                f"{cutting.stored_edge}³. Mark more of it with 1, or lower --subtomo-size."
            )
        return found, absolute(own), mask_digest(mask)
