"""Finding the checkpoint that a user means by a file or a folder."""

import os
from contextlib import suppress
from pathlib import Path

from ddw.checkpoints.versions import Version, versions
from ddw.errors import InputError
from ddw.events import note
from ddw.layout import Project
from ddw.project.run_record import RunRecord
from ddw.storage.remote import Destination


def checkpoint_at(location: str, staging: Path) -> str:
    """A checkpoint itself, or the last one of a project, of its logs, or of one fit in them."""
    folder = Path(location).absolute()
    if not os.path.isdir(location):
        return location
    project, record = Project(folder), None
    with suppress(InputError):
        record = RunRecord.read(project.run_record)
    logdir = (record.logs_of(project) if record else None) or str(project.logs)
    logs, here = Destination.at(logdir, staging), Destination(folder)
    own = [Version(logs / record.version)] if record and record.version else []
    for version in [*own, Version(here), *versions(here).values(), *versions(logs).values()]:
        if (final := version.final_checkpoint()) and final.retrieve():
            note(f"Using the fit in {version.folder}.")
            return str(final)
    raise InputError(f"{location} holds no finished fit. Wait for it to end, or name a checkpoint.")
