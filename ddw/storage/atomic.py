"""Whole or absent: every file is written under a temporary name, synced, and then renamed.

`write_file` is the atomic write. `Draft` is the same in steps, for a file that several ranks write.
"""

import itertools
import os
import secrets
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from ddw import heartbeat
from ddw.errors import StorageError, writing
from ddw.formatting import size_text

Bytes = bytes | memoryview
# File systems allow 255 bytes, and ddw adds endings to a result's name.
MAX_NAME_BYTES = 240

_SUFFIX = ".ddw-partial"


@dataclass(frozen=True)
class Draft:
    """A file under its temporary name. Several processes may each write their own ranges of it."""

    path: Path
    temporary: Path

    @classmethod
    def begin(cls, path: Path, folder: Path | None = None) -> Self:
        """`folder` holds the temporary file, and must be on the file system of `path`."""
        temporary = (folder or path.parent) / f".{secrets.token_hex(8)}{_SUFFIX}"
        with writing(path):
            temporary.touch(exist_ok=False)
        return cls(path, temporary)

    def write(self, ranges: Iterable[tuple[int, Bytes]]) -> None:
        """Put each run of bytes at its offset, and see it onto the disk."""
        with writing(self.path), self.temporary.open("r+b") as stream:
            for offset, content in ranges:
                stream.seek(offset)
                stream.write(content)
                heartbeat.beat()
            stream.flush()
            os.fsync(stream.fileno())

    def commit(self, keep_old: bool = False, name: str | None = None) -> None:
        """Give the file its name, or another. With `keep_old`, one there is kept as `name~`."""
        path = self.path.with_name(name or self.path.name)
        with writing(path):
            if keep_old and path.exists():
                os.replace(path, path.with_name(path.name + "~"))
            os.replace(self.temporary, path)
        sync_folder(path.parent)

    def discard(self) -> None:
        with suppress(OSError):
            self.temporary.unlink()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.discard()


def write_file(
    path: Path, *parts: Bytes, folder: Path | None = None, keep_old: bool = False
) -> None:
    """Write `parts`, one after the other, as one atomic change."""
    sizes = [memoryview(part).nbytes for part in parts]
    with Draft.begin(path, folder) as draft:
        draft.write((sum(sizes[:index]), part) for index, part in enumerate(parts))
        draft.commit(keep_old)


def first_free(path: Path, is_ours: Callable[[Path], bool]) -> Path:
    """This name, or else the first of NAME-ddw1, NAME-ddw2 … that no file of the user's has."""
    others = (path.with_stem(f"{path.stem}-ddw{n}") for n in itertools.count(1))
    names = itertools.chain([path], others)
    return next(one for one in names if not os.path.lexists(one) or is_ours(one))


def sync_folder(folder: Path) -> None:
    """Make a rename in it outlast a power cut. Some file systems refuse, and need no sync."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def sweep_drafts(folder: Path) -> None:
    """Remove what a killed writer left. The caller must own the folder."""
    for leftover in folder.glob(f".*{_SUFFIX}"):
        leftover.unlink(missing_ok=True)


def make_folder(path: Path) -> Path:
    with writing(path):
        path.resolve().mkdir(parents=True, exist_ok=True)  # a link may lead to wiped scratch space
    return path


def check_name(name: str, source: str) -> None:
    """Refuse a name that cannot be written, before the work that ends in writing it."""
    if (length := len(os.fsencode(name))) > MAX_NAME_BYTES:
        raise StorageError(
            f"The result of {source} would have a name of {length} bytes, past the limit of "
            f"{MAX_NAME_BYTES}. Give the input a shorter name, or link to it under one."
        )


def check_space(folder: Path, needed: float, purpose: str) -> None:
    """Refuse work that cannot be written to `folder`, before it starts."""
    with writing(folder):
        Draft.begin(folder, make_folder(folder)).discard()
        free = shutil.disk_usage(folder).free
    if free < needed:
        raise StorageError(
            f"{folder} has {size_text(free)} free, but {purpose} would take {size_text(needed)}. "
            "Free some space, or choose another folder."
        )
