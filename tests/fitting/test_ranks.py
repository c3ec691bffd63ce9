"""Several ranks fit what one does, and never meet in a file."""

import json
import shutil
import subprocess
import sys
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

import pytest

import ddw
from tests.support import (
    RECIPES,
    TINY_SUBTOMOS,
    assert_same_model,
    contents,
    finish,
    halves_in,
    metrics,
    run_command,
    started,
    tiny_fit,
    with_hook,
)

pytestmark = pytest.mark.slow


def assert_same_fit(first, second):
    assert_same_model(first, second)
    rows = [metrics(Path(checkpoint).parents[2]) for checkpoint in (first, second)]
    for one, other in zip(*rows, strict=True):
        assert one == pytest.approx(other, rel=2e-3, abs=1e-5)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("ranks", [2, 3])
def test_f2_ranks_fit_what_one_does_though_they_do_not_divide_the_subtomos(
    subtomos, tmp_path, recipe, ranks
):
    where = {"subtomo_dir": subtomos, "logdir": tmp_path}
    one = ddw.fit_model(**tiny_fit(recipe, batch_size=6), **where)
    several = ddw.fit_model(**tiny_fit(recipe, batch_size=6 // ranks, num_processes=ranks), **where)
    assert_same_fit(one, several)


def test_ranks_fit_what_one_does_when_subtomos_are_filled_in_turns(many_subtomos, tmp_path):
    options = tiny_fit("matched", **many_subtomos, logdir=tmp_path)
    several = ddw.fit_model(**options | {"batch_size": 6, "num_processes": 2})
    assert_same_fit(ddw.fit_model(**options), several)


def test_ranks_that_accumulate_unequal_numbers_of_parts_fit_what_one_does(subtomos, tmp_path):
    """As after a resume on fewer GPUs. Of seven subtomograms, one rank has four and one three."""
    in_parts = """
from ddw.fitting.step import Stepper
make = Stepper.__init__
Stepper.__init__ = lambda *arguments: make(*arguments[:-1], 1)
"""
    options = tiny_fit("matched", batch_size=8, subtomo_dir=subtomos, logdir=tmp_path)
    code, output = run_command(
        "fit-model",
        options | {"batch_size": 4, "num_processes": 2},
        environ=with_hook(tmp_path / "hook", in_parts),
    )
    assert code == 0, output
    assert_same_fit(ddw.fit_model(**options), output.split()[-1])


def test_f2_without_the_empty_step_the_ranks_fall_out_of_step(subtomos, tmp_path):
    skip_empty_steps = """
import torch
from ddw.fitting.step import Stepper
step = Stepper.step
Stepper.step = lambda it, batch, *a: step(it, batch, *a) if batch.weight else torch.zeros(())
"""
    options = tiny_fit(
        "matched",
        batch_size=3,
        num_processes=2,
        stall_timeout=10,
        subtomo_dir=shutil.copytree(subtomos, tmp_path / "cubes"),
        logdir=tmp_path,
    )
    code, output = run_command(
        "fit-model", options, environ=with_hook(tmp_path / "hook", skip_empty_steps)
    )
    assert code != 0
    assert "Fitting in" in output


def test_a_script_with_no_main_guard_fits_one_subtomo_on_two_ranks_without_validation(
    phantom, tmp_path
):
    one_subtomo = TINY_SUBTOMOS | {"max_subtomos": 1, "val_fraction": 0, "project_dir": "p"}
    files = {name: [str(path) for path in paths] for name, paths in halves_in(phantom).items()}
    script = f"""
import ddw
print("the script runs")
ddw.prepare_data(**{files | one_subtomo!r})
ddw.fit_model(project_dir="p", **{tiny_fit("paper", num_processes=2)!r})
"""
    (tmp_path / "script.py").write_text(script)
    result = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert (result.returncode, result.stdout) == (0, "the script runs\n"), result.stderr
    assert (tmp_path / "p/logs/version_0/checkpoints/epoch/epoch=2.ckpt").exists()


# Every open and rename, as the interpreter reports it. Rank 1 is slow to write its subtomograms.
RECORDER = """
import json, os, sys, time
from ddw.fitting import wedge_update
from ddw.fitting.fit import Fit
from ddw.distributed.world import World
log, epoch = os.open(os.environ["LOG"], os.O_WRONLY | os.O_APPEND | os.O_CREAT), [None]

def record(kind, path):
    if str(path).startswith(os.environ["PROJECT"]):
        os.write(log, (json.dumps([kind, str(path), os.getpid(), epoch[0]]) + "\\n").encode())

def audit(event, arguments):
    if event == "open":
        record("write" if arguments[2] & (os.O_WRONLY | os.O_RDWR) else "read", arguments[0])
    elif event == "os.rename":
        record("commit", arguments[1])

if "ddw.distributed.worker" in sys.orig_argv:
    sys.addaudithook(audit)
read, end, write = Fit._read, Fit._end_epoch, wedge_update.write_subtomo

def reading(fit, draws):
    epoch[0] = fit.state.epoch
    return read(fit, draws)

def ending(fit):
    epoch[0] = None
    end(fit)

def writing(path, subtomo):
    time.sleep(0.15 * (sys.orig_argv[-1] == "1"))
    write(path, subtomo)

Fit._read, Fit._end_epoch, wedge_update.write_subtomo = reading, ending, writing
exists = os.path.exists

def awaiting(path):
    record("read" if exists(path) else "early", path)
    return await_file(path)

from ddw.subtomos import dataset
await_file, dataset.await_file = dataset.await_file, awaiting
"""
NO_SAMPLER = """
from ddw.threads import read_ahead
World.loader = lambda world, items, read, threads=0: read_ahead(items, read, threads)
"""
NO_BARRIER = """
class Alone:
    def __init__(self, world): self.world = world
    def __getattr__(self, name): return getattr(self.world, name)
    def all_gather(self, value): return [value]
    def barrier(self): pass
from ddw.fitting import fit
update = fit.update_wedges
fit.update_wedges = lambda *a: update(*a[:4], Alone(a[4]), *a[5:])

def late(path, subtomo):  # rank 1 writes once rank 0 has looked, however busy the machine is
    deadline = time.monotonic() + 20 * (sys.orig_argv[-1] == "1")
    while time.monotonic() < deadline and '"early"' not in open(os.environ["LOG"]).read():
        time.sleep(0.05)
    write(path, subtomo)

wedge_update.write_subtomo = late
"""


def violations(events):
    writers, generations_read, found = defaultdict(set), defaultdict(set), set()
    for kind, path, process, epoch in events:
        if kind == "commit":
            writers[path].add(process)
        if kind == "write" and not path.endswith(".ddw-partial"):
            found.add("written in place")
        if kind == "early" or (kind == "read" and path.endswith(".ddw-partial")):
            found.add("read before it was whole")
        if kind == "read" and epoch is not None and "generation-" in path:
            generations_read[epoch].add(Path(path).parent)
    if any(len(processes) > 1 for processes in writers.values()):
        found.add("two writers")
    if any(len(folders) > 1 for folders in generations_read.values()):
        found.add("two generations")
    assert (
        len({p for path, processes in writers.items() if "generation-" in path for p in processes})
        == 2
    )
    assert len(generations_read) == 2
    return found


@pytest.mark.parametrize(
    ("recipe", "sabotage", "expected"),
    [
        pytest.param("paper", "", set(), id="paper"),
        pytest.param("matched", "", set(), id="matched"),
        pytest.param("paper", NO_SAMPLER, {"two writers"}, id="no sampler"),
        pytest.param("matched", NO_BARRIER, {"read before it was whole"}, id="no barrier"),
    ],
)
def test_f1_one_writer_a_file_and_whole_updates(subtomos, tmp_path, recipe, sabotage, expected):
    project = tmp_path / "project"
    shutil.copytree(subtomos, project / "subtomos")
    environ = with_hook(tmp_path / "hook", RECORDER + sabotage)
    environ |= {"LOG": str(tmp_path / "log"), "PROJECT": str(project)}
    # One step takes all subtomograms, so rank 0 needs some of rank 1's before DDP makes it wait.
    options = tiny_fit(recipe, num_processes=2, batch_size=4, project_dir=project)
    code, output = run_command("fit-model", options, environ=environ)
    assert code == 0, output
    assert violations(map(json.loads, (tmp_path / "log").read_text().splitlines())) == expected
    assert contents(project / "subtomos") == contents(subtomos)


# Both fits list the log folder before either goes on, if nothing keeps them apart.
RACE = """
import contextlib, os, time
from ddw.fitting import claiming
listing = claiming.versions
def slowly(logs):
    found = listing(logs)
    time.sleep(0.5)
    return found
claiming.versions = slowly
meeting = os.environ["MEETING"]
open(f"{meeting}/{os.getpid()}", "w").close()
while len(os.listdir(meeting)) < 2:
    time.sleep(0.01)
"""
NO_CLAIM = """
def unguarded(logs):
    folder = logs / f"version_{len(slowly(logs))}"
    open(f"{meeting}/listed-{os.getpid()}", "w").close()
    while len(os.listdir(meeting)) < 4:
        time.sleep(0.01)
    lease = claiming.Lease(folder.local / f".{os.getpid()}")
    lease.acquire("it")
    return claiming.Version(folder), lease
claiming._new_version = unguarded
"""


@pytest.mark.parametrize("guarded", [True, False])
def test_f4_two_fits_at_once_get_their_own_versions(subtomos, models, tmp_path, guarded):
    (tmp_path / "meeting").mkdir()
    environ = with_hook(tmp_path / "hook", RACE + ("" if guarded else NO_CLAIM))
    environ["MEETING"] = str(tmp_path / "meeting")
    recipes = RECIPES[:2]
    with ExitStack() as stack:
        options = [
            tiny_fit(r, num_epochs=4, subtomo_dir=subtomos, logdir=tmp_path / "logs")
            for r in recipes
        ]
        fits = [stack.enter_context(started("fit-model", one, environ=environ)) for one in options]
        outputs = [finish(process)[1] for process in fits]
    assert len(list((tmp_path / "logs").glob("version_*"))) == (2 if guarded else 1)
    for recipe, output in zip(recipes, outputs, strict=True) if guarded else ():
        assert_same_fit(output.split()[-1], models[recipe])
