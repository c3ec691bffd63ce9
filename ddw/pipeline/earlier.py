"""What a project holds of an earlier run: its record, its subtomograms and its fit."""

import math
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pydantic import ValidationError

from ddw.checkpoints.plan import Plan
from ddw.checkpoints.versions import Version, is_whole, versions
from ddw.errors import DdwError, InputError, SettingsError
from ddw.events import warn
from ddw.formats.text import read_text
from ddw.layout import Project
from ddw.project.run_record import Options, RunRecord
from ddw.settings.config import checked, options_in
from ddw.settings.groups import Halves
from ddw.settings.stages import Budget, Cutting, FitSettings, PrepareSettings
from ddw.settings.workflows import RunSettings
from ddw.storage.remote import Destination, absolute
from ddw.storage.versioned import DamagedFile
from ddw.subtomos.folder import SubtomoFolder
from ddw.subtomos.manifest import Manifest, read_manifest

FIT_OPTIONS = set(Budget.model_fields) - {"verbose"}


@dataclass(frozen=True)
class EarlierFit:
    version: str  # its folder's name
    options: Options  # those that would give it, whether the user chose them or the fit did
    final: str | None  # its last checkpoint, once it has ended
    has_record: bool  # False: its fit.json is damaged or gone

    @classmethod
    def of(cls, version: Version, manifest: Manifest | None) -> Self | None:
        """None if nothing was saved, or if the fit was made on other subtomograms."""
        with suppress(InputError):
            saved = (state := version.newest_state()) and state.fit
            if saved and (manifest is None or saved.subtomos == manifest.identity):
                final, record = version.final_checkpoint(), None
                with suppress(DamagedFile):
                    record = version.record()
                return cls(
                    version.folder.local.name,
                    _options_for(saved.plan, manifest),
                    str(final) if final and is_whole(final) else None,
                    record is not None,
                )
        return None

    def has(self, options: Options) -> bool:
        return all(self.options[name] == options[name] for name in options.keys() & self.options)


@dataclass(frozen=True)
class EarlierRun:
    record: RunRecord
    manifest: Manifest | None  # None if it is no longer known what the fit was made from
    has_subtomos: bool
    fit: EarlierFit | None
    logdir: str | None  # as this command gives it, or else as the earlier one did

    @classmethod
    def of(cls, project: Project, settings: RunSettings) -> Self | None:
        if (record := _stored(project, settings)) is None:
            return None
        recovered = record.ddw_run_format < 2
        record = _recovered(record, project) if recovered else record
        manifest = Manifest.model_validate(record.manifest) if record.manifest else None
        has_subtomos = False
        with suppress(InputError):
            held = SubtomoFolder.open(project.subtomos).identity
            has_subtomos = manifest is not None and held == manifest.identity
        logdir = settings.logdir or (record.logdir and absolute(record.logdir, project.root))
        logs = Destination.at(logdir or str(project.logs), settings.staging_dir)
        fits = (
            EarlierFit.of(version, manifest)
            for version in versions(logs).values()
            if record.version in (None, version.folder.local.name)
        )
        fit = next((fit for fit in fits if fit and fit.has(record.fitting)), None)
        if recovered and fit and not (record.fitting and has_subtomos):
            # The fit cannot be looked for by its options and subtomograms, so the newest is taken.
            update = {"version": fit.final and fit.version}
            record = record.model_copy(update=update)
            if fit.final and not record.fitting:
                record = record.model_copy(update={"fitting": fit.options})
        if not record.fitting:
            given = settings.model_dump(include=FIT_OPTIONS, exclude_defaults=True)
            record = record.model_copy(update={"fitting": given})
        return cls(record, manifest, has_subtomos, fit, logdir)

    @property
    def final(self) -> str | None:
        """The last checkpoint of the record's own fit, if that has ended."""
        return self.fit.final if self.fit and self.fit.version == self.record.version else None


def _options_for(plan: Plan, manifest: Manifest | None) -> Options:
    chosen = plan.choices
    if manifest and plan.max_steps:
        epoch = max(math.ceil(len(manifest.subtomos["fitting"]) / plan.global_batch), 1)
        chosen["num_epochs"] = None if plan.max_steps % epoch else plan.max_steps // epoch
    return {name: chosen[name] for name in sorted(FIT_OPTIONS) if chosen.get(name) is not None}


def _stored(project: Project, settings: RunSettings) -> RunRecord | None:
    """One that is damaged or gone comes back as an empty record of version 1."""
    try:
        if record := RunRecord.read(project.run_record):
            return _checked(record, project)
        config = _config(project)
        if not (config.startswith("ddw_format:") and "\nfit_model:\n  resume: true" in config):
            return None
        warn(f"{project.run_record} is gone. {RunRecord.remedy}")
    except DamagedFile as error:
        warn(str(error))
    return RunRecord(ddw_run_format=1, device="cpu", fit_on=settings.fit_on)


def _checked(record: RunRecord, project: Project) -> RunRecord:
    try:
        checked(Cutting, {"subtomo_size": 8} | record.cutting | {"project_dir": "."})
        checked(FitSettings, record.fitting | {"project_dir": ".", "logdir": record.logdir})
        origins = Manifest.model_validate(record.manifest).tomograms if record.manifest else None
        if record.fitting.keys() <= FIT_OPTIONS and (
            origins is None or len(origins) == len(record.fitted)
        ):
            return record
    except (ValidationError, SettingsError):
        pass
    raise DamagedFile(f"{project.run_record} is damaged. {RunRecord.remedy}")


def _config(project: Project) -> str:
    with suppress(InputError):
        return read_text(project.config)
    return ""


def _recovered(record: RunRecord, project: Project) -> RunRecord:
    """From the manifest and config.yaml, as far as they are whole."""
    update: Options = {
        "ddw_run_format": RunRecord.model_fields["ddw_run_format"].default,
        "masks": sorted(path.name for path in project.masks.glob("*.mrc")),
    }
    with suppress(InputError):
        if manifest := read_manifest(project.subtomos):
            update["manifest"] = manifest.model_dump()
            update["fitted"] = [origin.files[0] for origin in manifest.tomograms]
            update["cutting"] = {"subtomo_size": manifest.subtomo_size}
    with suppress(DdwError):
        text = _config(project)
        read = checked(PrepareSettings, options_in(text, project.config, PrepareSettings))
        fit = checked(FitSettings, options_in(text, project.config, FitSettings))
        root, cutting = Path(read.project_dir or project.root), set(Cutting.model_fields)
        update = {"fitted": read.tomo0_files} | update
        update |= {
            "halves": read.model_dump(include=set(Halves.model_fields), exclude_defaults=True),
            "cutting": read.model_dump(
                include=cutting - {"project_dir", "scratch_dir"}, exclude_defaults=True
            ),
            "fitting": fit.model_dump(include=FIT_OPTIONS, exclude_defaults=True),
            "masks": [within(Project(root).masks, file) for file in read.mask_files],
            "logdir": fit.logdir and within(root, fit.logdir),
        }
    return record.model_copy(update=update)


def within(folder: Path, location: str) -> str:
    """Relative if it lies in the folder, so that it follows a copy of the project."""
    whole = absolute(location)
    return str(Path(whole).relative_to(folder)) if Path(whole).is_relative_to(folder) else whole
