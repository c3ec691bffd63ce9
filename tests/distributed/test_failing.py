"""Real processes that are stopped, killed and frozen."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack

import pytest

import ddw
from benchmarks.chaos import Chaos
from ddw.recipes.registry import NAMES
from tests.launchers import srun_tasks
from tests.support import (
    assert_same_model,
    contents,
    family,
    finish,
    flags,
    is_gone,
    metrics,
    run_command,
    same_weights,
    started,
    tiny_fit,
    wait_until,
    with_hook,
)

pytestmark = pytest.mark.slow
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]


@pytest.fixture
def options(subtomos, tmp_path):
    shutil.copytree(subtomos, tmp_path / "subtomos")
    return tiny_fit("matched", num_epochs=4, batch_size=1, project_dir=tmp_path)


def at_step(tmp_path, rank, step, action):
    return with_hook(
        tmp_path / "hook",
        f"""
import os, signal, sys, time
if "ddw.distributed.worker" in sys.orig_argv or os.environ.keys() & {{"RANK", "SLURM_PROCID"}}:
    from ddw.fitting.step import Stepper
    from torch import distributed
    take = Stepper.step
    def hooked(stepper, batch, number, progress):
        own = distributed.get_rank() if distributed.is_initialized() else 0
        if (own, number) == ({rank}, {step}):
            {action}
        return take(stepper, batch, number, progress)
    Stepper.step = hooked
""",
    )


def test_a_signal_to_one_rank_saves_and_the_fit_resumes_on_another_number(
    options, models, tmp_path
):
    environ = at_step(tmp_path, 1, 6, "os.kill(os.getpid(), signal.SIGUSR1)")
    code, output = run_command("fit-model", options | {"num_processes": 2}, environ=environ)
    assert code == 75
    assert "step 7" in output
    typed = flags(options | {"num_processes": 2})
    assert shlex.split(output.splitlines()[-1]) == ["ddw", "fit-model", *typed, "--resume"]
    assert_same_model(ddw.fit_model(**options, resume=True), models["matched"])
    assert [row["epoch"] for row in metrics(tmp_path / "logs/version_0")] == [0, 0, 1, 2, 3]


@pytest.mark.usefixtures("cold_start")
def test_ctrl_c_reaches_every_process_and_still_saves(options, tmp_path):
    with started(
        "fit-model", options | {"num_processes": 2, "num_epochs": 9999}, start_new_session=True
    ) as fit:
        wait_until((tmp_path / "logs/version_0/resume.ckpt").exists)
        os.killpg(fit.pid, signal.SIGINT)
        code, output = finish(fit)
    assert code == 75
    assert output.endswith("--resume\n")
    assert "Traceback" not in output


@pytest.mark.parametrize(
    ("rank", "action", "last_words"),
    [
        (1, "raise KeyError('the real cause')", "the real cause"),
        (0, "os.kill(os.getpid(), signal.SIGKILL)", "Rank 0 was killed"),
        (1, "os.kill(os.getpid(), signal.SIGSTOP)", "rank 1 does not answer"),
    ],
)
def test_one_ranks_fault_ends_all_with_its_cause_last(options, tmp_path, rank, action, last_words):
    options |= {"num_processes": 2, "stall_timeout": "8s"}
    with started("fit-model", options, environ=at_step(tmp_path, rank, 5, action)) as fit:
        wait_until(lambda: len(family(fit)) == 3)
        members = family(fit)
        code, output = finish(fit)
    assert code == 1
    assert last_words in output.splitlines()[-1]
    assert all(map(is_gone, members))


def test_a_long_update_on_one_rank_is_not_a_stall(options, tmp_path):
    slow = """
import sys, time
if sys.orig_argv[-1] == "1":
    from ddw.fitting import wedge_update
    write = wedge_update.write_subtomo
    wedge_update.write_subtomo = lambda *arguments: (time.sleep(3), write(*arguments))
"""
    options |= {"num_processes": 2, "num_epochs": 1, "stall_timeout": "8s"}
    code, output = run_command("fit-model", options, environ=with_hook(tmp_path / "hook", slow))
    assert code == 0, output


KILL_IN_AN_UPDATE = """
import itertools, os, signal
from ddw.storage.atomic import Draft
commit, commits = Draft.commit, itertools.count(1)
def dying(draft, *arguments):
    if draft.path.parent.name == os.environ["GENERATION"] and next(commits) == 3:
        os.kill(os.getpid(), signal.SIGKILL)
    commit(draft, *arguments)
