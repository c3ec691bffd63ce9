"""A project's earlier fit: it is kept, unless the user asks for another or allows one."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pydantic import ValidationError

from ddw.checkpoints.versions import versions
from ddw.errors import DdwError, InputError, SettingsError
from ddw.events import note, warn
from ddw.formats.text import read_text
from ddw.project.layout import Project
from ddw.project.run_record import Options, RunRecord
from ddw.settings.config import checked, options_in
from ddw.settings.groups import OPTICS_LIMITS, Halves, Wedges, flag
from ddw.settings.stages import Budget, Cutting, FitSettings, PrepareSettings
from ddw.settings.workflows import RunSettings
from ddw.storage.remote import Destination, absolute
from ddw.storage.versioned import DamagedFile
from ddw.subtomos.folder import SubtomoFolder
from ddw.subtomos.manifest import Fact, Origin, read_manifest
from ddw.surveying.inventory import Entry

FIT_OPTIONS = set(Budget.model_fields) - {"verbose"}

_OPTIONS_FOR: dict[Fact, set[str]] = {
    "voxels": set(),
    "axes": {"beam_axis", "tilt_axis"},
    "tilts": set(Wedges.model_fields) - {"verbose"} | {"beam_axis", "tilt_axis"},
    "CTF": {*OPTICS_LIMITS, "ctf_files", "correct_ctf", "phase_flipped", "voxel_size_angstrom"},
    "voxel size": {"voxel_size_angstrom"},
    "region": set(),  # a quick look is no reason to replace a fit
    "binning": {"bin", "resample_angstrom"},
}


@dataclass(frozen=True)
class EarlierRun:
    record: RunRecord
    origins: list[Origin]  # empty if it is no longer known what the fit was made from
    has_subtomos: bool
    has_fit: bool

    @classmethod
    def of(cls, project: Project, settings: RunSettings) -> Self | None:
        try:
            if (record := RunRecord.read(project.run_record)) is None:
                return None
            origins = _checked_origins(record, project)
        except DamagedFile as error:
            warn(str(error))
            record, origins = RunRecord(ddw_run_format=1, device="cpu", fit_on=settings.fit_on), []
        if record.ddw_run_format == 1:
            record, origins = _migrated(record, project, settings)
        has_subtomos = False
        with suppress(InputError):
            manifest = SubtomoFolder.open(project.subtomos).manifest
            held = manifest.tomograms if manifest else []
            has_subtomos = bool(origins) and held == origins
        logs = Destination.at(settings.logs_folder, settings.staging_dir)
        return cls(record, origins, has_subtomos, bool(versions(logs)))

    def entries_in(self, entries: Sequence[Entry]) -> list[Entry | None]:
        """The tomograms that it fitted on. They may have moved, or be absent for now."""

        def find(file: str) -> Entry | None:
            for parts in (0, -2, -1):  # the whole path, then the folder and name, then the name
                ending = Path(file).parts[parts:]
                alike = [
                    e for e in entries if Path(absolute(e.tomogram.name)).parts[parts:] == ending
                ]
                if len(alike) == 1:
                    return alike[0]
            return None

        return [find(file) for file in self.record.fitted]

    def changed_options(self, settings: RunSettings) -> list[str]:
        """Those given in order to change the fit. An option that is left out changes nothing."""
        record = self.record
        earlier = {name: Budget.model_fields[name].default for name in FIT_OPTIONS} | record.fitting
        earlier |= {"subtomo_size": record.cutting.get("subtomo_size"), "mask": bool(record.masks)}
        if not settings.fit_on >= len(record.fitted) < record.fit_on:  # or both mean all of them
            earlier["fit_on"] = record.fit_on
        given = settings.model_dump(include=set(earlier), exclude_unset=True)
        return [flag(name) for name in sorted(given) if given[name] != earlier[name]]

    def changed_facts(self, now: Sequence[Entry | None], settings: RunSettings) -> list[str]:
        """Of the measured tomograms `now`. Refuses a change that the user has not asked for."""
        changes = []
        for origin, entry in zip(self.origins, now, strict=False):
            facts = origin.differences(Origin.of(entry.tomogram, False)) if entry else []
            for fact in facts:
                changes.append(f"the {fact} of {origin.files[0]}")
                if not settings.model_fields_set & _OPTIONS_FOR[fact]:
                    self.require_leave(settings, f"Since the last fit, {changes[-1]} changed")
        if not any(now):
            self.require_leave(settings, "The project's fit was made on other tomograms")
            changes.append("the tomograms")
        return changes

    def require_leave(self, settings: RunSettings, cause: str) -> None:
        if self.has_fit and not settings.refit:
            raise SettingsError(
                f"{cause}, so going on would replace that fit. Give --refit to fit anew, or "
                f"--model with a checkpoint from {settings.logs_folder} to restore with it."
            )


def _checked_origins(record: RunRecord, project: Project) -> list[Origin]:
    try:
        if record.ddw_run_format > 1:
            for kind, options in ((Cutting, record.cutting), (FitSettings, record.fitting)):
                checked(kind, options | {"project_dir": "."})
        return [Origin.model_validate(origin) for origin in record.origins]
    except (ValidationError, SettingsError) as error:
        raise DamagedFile(f"{project.run_record} is damaged. {RunRecord.remedy}") from error


def _migrated(
    record: RunRecord, project: Project, settings: RunSettings
) -> tuple[RunRecord, list[Origin]]:
    """What config.yaml does not tell is taken to be as it is asked for now."""
    origins: list[Origin] = []
    with suppress(InputError):
        manifest = read_manifest(project.subtomos)
        origins = manifest.tomograms if manifest else []
    preparing: Options = {"subtomo_size": manifest.subtomo_size} if origins and manifest else {}
    fitting = settings.model_dump(include=FIT_OPTIONS, exclude_defaults=True)
    masks = sorted(path.name for path in project.masks.glob("*.mrc"))
    with suppress(DdwError):
        text = read_text(project.config)
        read = checked(PrepareSettings, options_in(text, project.config, PrepareSettings))
        fit = checked(FitSettings, options_in(text, project.config, FitSettings))
        preparing = read.model_dump(exclude_defaults=True)
        fitting = fit.model_dump(include=FIT_OPTIONS, exclude_defaults=True)
        masks = [Path(file).name for file in read.mask_files]
    cutting = set(Cutting.model_fields) - {"project_dir", "scratch_dir"}
    update = {
        "ddw_run_format": RunRecord.model_fields["ddw_run_format"].default,
        "fitted": [origin.files[0] for origin in origins] or record.fitted,
        "halves": {name: preparing[name] for name in preparing if name in Halves.model_fields},
        "cutting": {name: preparing[name] for name in preparing if name in cutting},
        "fitting": fitting,
        "masks": masks,
        "origins": [origin.model_dump() for origin in origins],
    }
    return record.model_copy(update=update), origins


def announce(changes: Sequence[str]) -> None:
    note(f"A new fit starts, for a change in {', '.join(changes)}. Earlier fits stay in the logs.")
