"""The subtomograms of a run, with the record of them: those of the kept fit, or new ones."""

from dataclasses import replace

from ddw.distributed.world import World
from ddw.errors import InputError
from ddw.events import note, warn
from ddw.layout import Project
from ddw.pipeline.config import halves_options
from ddw.pipeline.keeping import EarlierFit
from ddw.pipeline.selection import chosen_for_fit, own_masks
from ddw.preparing.masks import candidates_in_specimen, mask_digest
from ddw.preparing.stage import Candidates, candidates_in, cut_again, cut_subtomos
from ddw.project.run_record import FIT_OPTIONS, RunRecord
from ddw.recipes.registry import recipe_named
from ddw.settings.stages import Cutting
from ddw.settings.workflows import RunSettings
from ddw.storage.atomic import check_space, sweep_drafts
from ddw.storage.remote import absolute
from ddw.subtomos.ownership import holds_subtomos
from ddw.surveying.inventory import Inventory
from ddw.surveying.proposal import disk_bytes, subtomo_options
from ddw.tomograms.tomogram import Tomogram
from ddw.volumes.source import open_source

_FEW_SUBTOMOS = 6


def kept_subtomos(earlier: EarlierFit) -> RunRecord:
    """The record gets the places where its tomograms are now. Lost subtomograms come back."""
    record, root, world = earlier.record, earlier.project.subtomos, earlier.world
    pairs = list(zip(record.tomograms, earlier.tomograms, strict=True))
    found = [(old, one) for old, one in pairs if one]
    if record.manifest and len(found) == len(pairs):
        tomograms = [old.found_again_as(one) for old, one in found]
        manifest = record.manifest.model_copy(update={"tomograms": tomograms})
        if not earlier.has_subtomos:
            as_fitted = [replace(one, stated_wedge=old.wedge) for old, one in found]
            cut_again(as_fitted, manifest, root, world)
        halves = halves_options([one for _, one in found])
        return record.model_copy(update={"manifest": manifest, "halves": halves})
    if world.is_rank_zero:
        for old in (old for old, one in pairs if not one):
            warn(f"The fit used {old.files[0]}, which is absent now, or was written again.")
        if not record.manifest:
            warn(f"{root} is gone, so a change since the fit would not show.")
    return record


def new_subtomos(
    settings: RunSettings,
    project: Project,
    inventory: Inventory,
    earlier: EarlierFit | None,
    world: World,
) -> RunRecord:
    """From the tomograms that the earlier fit used, unless the command asks for others."""
    as_many = earlier and earlier.record.fit_on in (None, settings.fit_on)
    before = earlier.tomograms if earlier and as_many else []
    fitted = chosen_for_fit(inventory, settings, before, world)
    recipe = recipe_named(settings.recipe)
    options = subtomo_options(fitted, recipe, world.device.type, settings.subtomo_size)
    choices = ", ".join(f"{name} {value}" for name, value in options.items())
    note(f"Fitting on {', '.join(one.short_name for one in fitted)}, with {choices}.")
    if not earlier:
        world.on_rank_zero(lambda: _claim_project(project, disk_bytes(fitted, [], options)))
    cutting = settings.narrowed(Cutting, **options, overwrite=True)
    masks = own_masks(inventory.tomograms, settings.mask_files)
    replaceable = earlier.record.mask_digests if earlier else []

    def masked(tomogram: Tomogram) -> tuple[Candidates, str, str]:
        """With the file and the digest of its mask."""
        if (own := masks.get(tomogram.short_name)) is None:
            return candidates_in_specimen(tomogram, cutting, project.masks, replaceable)
        mask = open_source(own, settings.staging_dir)
        found = candidates_in(tomogram, mask, cutting)
        if not len(found.corners):
            raise InputError(
                f"{own} marks too little of {tomogram.short_name} for one subtomogram of "
                f"{cutting.stored_edge}³. Mark more of it with 1, or lower --subtomo-size."
            )
        return found, absolute(own), mask_digest(mask)

    world.require_shared(project.root, "--project-dir")
    world.on_rank_zero(lambda: sweep_drafts(project.masks))
    used = world.map_partitioned(fitted, masked) if settings.mask else []
    found = [one for one, _, _ in used] or [candidates_in(one, None, cutting) for one in fitted]
    found = [one.validated_on_specimen(cutting.stored_edge) for one in found]
    remedy = f"Lower --subtomo-size{', or give larger masks' if masks else ''}."
    manifest = cut_subtomos(found, cutting, world, remedy)
    if (count := len(manifest.subtomos["fitting"])) < _FEW_SUBTOMOS and world.is_rank_zero:
        warn(
            f"Only {count} subtomogram(s) are left for fitting, so the model may learn them by "
            "heart. Fit on more or larger tomograms, or lower --subtomo-size."
        )
    return RunRecord(
        manifest=manifest,
        masks=[file for _, file, _ in used],
        mask_digests=[digest for _, _, digest in used],
        halves=halves_options(fitted),
        cutting=options | settings.model_dump(include={"seed"}, exclude_defaults=True),
        fitting=settings.model_dump(include=FIT_OPTIONS, exclude_defaults=True),
        fit_on=settings.fit_on,
    )


def _claim_project(project: Project, needed_bytes: int) -> None:
    """Once there is a record, the project's subtomograms are the run's to replace."""
    if holds_subtomos(project.subtomos):
        raise InputError(
            f"{project.root} holds subtomograms that `ddw run` did not make. "
            "Choose another --project-dir."
        )
    check_space(project.root, needed_bytes, "the subtomograms and masks")
    RunRecord().write(project.run_record)
