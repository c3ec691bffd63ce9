"""What a project holds of an earlier run: its record, and the fit that goes with it."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Self

from ddw.checkpoints.versions import is_whole, versions
from ddw.errors import InputError
from ddw.layout import Project
from ddw.project.run_record import Options, RunRecord
from ddw.settings.workflows import RunSettings
from ddw.storage.remote import Destination, absolute
from ddw.tomograms.record import differences


@dataclass(frozen=True)
class EarlierRun:
    record: RunRecord
    logdir: str | None  # as this command gives it, or else as the earlier one did
    fit: str | None = None  # its folder, if it has saved anything
    fit_options: Options = field(default_factory=dict)  # that the user gave, or that the fit chose
    final: str | None = None  # its last checkpoint, once it has ended

    @classmethod
    def of(cls, project: Project, settings: RunSettings) -> Self | None:
        if (record := RunRecord.of(project)) is None:
            return None
        logdir = settings.logdir or (record.logdir and absolute(record.logdir, project.root))
        logs = Destination.at(logdir or str(project.logs), settings.staging_dir)
        # --init-from is a path here, and a hash there.
        wanted = {name: value for name, value in record.fitting.items() if name != "init_from"}
        wanted |= {"subtomograms": record.manifest.identity} if record.manifest else {}
        for version in versions(logs).values():
            ended = version.folder.local.name == record.version
            if not (ended or (record.manifest and not record.version)):
                continue
            with suppress(InputError):
                request = version.request(project.subtomos)
                final = version.final_checkpoint() if ended else None
                if request and (final or version.is_ours()):
                    options = wanted | request.made_from
                    if not differences(options, options | wanted):
                        whole = str(final) if final and is_whole(final) else None
                        return cls(record, logdir, str(version.folder), options, whole)
        return cls(record, logdir)
