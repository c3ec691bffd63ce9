"""What has changed since a project's fit. Inputs are known by their voxels, and options by their
effect. A change that the user has not asked for is refused.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ddw.distributed.world import World
from ddw.errors import InputError, SettingsError
from ddw.layout import Project
from ddw.pipeline.earlier import FIT_OPTIONS, EarlierRun
from ddw.pipeline.selection import eligible, is_named, own_masks
from ddw.preparing.masks import mask_digest
from ddw.project.results import restored_tomograms
from ddw.project.run_record import Options
from ddw.settings.groups import OPTICS_LIMITS, Acquisition, Wedges, flag
from ddw.settings.stages import Budget
from ddw.settings.workflows import RunSettings
from ddw.storage.remote import absolute
from ddw.surveying.inventory import Entry, Inventory
from ddw.surveying.pairing import name_for
from ddw.tomograms.record import TomogramRecord as Origin
from ddw.volumes.source import open_source

_OPTIONS_FOR: dict[str, set[str]] = {
    "voxels": set(),
    "axes": {"beam_axis", "tilt_axis"},
    "tilts": {*Wedges.model_fields, "beam_axis", "tilt_axis"},
    "CTF": {*OPTICS_LIMITS, "ctf_files", "correct_ctf", "phase_flipped", "voxel_size_angstrom"},
    "voxel size": {"voxel_size_angstrom"},
    "region": set(),  # a quick look is no reason to replace a fit
    "binning": {"bin", "resample_angstrom"},
}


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

    def changes(self) -> list[str]:
        """Those that call for a new fit."""
        return self._options() or self._selection() or self._facts() + self._masks()

    def require_leave(self, cause: str) -> None:
        if self.earlier.fit and not self.settings.refit:
            raise SettingsError(
                f"{cause}, so going on would replace that fit. Give --refit to fit anew, or "
                f"--model {self.project.root} to restore with the fit as it is."
            )

    @cached_property
    def fitted(self) -> list[Entry | None]:
        """The fit's tomograms, measured. They may have moved or been renamed, or be absent."""
        manifest, files = self.earlier.manifest, self.earlier.record.fitted
        self.inventory.measure(list(filter(None, map(self._by_name, files))), self.world)
        found = [self._by_name(file) for file in files]
        origins = manifest.tomograms if manifest else []
        lost = [i for i, origin in enumerate(origins) if not _holds(found[i], origin)]
        taken = {entry.name for i, entry in enumerate(found) if entry and i not in lost}
        for index in lost:
            if entry := self._by_voxels(origins[index], taken):
                found[index] = entry
                taken.add(entry.name)
        return found

    @cached_property
    def _newly_given(self) -> set[str]:
        """An option that is as it was last time asks for nothing."""
        before = self.earlier.record.stated
        now = stated_options(self.settings)
        return {name for name in now if now[name] != before.get(name)}

    def _options(self) -> list[str]:
        """An option that is left out changes nothing."""
        record, fit, settings = self.earlier.record, self.earlier.fit, self.settings
        before = {name: Budget.model_fields[name].default for name in FIT_OPTIONS}
        before |= (fit.options if fit else {}) | record.fitting
        before |= {"subtomo_size": record.cutting.get("subtomo_size"), "mask": bool(record.masks)}
        most = max(len(self.inventory.entries), len(record.fitted))
        if min(settings.fit_on, most) != len(record.fitted) and not settings.fit_only:
            before["fit_on"] = record.fit_on
        given = settings.model_dump(include=set(before), exclude_unset=True)
        return [flag(name) for name in sorted(given) if given[name] != before[name]]

    def _selection(self) -> list[str]:
        settings, files = self.settings, self.earlier.record.fitted
        for file, entry in zip(files, self.fitted, strict=True):
            if not entry and any(is_named(_name(file), [file], w) for w in settings.leave_out):
                self.require_leave(f"The project's fit used {file}, which --leave-out names")
                return ["--leave-out"]
        option = "fit_only" if settings.fit_only else "mask_files"
        if option in self._newly_given and getattr(settings, option):
            wanted = {entry.name for entry in eligible(self.inventory, settings)}
            present = {entry.name for entry in self.fitted if entry}
            count = len(wanted) if settings.fit_only else min(len(wanted), settings.fit_on)
            if not present <= wanted or len(present) < count:
                return [flag(option)]
        if not any(self.fitted) and not self._are_only_absent():
            self.require_leave("The project's fit was made on other tomograms")
            return ["the tomograms"]
        return []

    def _facts(self) -> list[str]:
        changes, manifest = [], self.earlier.manifest
        for origin, entry in zip(manifest.tomograms if manifest else [], self.fitted, strict=False):
            for fact in origin.changes_in(entry.tomogram) if entry else []:
                changes.append(f"the {fact} of {origin.files[0]}")
                if not self._newly_given & _OPTIONS_FOR[fact]:
                    self.require_leave(f"Since the last fit, {changes[-1]} changed")
        return changes

    def _masks(self) -> list[str]:
        settings, record = self.settings, self.earlier.record
        masks, changes = own_masks(self.inventory.entries, settings.mask_files), []

        def differs(index: int, file: str) -> bool:
            used = record.mask_digests[index : index + 1]
            if not used and record.masks[index : index + 1]:  # the record was made anew
                with suppress(InputError):
                    used = [digest(absolute(record.masks[index], self.project.masks))]
            return used != [digest(file)]

        def digest(file: str) -> str:
            return mask_digest(open_source(file, settings.staging_dir))

        def find() -> list[str]:
            own = [(i, masks[e.name]) for i, e in enumerate(self.fitted) if e and e.name in masks]
            return [file for index, file in own if differs(index, file)]

        for file in self.world.on_rank_zero(find):
            changes.append(f"the mask {file}")
            if "mask_files" not in self._newly_given:
                self.require_leave(f"Since the last fit, {changes[-1]} changed")
        return changes

    def _are_only_absent(self) -> bool:
        """Whether the command still points at the place where the fit's tomograms were."""
        files = self.earlier.record.fitted
        marks = {mark for file in files for mark in (Path(file).name, _name(file))}
        skipped = {Path(what).name for what, _ in self.inventory.skipped}
        names = {_name(what) for what, _ in self.inventory.skipped}
        return bool(files) and ("even" not in self._newly_given or bool(marks & (skipped | names)))

    def _by_name(self, file: str) -> Entry | None:
        for parts in (0, -2, -1):  # the whole path, then the folder and name, then the name
            ending = Path(file).parts[parts:]
            alike = [
                entry
                for entry in self.inventory.entries
                if Path(absolute(entry.tomogram.name)).parts[parts:] == ending
            ]
            if len(alike) == 1:
                return alike[0]
        return None

    def _by_voxels(self, origin: Origin, taken: set[str]) -> Entry | None:
        """One that was restored but not fitted on is another tomogram, and need not be read."""
        restored = self.world.on_rank_zero(lambda: restored_tomograms(self.project))
        old = {Path(file).name for one in restored for file in one.files}
        old -= {Path(file).name for file in self.earlier.record.fitted}
        for entry in list(self.inventory.entries):
            tomogram = entry.tomogram
            alike = (sorted(tomogram.shape), tomogram.view) == (sorted(origin.shape), origin.view)
            if alike and entry.name not in taken and Path(tomogram.name).name not in old:
                read = self.inventory.measure([entry], self.world)
                if read and _holds(read[0], origin):
                    return read[0]
        return None


def _holds(entry: Entry | None, origin: Origin) -> bool:
    return entry is not None and "voxels" not in origin.changes_in(entry.tomogram)


def _name(file: str) -> str:
    """Of the tomogram that a half belongs to."""
    return name_for(Path(file), Path())


def listed(changes: Sequence[str]) -> str:
    return ", ".join(changes[:3]) + (f" and {len(changes) - 3} more" if changes[3:] else "")
