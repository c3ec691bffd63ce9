"""Replacing the subtomograms in a folder, and keeping that from happening under a fit.

New ones are staged inside the folder, so it may be a symlink or a mount point. They are whole
once the staged manifest exists. From then on anyone who holds the writer's lease finishes the
swap, and the manifest moves last.
"""

import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ddw.errors import InputError, StorageError, writing
from ddw.storage.atomic import sync_folder
from ddw.storage.lease import Lease, holder, leased, live_leases
from ddw.subtomos.manifest import MANIFEST, SPLITS, Split

PRIVATE = ".ddw"


def half_folder(root: Path, split: Split, half: int) -> Path:
    return root / f"{split}_subtomos" / f"subtomo{half}"


def half_folders(root: Path) -> list[Path]:
    return [half_folder(root, split, half) for split in SPLITS for half in (0, 1)]


def staging_folder(root: Path) -> Path:
    return root / PRIVATE / "staging"


def holds_subtomos(root: Path) -> bool:
    return (root / MANIFEST).exists() or any(any(part.glob("*.pt")) for part in half_folders(root))


@contextmanager
def as_writer(root: Path) -> Iterator[Lease]:
    """Wait for other writers, and finish or clear away what a killed one left."""
    try:
        with leased(root / PRIVATE / "writer", str(root)) as lease:
            _settle(root)
            try:
                yield lease
            except BaseException:
                if not (staging_folder(root) / MANIFEST).exists():
                    lease.check()
                    shutil.rmtree(staging_folder(root), ignore_errors=True)
                raise
    finally:
        _tidy(root)


@contextmanager
def as_reader(root: Path) -> Iterator[None]:
    """Keep prepare-data from replacing the subtomograms. A read-only folder is taken as it is."""
    if not root.is_dir():
        raise InputError(f"{root} does not exist. Run prepare-data first, or check --subtomo-dir.")
    lease = Lease(root / PRIVATE / "readers" / secrets.token_hex(8))
    try:
        with suppress(StorageError), as_writer(root):
            live_leases(lease.folder.parent)  # clears what dead fits left
            lease.acquire(str(root))
        if (staging_folder(root) / MANIFEST).exists():
            raise InputError(f"prepare-data did not finish in {root}. Run it again.")
        yield
    finally:
        lease.release()
        _tidy(root)


def require_replaceable(root: Path) -> None:
    if readers := live_leases(root / PRIVATE / "readers"):
        raise StorageError(
            f"A fit ({holder(readers[0])}) is reading the subtomograms in {root}. "
            "Wait for it to end, or choose another folder."
        )
    for part in half_folders(root):
        if part.is_symlink() or part.parent.is_symlink():
            raise StorageError(
                f"{part} is reached through a link. Link the whole of {root} instead."
            )
        for path in part.glob("*"):
            if not re.fullmatch(r"\d+\.pt", path.name):
                raise StorageError(
                    f"{path} is not a subtomogram, and would be lost. Move it away first."
                )


def swap_in(root: Path) -> None:
    """Put the staged subtomograms in place. Safe to repeat from any point."""
    staging = staging_folder(root)
    with writing(root):
        (root / MANIFEST).unlink(missing_ok=True)
        for index, (new, old) in enumerate(
            zip(half_folders(staging), half_folders(root), strict=True)
        ):
            if new.exists():
                if old.exists():
                    old.rename(staging / f"replaced-{index}")
                old.parent.mkdir(exist_ok=True)
                new.rename(old)
        os.replace(staging / MANIFEST, root / MANIFEST)
    sync_folder(root)
    shutil.rmtree(staging, ignore_errors=True)


def _settle(root: Path) -> None:
    if (staging_folder(root) / MANIFEST).exists():
        swap_in(root)
    shutil.rmtree(staging_folder(root), ignore_errors=True)


def _tidy(root: Path) -> None:
    for folder in (root / PRIVATE / "readers", root / PRIVATE):
        with suppress(OSError):
            folder.rmdir()
