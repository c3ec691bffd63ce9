"""When a project's fit is kept: while nothing that it was made from has changed.

An option that is left out, or a tomogram that is absent, is no change. A change that the command
asks for starts a new fit. Any other stops the run, unless --refit is given.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

from ddw.checkpoints.versions import is_whole, versions
from ddw.distributed.world import World
from ddw.errors import InputError, SettingsError
from ddw.events import note
from ddw.formats.names import is_named, tomogram_of
from ddw.layout import Project
from ddw.pipeline.selection import eligible, own_masks
from ddw.preparing.masks import mask_digest
from ddw.project.results import all_results
from ddw.project.run_record import FIT_OPTIONS, Options, RunRecord, stated_options
from ddw.settings.groups import OPTICS_LIMITS, Wedges, flag
from ddw.settings.workflows import RunSettings
from ddw.storage.remote import Destination, absolute
from ddw.subtomos.folder import SubtomoFolder
from ddw.subtomos.manifest import SPLITS
from ddw.surveying.inventory import Inventory
from ddw.tomograms.record import TomogramRecord, differences
from ddw.tomograms.tomogram import Tomogram
from ddw.volumes.source import open_source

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


class Logged(NamedTuple):
    """What the logs hold of a fit that has saved anything."""

    folder: str
    options: Options  # that the user gave, or that the fit chose
    final: str | None  # its last checkpoint, once it has ended


@dataclass(frozen=True)
class EarlierFit:
    """The fit that the project's record describes, as this command finds it."""

    record: RunRecord
    settings: RunSettings
    project: Project
    inventory: Inventory
    world: World

    def is_kept(self) -> bool:
        if not (self.record.manifest or self.logged):
            return False
        changes = self.changes()
        if changes and self.logged:
            refusal = next((change.refusal for change in changes if change.refusal), None)
            if refusal and not self.settings.refit:
                raise SettingsError(
                    f"{refusal}, so going on would replace that fit. Give --refit to fit anew, or "
                    f"--model {self.project.root} to restore with the fit as it is."
                )
            note(
                f"A new fit starts, for a change in {', '.join(c.what for c in changes[:3])}. "
                f"The earlier fit stays in {self.logged.folder}."
            )
        return not changes

    def changes(self) -> list[Change]:
        """Those of the first kind that has any."""
        for kind in (self._in_options, self._in_selection, self._in_facts, self._in_subtomos):
            if changes := list(kind()):
                return changes
        return []

    def _in_options(self) -> Iterator[Change]:
        record, settings = self.record, self.settings
        before = dict.fromkeys(FIT_OPTIONS) | (self.logged.options if self.logged else {})
        before |= record.fitting
        before |= {"subtomo_size": record.cutting.get("subtomo_size"), "mask": bool(record.masks)}
        count = len(record.tomograms)
        wanted = min(settings.fit_on, max(len(self.inventory.tomograms), count))
        if record.fit_on and wanted != count and not settings.fit_only:
            before["fit_on"] = record.fit_on
        given = settings.model_dump(include=set(before), exclude_unset=True)
        return (Change(flag(name)) for name in sorted(differences(before, before | given)))

    def _in_selection(self) -> Iterator[Change]:
        settings, records = self.settings, self.record.tomograms
        for record, one in zip(records, self.tomograms, strict=True):
            name, files = record.short_name, record.files
            if not one and any(is_named(name, files, word) for word in settings.leave_out):
                cause = f"The project's fit used {files[0]}, which --leave-out names"
                yield Change("--leave-out", cause)
        option = "fit_only" if settings.fit_only else "mask_files"
        if records and option in self._newly_given and getattr(settings, option):
            wanted = {one.short_name for one in eligible(self.inventory, settings)}
            present = {one.short_name for one in self.tomograms if one}
            count = len(wanted) if settings.fit_only else min(len(wanted), settings.fit_on)
            if not present <= wanted or len(present) < count:
                yield Change(flag(option))
                return
        if records and "even" in self._newly_given and not self._knows_any():
            yield Change("the tomograms", "The project's fit was made on other tomograms")

    def _in_facts(self) -> Iterator[Change]:
        """Of each tomogram, and of the mask that the user gives for it."""

        def change(what: str, asking: set[str]) -> Change:
            asked = asking & self._newly_given
            return Change(what, None if asked else f"Since the last fit, {what} changed")

        for record, one in zip(self.record.tomograms, self.tomograms, strict=True):
            for fact in record.changes_in(one) if one else []:
                asking = _OPTIONS_THAT_ASK_FOR.get(fact, set())
                yield change(f"the {fact} of {record.files[0]}", asking)
        masks = own_masks(self.inventory.tomograms, self.settings.mask_files)
        staging = self.settings.staging_dir
        digests = self.record.mask_digests if self.record.masks else [""] * len(self.tomograms)
        for one, digest in zip(self.tomograms, digests, strict=False):
            if file := one and masks.get(one.short_name):
                mask = self.world.on_rank_zero(partial(open_source, file, staging))
                if self.world.on_rank_zero(partial(mask_digest, mask)) != digest:
                    yield change(f"the mask {file}", {"mask_files"})

    def _in_subtomos(self) -> Iterator[Change]:
        """Lost ones can be cut again if all their tomograms are there."""
        if not (self.final or (self.record.manifest and all(self.tomograms)) or self.has_subtomos):
            yield Change("the subtomograms", "The subtomograms of the unfinished fit are gone")

    @cached_property
    def _newly_given(self) -> set[str]:
        """An option that is as it was last time asks for nothing."""
        before = self.record.stated
        return set(differences(before, before | stated_options(self.settings)))

    # What is left of the fit

    @cached_property
    def logged(self) -> Logged | None:
        return self.world.on_rank_zero(self._find_in_logs)

    @property
    def final(self) -> str | None:
        return self.logged.final if self.logged else None

    def _find_in_logs(self) -> Logged | None:
        """In the folder that the record names, or else in the newest that was made from it."""
        record, settings = self.record, self.settings
        # --init-from is a path here, and a hash there.
        wanted = {name: value for name, value in record.fitting.items() if name != "init_from"}
        wanted |= {"subtomograms": record.manifest.identity} if record.manifest else {}
        logs = Destination.at(settings.logs_folder, settings.staging_dir)
        for version in versions(logs).values():
            ended = version.folder.local.name == record.version
            if not (ended or (record.manifest and not record.version)):
                continue
            with suppress(InputError):
                request = version.request(self.project.subtomos)
                final = version.final_checkpoint() if ended else None
                if request and (final or version.is_ours()):
                    options = wanted | request.made_from
                    if not differences(options, options | wanted):
                        whole = str(final) if final and is_whole(final) else None
                        return Logged(str(version.folder), options, whole)
        return None

    @cached_property
    def has_subtomos(self) -> bool:
        """Those of an unfinished fit are all read, to see that they are whole."""
        with suppress(InputError):
            folder = self.world.on_rank_zero(lambda: SubtomoFolder.open(self.project.subtomos))
            if self.record.manifest and folder.identity == self.record.manifest.identity:
                due = [] if self.final else [one for s in SPLITS for one in folder.subtomos(s)]
                self.world.map_partitioned(due, lambda one: len(folder.halves(one)))
                return True
        return False

    @cached_property
    def tomograms(self) -> list[Tomogram | None]:
        """Each of the record's as it is now, measured. It may have been moved or renamed."""
        records, inventory = self.record.tomograms, self.inventory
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

    def _knows_any(self) -> bool:
        """Whether one of the tomograms was fitted on or restored, even if it is skipped now."""
        skipped = {tomogram_of(Path(what).name) for what, _ in self.inventory.skipped}
        return (
            any(self.tomograms)
            or any(absolute(one.name) in self._only_restored for one in self.inventory.tomograms)
            or any(record.short_name in skipped for record in self.record.tomograms)
        )

    @cached_property
    def _only_restored(self) -> set[str]:
        """The first files of the tomograms that have a result, and were not fitted on."""
        results = self.world.on_rank_zero(lambda: all_results(self.project))
        restored = {one.tomogram.files[0] for one in results}
        return restored - {one.files[0] for one in self.record.tomograms}


def _is_namesake(tomogram: Tomogram, record: TomogramRecord) -> bool:
    return tomogram.short_name == record.short_name or absolute(tomogram.name) == record.files[0]
