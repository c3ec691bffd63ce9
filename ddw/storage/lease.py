"""Ownership between unrelated processes: an atomic mkdir, with a heartbeat in it.

This needs no file locks, so it holds on NFS and Lustre.
"""

import json
import os
import secrets
import shutil
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from ddw import heartbeat
from ddw.errors import StorageError, writing
from ddw.events import note
from ddw.storage.atomic import write_file

HEARTBEAT_SECONDS = 5.0
STALE_SECONDS = 90.0  # above the 60 s for which NFS may cache a file's date
_EVICTION_SECONDS = 10.0
_OWNER = "owner.json"


class Lease:
    """The right to change what `folder` guards. What else is put in the folder goes with it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._token = secrets.token_hex(8)
        self._released = threading.Event()

    def try_acquire(self) -> bool:
        with writing(self.folder):
            reclaim(self.folder)
            try:
                self.folder.resolve().mkdir(parents=True)
            except (FileExistsError, FileNotFoundError):  # the latter: its parent was just tidied
                return False
        owner = {
            "token": self._token,
            "host": socket.gethostname(),
            "machine": _machine(),
            "pid": os.getpid(),
            "born": _birth(os.getpid()),
        }
        write_file(self.folder / _OWNER, json.dumps(owner).encode())
        threading.Thread(target=self._keep_beating, daemon=True).start()
        return True

    def acquire(self, purpose: str) -> None:
        """Wait for as long as a live process holds the lease."""
        polls = 0
        while not self.try_acquire():
            if (polls := polls + 1) == 10:
                note(
                    f"Waiting for {holder(self.folder)}, which is using {purpose}, for as long as "
                    f"it runs. If it has ended, this goes on within {STALE_SECONDS:.0f} s. If it "
                    f"hangs, end it, or remove {self.folder}."
                )
            heartbeat.beat()
            time.sleep(0.1)

    def check(self) -> None:
        """Call before a change that cannot be undone: a frozen process may have been replaced."""
        if _owner(self.folder).get("token") != self._token:
            raise StorageError(
                f"{self.folder} was removed, or taken over while this process was frozen. "
                "Run the command again."
            )

    def release(self) -> None:
        self._released.set()
        if _owner(self.folder).get("token") == self._token:
            _remove(self.folder)

    def _keep_beating(self) -> None:
        while not self._released.wait(HEARTBEAT_SECONDS):
            with suppress(OSError):
                os.utime(self.folder / _OWNER)


@contextmanager
def leased(folder: Path, purpose: str) -> Iterator[Lease]:
    lease = Lease(folder)
    try:
        lease.acquire(purpose)
        yield lease
    finally:
        lease.release()


def holder(folder: Path) -> str:
    owner = _owner(folder)
    return f"process {owner['pid']} on {owner['host']}" if owner else "another process"


def live_leases(parent: Path) -> list[Path]:
    """The leases in `parent` whose owners live. The others are removed."""
    _sweep(parent)
    for folder in parent.glob("*"):
        with suppress(OSError):
            reclaim(folder)
    return [folder for folder in parent.glob("[!.]*") if not _stale(folder, _owner(folder))]


def reclaim(folder: Path) -> None:
    """Remove a dead owner's lease. Of the processes that try at once, one does."""
    owner = _owner(folder)
    if not _stale(folder, owner):
        return
    eviction = folder / f"evicting-{owner.get('token')}"
    with suppress(FileNotFoundError):
        try:
            eviction.mkdir()
        except FileExistsError:
            if _age(eviction, folder) > _EVICTION_SECONDS:  # that process died too
                eviction.rmdir()
            return
        if _owner(folder) == owner:
            _remove(folder)


def _stale(folder: Path, owner: dict) -> bool:
    with suppress(OSError):
        if not owner:
            beating = folder / _OWNER if (folder / _OWNER).exists() else folder
            return _age(beating, folder) > STALE_SECONDS
        if owner["machine"] == _machine():
            return _birth(owner["pid"]) != owner["born"]
        return _age(folder / _OWNER, folder) > STALE_SECONDS
    return False


def _age(path: Path, lease: Path) -> float:
    """By the file system's clock, which need not be this node's."""
    try:
        os.utime(lease.parent)
        now = lease.parent.stat().st_mtime
    except PermissionError:
        now = time.time()
    return now - path.stat().st_mtime


def _owner(folder: Path) -> dict:
    """Empty if the file is absent or damaged."""
    with suppress(OSError, ValueError, TypeError, RecursionError):
        owner = dict(json.loads((folder / _OWNER).read_bytes()))
        if {"token", "host", "machine", "born"} <= owner.keys() and type(owner.get("pid")) is int:
            return owner
    return {}


def _machine() -> str:
    """Equal for processes that see each other's ids: the same boot, user and pid namespace."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.getuid()} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return socket.gethostname()


def _birth(pid: int) -> float | None:
    """Tells a process from a later one with its id; None once it has ended."""
    with suppress(psutil.Error, OSError, ValueError, OverflowError):
        process = psutil.Process(pid)
        if process.status() == psutil.STATUS_ZOMBIE:
            return None
        if psutil.LINUX:  # ticks since boot, which setting the clock does not move
            return float(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[19])
        return float(process.create_time())
    return None


def _remove(folder: Path) -> None:
    released = folder.with_name(f".released-{secrets.token_hex(8)}")
    with suppress(OSError):
        folder.rename(released)
    _sweep(folder.parent)


def _sweep(parent: Path) -> None:
    """Released leases, also those of a process that was killed while it removed one."""
    with suppress(OSError):
        for released in parent.glob(".released-*"):
            shutil.rmtree(released, ignore_errors=True)
