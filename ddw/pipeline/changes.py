"""When a project's fit is kept: when nothing that it was made from has changed.

An option that is left out, or a tomogram that is absent, is no change. A change that the command
asks for starts a new fit. Any other stops the run, unless --refit is given.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

from ddw.distributed.world import World
from ddw.errors import SettingsError
from ddw.formats.names import is_named, tomogram_of
from ddw.layout import Project
from ddw.pipeline.earlier import EarlierRun
from ddw.pipeline.selection import eligible, own_masks
from ddw.preparing.masks import mask_digest
from ddw.project.results import restored_tomograms
from ddw.project.run_record import Options
from ddw.settings.groups import OPTICS_LIMITS, Acquisition, Wedges, flag
from ddw.settings.stages import Budget
from ddw.settings.workflows import RunSettings
from ddw.storage.remote import absolute
from ddw.surveying.inventory import Inventory
from ddw.tomograms.record import TomogramRecord, differences
from ddw.tomograms.tomogram import Tomogram
from ddw.volumes.source import open_source

FIT_OPTIONS = set(Budget.model_fields) - {"verbose"}

# No option asks for other voxels, and a quick look at a region is no reason for a new fit.
_OPTIONS_THAT_ASK_FOR = {
    "axes": {"beam_axis", "tilt_axis"},
    "tilts": {*Wedges.model_fields, "beam_axis", "tilt_axis"},
    "CTF": {*OPTICS_LIMITS, "ctf_files", "correct_ctf", "phase_flipped", "voxel_size_angstrom"}
    | {"bin", "resample_angstrom"},
    "voxel size": {"voxel_size_angstrom", "bin", "resample_angstrom"},
    "binning": {"bin", "resample_angstrom"},
}


class Change(NamedTuple):
    what: str
    refusal: str | None = None  # why the run stops; None if the command asks for this change


def stated_options(settings: RunSettings) -> Options:
    """What this command says of the tomograms, and where it looks for them."""
    names = {*Acquisition.model_fields, "correct_ctf", "fit_only", "mask_files"} - {"verbose"}
    given = settings.model_dump(mode="json", include=names, exclude_unset=True)
    return given | {"even": absolute(settings.even)}


@dataclass(frozen=True)
class Comparison:
    earlier: EarlierRun
    settings: RunSettings
    project: Project
    inventory: Inventory
    world: World

    def changes(self) -> list[Change]:
        return self._options() or list(self._selection()) or [*self._facts(), *self._masks()]

    def refuse_without_refit(self, cause: str) -> None:
        if self.earlier.fit and not self.settings.refit:
            raise SettingsError(
                f"{cause}, so going on would replace that fit. Give --refit to fit anew, or "
                f"--model {self.project.root} to restore with the fit as it is."
            )

    @cached_property
    def fitted(self) -> list[Tomogram | None]:
        """The fit's tomograms as they are now, measured. They may have been moved or renamed."""
        records, inventory = self.earlier.record.tomograms, self.inventory
        alike = [one for one in inventory.tomograms if any(_is_namesake(one, r) for r in records)]
        inventory.measure(alike, self.world)
        return list(map(self._find, records))

    def _find(self, record: TomogramRecord) -> Tomogram | None:
        """By its voxels, or else by its name. One that has a result already need not be read."""
        namesakes = [one for one in self.inventory.tomograms if _is_namesake(one, record)]
        others = [
            one
            for one in self.inventory.tomograms
            if (sorted(one.shape), one.view) == (sorted(record.shape), record.view)
            and absolute(one.name) not in self._only_restored
        ]
        for candidate in namesakes + others:
            for one in self.inventory.measure([candidate], self.world):
                if "voxels" not in record.changes_in(one):
                    return one
        if self.settings.watch and not self.settings.refit:  # there, halves are written again
            return None
        return next((one for one in self.inventory.tomograms if _is_namesake(one, record)), None)

    @cached_property
    def _only_restored(self) -> set[str]:
        """The first files of the tomograms that have a result, and were not fitted on."""
        restored = self.world.on_rank_zero(lambda: restored_tomograms(self.project))
        fitted = self.earlier.record.tomograms
        return {one.files[0] for one in restored} - {one.files[0] for one in fitted}

    @cached_property
    def _newly_given(self) -> set[str]:
        """An option that is as it was last time asks for nothing."""
        before = self.earlier.record.stated
        return set(differences(before, before | stated_options(self.settings)))

    def _options(self) -> list[Change]:
        record, settings = self.earlier.record, self.settings
        before = dict.fromkeys(FIT_OPTIONS) | self.earlier.fit_options | record.fitting
        before |= {"subtomo_size": record.cutting.get("subtomo_size"), "mask": bool(record.masks)}
        count = len(record.tomograms)
        wanted = min(settings.fit_on, max(len(self.inventory.tomograms), count))
        if record.fit_on and wanted != count and not settings.fit_only:
            before["fit_on"] = record.fit_on
        given = settings.model_dump(include=set(before), exclude_unset=True)
        return [Change(flag(name)) for name in sorted(differences(before, before | given))]

    def _selection(self) -> Iterator[Change]:
        settings, records = self.settings, self.earlier.record.tomograms
        for record, one in zip(records, self.fitted, strict=True):
            name, files = record.short_name, record.files
            if not one and any(is_named(name, files, word) for word in settings.leave_out):
                cause = f"The project's fit used {files[0]}, which --leave-out names"
                yield Change("--leave-out", cause)
        option = "fit_only" if settings.fit_only else "mask_files"
        if records and option in self._newly_given and getattr(settings, option):
            wanted = {one.short_name for one in eligible(self.inventory, settings)}
            present = {one.short_name for one in self.fitted if one}
            count = len(wanted) if settings.fit_only else min(len(wanted), settings.fit_on)
            if not present <= wanted or len(present) < count:
                yield Change(flag(option))
                return
        if records and "even" in self._newly_given and not self._knows_any():
            yield Change("the tomograms", "The project's fit was made on other tomograms")

    def _knows_any(self) -> bool:
        """Whether one of the tomograms was fitted on or restored, even if it is skipped now."""
        skipped = {tomogram_of(Path(what).name) for what, _ in self.inventory.skipped}
        return (
            any(self.fitted)
            or any(absolute(one.name) in self._only_restored for one in self.inventory.tomograms)
            or any(record.short_name in skipped for record in self.earlier.record.tomograms)
        )

    def _facts(self) -> Iterator[Change]:
        for record, one in zip(self.earlier.record.tomograms, self.fitted, strict=True):
            for fact in record.changes_in(one) if one else []:
                asking = _OPTIONS_THAT_ASK_FOR.get(fact, set())
                yield self._change(f"the {fact} of {record.files[0]}", asking)

    def _masks(self) -> Iterator[Change]:
        record, staging = self.earlier.record, self.settings.staging_dir
        masks = own_masks(self.inventory.tomograms, self.settings.mask_files)
        digests = record.mask_digests if record.masks else [""] * len(self.fitted)
        for one, digest in zip(self.fitted, digests, strict=False):
            if file := one and masks.get(one.short_name):
                mask = self.world.on_rank_zero(partial(open_source, file, staging))
                if self.world.on_rank_zero(partial(mask_digest, mask)) != digest:
                    yield self._change(f"the mask {file}", {"mask_files"})

    def _change(self, what: str, asking: set[str]) -> Change:
        asked = asking & self._newly_given
        return Change(what, None if asked else f"Since the last fit, {what} changed")


def _is_namesake(tomogram: Tomogram, record: TomogramRecord) -> bool:
    return tomogram.short_name == record.short_name or absolute(tomogram.name) == record.files[0]
