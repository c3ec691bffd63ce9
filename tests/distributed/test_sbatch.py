"""docs/slurm/run.sbatch under bash, with programs that record how they were called."""

import os
import subprocess
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "docs/slurm/run.sbatch"


@pytest.mark.parametrize(("status", "requeued"), [(0, False), (1, False), (75, True)])
def test_only_a_run_that_was_stopped_is_requeued(tmp_path, status, requeued):
    for program, code in (("srun", status), ("scontrol", 0)):
        path = tmp_path / program
        path.write_text(f'#!/bin/sh\nprintf "%s\\n" "$@" > "$0.called"\nexit {code}\n')
        path.chmod(0o755)
    job = {"SLURM_JOB_ID": "77", "SLURM_CPUS_PER_TASK": "8"}
    environ = job | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    assert subprocess.run(["bash", SCRIPT, "my halves"], env=environ).returncode == status
    words = (tmp_path / "srun.called").read_text().splitlines()
    assert words[-3:] == ["ddw", "run", "my halves"]
    assert "--cpus-per-task=8" in words
    assert (tmp_path / "scontrol.called").exists() == requeued