Draft.commit = dying
"""


@pytest.mark.parametrize("ranks", [1, 2])
def test_kills_during_wedge_updates_end_with_the_bits_of_an_unbroken_fit(options, tmp_path, ranks):
    """The second comes while the resumed fit makes its generation again."""
    options |= {"num_processes": ranks, "num_epochs": 3, "save_model_every_n_epochs": 1}
    hook = with_hook(tmp_path / "hook", KILL_IN_AN_UPDATE)
    for generation in (3, 2):
        environ = hook | {"GENERATION": f"generation-{generation}"}
        code, output = run_command("fit-model", options | {"resume": True}, environ=environ)
        assert code == -signal.SIGKILL or "killed" in output, output
    assert "Resuming" in output
    assert same_weights(ddw.fit_model(**options, resume=True), ddw.fit_model(**options))
    assert metrics(tmp_path / "logs/version_0") == metrics(tmp_path / "logs/version_1")


def test_tasks_of_srun_end_together_with_no_launcher_to_help(options, tmp_path):
    hook = at_step(tmp_path, 1, 5, "os.kill(os.getpid(), signal.SIGKILL)")
    with ExitStack() as stack:
        tasks = [
            stack.enter_context(started("fit-model", options, environ=hook | task))
            for task in srun_tasks(2)
        ]
        code, output = finish(tasks[0])
    assert code == 1
    assert "Rank 1 was killed" in output.splitlines()[-1]


def test_tasks_that_do_not_share_the_subtomos_are_refused(options, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    with ExitStack() as stack:
        tasks = [
            stack.enter_context(
                started("fit-model", options | {"project_dir": "."}, environ=task, cwd=folder)
            )
            for task, folder in zip(srun_tasks(2), (tmp_path, tmp_path / "elsewhere"), strict=True)
        ]
        (code, output), (other_code, _) = map(finish, tasks)
    assert (code, other_code) == (1, 1)
    assert "Set --subtomo-dir to a folder that all nodes share" in output


def test_tasks_with_different_commands_are_refused(options):
    with ExitStack() as stack:
        tasks = [
            stack.enter_context(started("fit-model", options | {"seed": seed}, environ=task))
            for seed, task in enumerate(srun_tasks(2))
        ]
        code, output = finish(tasks[0])
    assert code == 2
    assert "different commands" in output


def test_torchrun_fits_what_one_process_does(options, models, tmp_path):
    code, output = run_command("fit-model", options, launcher=TORCHRUN)
    assert code == 0, output
    assert_same_model(tmp_path / "logs/version_0/checkpoints/epoch/epoch=3.ckpt", models["matched"])


def test_a_short_run_of_chaos(tmp_path):
    assert Chaos(tmp_path, NAMES[0], ranks=2, seed=0).survive(kills=3) == 3


def in_own_mounts(setup):
    if subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode:
        pytest.skip("cannot make a mount namespace")
    return ["unshare", "-rm", "sh", "-c", f'{setup} && exec "$@"', "sh", sys.executable]


def test_read_only_subtomos_and_a_tiny_dev_shm_are_enough(options, subtomos, tmp_path):
    folder = shlex.quote(str(tmp_path / "subtomos"))
    setup = f"mount --bind -o ro {folder} {folder} && mount -t tmpfs -o size=4k none /dev/shm"
    code, output = run_command(
        "fit-model", options | {"num_workers": 4}, launcher=in_own_mounts(setup)
    )
    assert code == 0, output
    assert contents(tmp_path / "subtomos") == contents(subtomos)


def test_a_disk_that_fills_up_is_named_and_the_last_state_survives(options, models, tmp_path):
    (tmp_path / "small").mkdir()
    fill = f"os.system('cat /dev/zero > {tmp_path}/small/filler 2> /dev/null')"
    launcher = in_own_mounts(f"mount -t tmpfs -o size=8m none {tmp_path}/small")
    environ = at_step(tmp_path, 0, 10, fill) | {"SLURM_PROCID": "0"}
    options |= {"scratch_dir": tmp_path / "small", "batch_size": 2}
    code, output = run_command("fit-model", options, launcher=launcher, environ=environ)
    assert code == 1
    assert f"Error: Cannot write {tmp_path}/small" in output.splitlines()[-1]
    assert "the disk is full" in output
    assert_same_model(ddw.fit_model(**options, resume=True), models["matched"])
