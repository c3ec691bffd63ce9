"""Whole or absent, for a result that is a folder of files."""

import os
import secrets
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from ddw import heartbeat
from ddw.errors import writing
from ddw.storage.atomic import sync_folder


@dataclass(frozen=True)
class FolderDraft:
    """A folder under its temporary name. It is to a folder what `Draft` is to a file."""

    path: Path
    temporary: Path

    @classmethod
    def begin(cls, path: Path, folder: Path | None = None) -> Self:
        temporary = (folder or path.parent) / f".{secrets.token_hex(8)}.ddw-folder"
        with writing(path):
            temporary.mkdir()
        return cls(path, temporary)

    def commit(self, keep_old: bool = False, name: str | None = None) -> None:
        """A rename cannot replace a folder, so what is there is first moved aside."""
        path = self.path.with_name(name or self.path.name)
        replaced = path.with_name(path.name + "~") if keep_old else path
        with writing(path):
            for part in self.temporary.rglob("*"):
                sync_folder(part)
                heartbeat.beat()
            trash = FolderDraft.begin(path, self.temporary.parent)
            if os.path.lexists(path):
                if os.path.lexists(replaced):
                    os.rename(replaced, trash.temporary / "replaced")
                if keep_old:
                    os.rename(path, replaced)
            os.rename(self.temporary, path)
        sync_folder(path.parent)
        trash.discard()

    def discard(self) -> None:
        shutil.rmtree(self.temporary, ignore_errors=True)
