"""Choosing a fit's version_N: a new one, or with --resume the one that it was in."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from ddw.console import note, warn
from ddw.errors import InputError
from ddw.inference.checkpoint import Checkpoint, read_checkpoint
from ddw.inference.versions import RESUME_STATE, Version, versions
from ddw.physics.wedge import Wedge
from ddw.settings.groups import Computing, Project, Wedges
from ddw.settings.stages import FitSettings
from ddw.storage.atomic import make_folder, sweep_drafts
from ddw.storage.lease import Lease, leased
from ddw.storage.remote import Destination
from ddw.subtomos.folder import CubeFolder

_LEASE = ".lease"
_NO_EFFECT_ON_MODEL = {
    *Computing.model_fields,
    *Project.model_fields,
    *Wedges.model_fields,
    *("subtomo_dir", "logdir", "logger", "resume", "batch_size", "recipe"),
    *("save_n_models_with_lowest_fitting_loss", "save_n_models_with_lowest_val_loss"),
}


@dataclass(frozen=True)
class Claim:
    version: Version
    lease: Lease
    request: str
    state: Checkpoint | None  # to go on from


def request_of(
    settings: FitSettings, folder: CubeFolder, wedges: Sequence[Wedge], start: Checkpoint | None
) -> str:
    """Equal for two commands that ask for the same fit."""
    options = settings.model_dump(mode="json", exclude=_NO_EFFECT_ON_MODEL, exclude_defaults=True)
    options |= dict.fromkeys(
        options.keys() & {"init_from", "resume_from_checkpoint"}, start and start.digest
    )
    facts = [options, settings.asked_recipe or "tuned", folder.identity, [w.limits for w in wedges]]
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:16]


@contextmanager
def claimed(settings: FitSettings, request: str, ranks: int) -> Iterator[Claim]:
    logs = Destination.at(settings.logs_folder, settings.staging_dir)
    logs.check_writable(0, "the logs")
    version = _resumable(logs, settings, request, ranks) if settings.resume else None
    if version:
        lease = Lease(version.folder.local / _LEASE)
        lease.acquire(str(version.folder))
    else:
        version, lease = _new_version(logs)
    try:
        sweep_drafts(version.folder.local)
        yield Claim(version, lease, request, _newest_state(version))
    finally:
        lease.release()


def _resumable(
    logs: Destination, settings: FitSettings, request: str, ranks: int
) -> Version | None:
    found = versions(logs)
    for version in found.values():
        record = version.record()
        if record and record.request == request:
            same_batch = (settings.batch_size or 0) * ranks == record.global_batch
            if same_batch or settings.batch_size == record.batch_size:
                return version
    if found:
        note(f"No fit in {logs} has these settings and cubes, so a new one starts.")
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


def _newest_state(version: Version) -> Checkpoint | None:
    damage = None
    for file in [version.folder / RESUME_STATE, *reversed(version.checkpoints("epoch"))]:
        if file.retrieve(fresh=True):
            try:
                state = read_checkpoint(file.local)
            except InputError as error:
                damage = damage or error
                continue
            if damage:
                warn(f"{damage} Going on from {file}.")
            return state
    if damage:
        raise InputError(f"{damage} No older state is whole; leave out --resume to start afresh.")
    return None
