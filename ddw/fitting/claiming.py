"""Choosing a fit's version_N: a new one, or with --resume the one that it was in."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import islice, pairwise
from pathlib import Path

from ddw.checkpoints.checkpoint import Checkpoint, read_checkpoint
from ddw.checkpoints.versions import FitRecord, Version, versions
from ddw.errors import InputError
from ddw.events import note, warn
from ddw.fitting.request import Request
from ddw.storage.atomic import make_folder, sweep_drafts
from ddw.storage.lease import Lease, leased
from ddw.storage.remote import Destination
from ddw.storage.versioned import DamagedFile

_LEASE = ".lease"


@dataclass(frozen=True)
class Claim:
    version: Version
    lease: Lease
    state: Checkpoint | None  # to go on from


@contextmanager
def claimed(request: Request) -> Iterator[Claim]:
    settings = request.settings
    logs = Destination.at(settings.logs_folder, settings.staging_dir)
    logs.check_writable(0, "the logs")
    version = _resumable(logs, request) if settings.resume else None
    if version:
        lease = Lease(version.folder.local / _LEASE)
        lease.acquire(str(version.folder))
    else:
        version, lease = _new_version(logs)
    try:
        sweep_drafts(version.folder.local)
        yield Claim(version, lease, version.newest_state())
    finally:
        lease.release()


def as_first_asked(request: Request) -> Request:
    """--init-from may name the project that the new fit joins, and so comes to name that fit.

    With --resume it keeps its first meaning, or a job that is requeued would fit all over again.
    """
    settings, start = request.settings, request.start
    if not (settings.resume and start and settings.init_from):
        return request
    logs = Destination.at(settings.logs_folder, settings.staging_dir)
    if not logs.local.resolve().is_relative_to(Path(settings.init_from).resolve()):
        return request
    with suppress(InputError):
        finished = (
            (version.record(), read_checkpoint(final.local))
            for version in versions(logs).values()
            if (final := version.final_checkpoint()) and final.retrieve()
        )
        for (record, newest), (_, before) in islice(pairwise(finished), 1):
            first = replace(request, start=before)
            if newest.digest == start.digest and record and first.is_answered_by(record):
                return first
    return request


def _resumable(logs: Destination, request: Request) -> Version | None:
    found = versions(logs)
    for version in found.values():
        record = None
        with suppress(DamagedFile):
            record = version.record()
        if record and request.is_answered_by(record):
            return version
        if record and _restates(request, record, version):
            return version
        if not record and (record := _rebuilt(version, request)) and request.is_answered_by(record):
            warn(f"The fit.json of {version.folder} was damaged or gone, and is made anew.")
            version.write_record(record)
            return version
    if found:
        note(f"No fit in {logs} has these settings and subtomograms, so a new one starts.")
    return None


def _restates(request: Request, record: FitRecord, version: Version) -> bool:
    """Whether the command only spells out what that fit chose by itself."""
    for left_out in request.ways_to_leave_out():
        if request.without(left_out).is_answered_by(record):
            with suppress(InputError):
                state = version.newest_state()
                return bool(state and state.fit and request.agrees(state.fit.plan, left_out))
    return False


def _rebuilt(version: Version, request: Request) -> FitRecord | None:
    with suppress(InputError):
        if (state := version.newest_state()) and state.fit:
            return request.record_of(state.fit)
    return None


def _new_version(logs: Destination) -> tuple[Version, Lease]:
    """The next number; the last one again if its fit ended before it wrote anything."""
    with leased(logs.local / _LEASE, str(logs)):
        number = max(versions(logs), default=0)
        while True:
            folder = logs / f"version_{number}"
            lease = Lease(folder.local / _LEASE)
            unused = all(name.startswith(".") for name in folder.names())
            if (
                unused
                and (folder / ".claimed").claim()
                and make_folder(folder.local)
                and lease.try_acquire()
            ):
                return Version(folder), lease
            number += 1
