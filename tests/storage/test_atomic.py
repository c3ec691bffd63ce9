import os
from pathlib import Path

from ddw.storage.atomic import write_file


def test_a_file_is_synced_before_it_has_its_name_and_its_folder_after(tmp_path, monkeypatch):
    file, seen = tmp_path / "file", []

    def fsync(descriptor):
        synced = Path(f"/proc/self/fd/{descriptor}").resolve()
        seen.append((synced.read_bytes() if synced.is_file() else synced, file.exists()))

    monkeypatch.setattr(os, "fsync", fsync)
    write_file(file, b"all ", b"of it")
    assert seen == [(b"all of it", False), (tmp_path.resolve(), True)]
