"""Whole or absent: every file is written under a temporary name, synced, and then renamed."""

import os
import secrets
import shutil
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from ddw import pulse
from ddw.console import size_text
from ddw.errors import StorageError, writing

Bytes = bytes | memoryview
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
                pulse.beat()
            stream.flush()
            os.fsync(stream.fileno())

    def commit(self, keep_old: bool = False) -> None:
        """Give the file its name. With `keep_old`, a file already there is kept as `name~`."""
        with writing(self.path):
            if keep_old and self.path.exists():
                os.replace(self.path, self.path.with_name(self.path.name + "~"))
            os.replace(self.temporary, self.path)

    def discard(self) -> None:
        with suppress(OSError):
            self.temporary.unlink()


def write_file(
    path: Path, *parts: Bytes, folder: Path | None = None, keep_old: bool = False
) -> None:
    """Write `parts`, one after the other, as one atomic change."""
    sizes = [memoryview(part).nbytes for part in parts]
    draft = Draft.begin(path, folder)
    try:
        draft.write((sum(sizes[:index]), part) for index, part in enumerate(parts))
        draft.commit(keep_old)
    finally:
        draft.discard()


def sweep_drafts(folder: Path) -> None:
    """Remove what a killed writer left. The caller must own the folder."""
    for leftover in folder.glob(f".*{_SUFFIX}"):
        leftover.unlink(missing_ok=True)


def make_folder(path: Path) -> Path:
    with writing(path):
        path.resolve().mkdir(parents=True, exist_ok=True)  # a link may lead to wiped scratch space
    return path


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
