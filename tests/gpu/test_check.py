"""`make gpu-check`, as far as the CPU allows."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import gpu


def test_overlapping_kernels_are_counted_once():
    assert gpu.covered([(5, 6), (0, 2), (1, 3), (1, 2)]) == 4


def test_without_a_gpu_the_file_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu.torch.cuda, "device_count", lambda: 0)
    with pytest.raises(gpu.typer.Exit) as ending:
        gpu.main(tmp_path / "found.json")
    assert ending.value.exit_code == 1
    assert "sees no GPU" in json.loads((tmp_path / "found.json").read_text())["machine"]["error"]


def test_a_check_that_hangs_is_ended_and_recorded(monkeypatch):
    monkeypatch.setitem(gpu.CHECKS, "busy", (gpu.busy, 0))
    found = gpu.in_own_process("busy", cpu=True)
    assert (found["passed"], found["error"]) == (False, "took too long")


@pytest.mark.slow
def test_a_rehearsal_passes_every_check_and_writes_one_file(tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu", "--cpu", "--output", tmp_path / "found.json"]
    code = subprocess.run(command, cwd=Path(__file__).parents[2]).returncode
    (file,) = tmp_path.iterdir()
    found = json.loads(file.read_text())
    assert code == 0, file.read_text()
    assert all(found[name]["passed"] for name in gpu.CHECKS)
    assert found["busy"]["wedge updates"] == 1
    assert 0 < found["busy"]["seconds in wedge updates"] < found["busy"]["seconds"]
