import json
import os
import resource
import subprocess
import sys
import time

import pytest

from ddw.errors import StorageError
from ddw.storage.atomic import check_space, write_file
from ddw.storage.lease import STALE_SECONDS, Lease, leased

COUNT_UNDER_LEASE = """
import os, sys, time
from pathlib import Path
from ddw.storage.lease import leased
folder = Path(sys.argv[1])
for turn in range(10):
    with leased(folder / "lease", "the counter"):
        count = int((folder / "counter").read_text())
        time.sleep(0.005)
        (folder / "counter").write_text(str(count + 1))
        if turn == 9:
            os._exit(0)
"""


def test_one_process_holds_a_lease_at_a_time_though_each_dies_with_it(tmp_path):
    (tmp_path / "counter").write_text("0")
    command = [sys.executable, "-c", COUNT_UNDER_LEASE, tmp_path]
    for process in [subprocess.Popen(command) for _ in range(4)]:
        assert process.wait(120) == 0
    assert (tmp_path / "counter").read_text() == "40"


def test_a_lease_of_another_node_is_taken_only_once_its_heartbeat_is_old(tmp_path):
    first, second, owner = Lease(tmp_path / "a"), Lease(tmp_path / "a"), tmp_path / "a/owner.json"
    assert first.try_acquire()
    owner.write_text(json.dumps(json.loads(owner.read_text()) | {"machine": "elsewhere"}))
    assert not second.try_acquire()
    os.utime(owner, (time.time() - STALE_SECONDS - 1,) * 2)
    assert second.try_acquire()
    with pytest.raises(StorageError, match="taken over"):
        first.check()
    first.release()
    second.check()
    second.release()
    assert not list(tmp_path.iterdir())


def test_a_wait_says_for_whom_how_long_and_what_to_do(tmp_path, capsys, monkeypatch):
    held, said = Lease(tmp_path / "lease"), []
    assert held.try_acquire()

    def release_once_told(_):
        said.append(capsys.readouterr().err)
        if said[-1]:
            held.release()

    monkeypatch.setattr("ddw.storage.lease.time.sleep", release_once_told)
    with leased(held.folder, "the project"):
        for fact in (str(os.getpid()), "the project", "within 90 s", f"remove {held.folder}"):
            assert fact in said[-1]


def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(tmp_path):
    write_file(tmp_path / "file", b"old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**24, limits[1]))
    try:
        with pytest.raises(StorageError, match=f"Cannot write {tmp_path}/file"):
            write_file(tmp_path / "file", bytes(2**25))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_space_and_folders_are_checked_before_the_work(tmp_path):
    with pytest.raises(StorageError, match="free, but the subtomograms would take"):
        check_space(tmp_path, 1e18, "the subtomograms")
    (tmp_path / "file").touch()
    with pytest.raises(StorageError, match="file/sub"), leased(tmp_path / "file/sub/lease", "it"):
        pass


def test_what_a_kill_left_of_a_released_lease_goes_with_the_next(tmp_path, monkeypatch):
    with monkeypatch.context() as killed:
        killed.setattr("shutil.rmtree", lambda *_, **__: None)
        with leased(tmp_path / ".lease", "the fit"):
            pass
    assert list(tmp_path.iterdir())
    with leased(tmp_path / ".lease", "the fit"):
        pass
    assert not list(tmp_path.iterdir())
