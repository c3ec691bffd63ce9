"""Choosing a fit's version_N: a new one, or with --resume the one that it was in."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from ddw.checkpoints.checkpoint import Checkpoint
from ddw.checkpoints.versions import Version, versions
from ddw.errors import InputError
from ddw.events import note
from ddw.fitting.planning import Planner
from ddw.fitting.request import changes_since
from ddw.storage.atomic import make_folder, sweep_drafts
from ddw.storage.lease import Lease, leased
from ddw.storage.remote import Destination

_LEASE = ".lease"


@dataclass(frozen=True)
class Claim:
    version: Version
    lease: Lease
    state: Checkpoint | None  # to go on from


@contextmanager
def claimed(asked: Planner) -> Iterator[Claim]:
    settings = asked.settings
    logs = Destination.at(settings.logs_folder, settings.staging_dir)
    logs.check_writable(0, "the logs")
    version = _resumable(logs, asked) if settings.resume else None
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


def _resumable(logs: Destination, asked: Planner) -> Version | None:
    """The newest fit that was made from what this command asks for."""
    changes: list[list[str]] = []
    for version in versions(logs).values():
        with suppress(InputError):
            if earlier := version.request(asked.folder.root):
                changes.append(changes_since(earlier, asked))
                if not changes[-1]:
                    return version
    if changes:
        note(f"A new fit starts. The newest in {logs} differs in: {', '.join(changes[0])}.")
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
