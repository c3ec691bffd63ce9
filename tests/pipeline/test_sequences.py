"""Random sequences of commands, renames, edits and kills on one project."""

import itertools
import math
import multiprocessing
import os
import shutil
import signal
from pathlib import Path
from tempfile import mkdtemp

import mrcfile
import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule
from hypothesis.stateful import run_state_machine_as_test as run_machine

import ddw
from ddw.layout import Project
from ddw.project.results import read_results
from tests.pipeline.projects import QUICK, TINY_FIT

SEED = 0  # with which the few sequences use every rule
HALVES = ("even.mrc", "odd.mrc")
GAIN = 4.0  # the nth version of any tomogram is this much larger, so a result shows whose it is
PLACES = st.sampled_from(["a", "b", "c"])
CHOICES = st.sampled_from([{}, {}, {"strength": 0.5}, {"separate_halves": True}, {"bin": 1.25}])
OWN_FILES = ["config.yaml", "config.yaml~", "masks/a.mrc", "masks/b.mrc", "logs/version_0/notes"]


def contents_of(path):
    with mrcfile.open(path) as file:
        return file.data.copy(), file.header.origin.item(), file.voxel_size.item()


def killed_at(count, command):
    """In a process of its own, which gets SIGKILL just before its nth rename."""

    def doomed():
        replace, renames = os.replace, itertools.count(1)

        def counted(*paths):
            if next(renames) == count:
                os.kill(os.getpid(), signal.SIGKILL)
            replace(*paths)

        os.replace = counted
        command()

    process = multiprocessing.get_context("fork").Process(target=doomed)
    process.start()
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL)


class Lab(RuleBasedStateMachine):
    """Every tomogram's files are called even.mrc and odd.mrc."""

    def __init__(self, phantom, model, root):
        super().__init__()
        self.root, self.model = Path(mkdtemp(dir=root)), model
        self.phantom = [mrcfile.read(phantom / half) for half in HALVES]
        self.versions, self.latest = {}, itertools.count(1)
        self.own = {}  # the user's files
        self.restored = set()  # the versions that have had a result

    @property
    def project(self):
        return self.root / "project"

    def halves(self, place):
        return [self.root / place / half for half in HALVES]

    def keep(self, *paths):
        self.own |= {path: path.read_bytes() for path in paths}

    def write(self, place):
        self.versions[place] = next(self.latest)
        (self.root / place).mkdir(exist_ok=True)
        for path, values in zip(self.halves(place), self.phantom, strict=True):
            values = values * np.float32(GAIN ** self.versions[place])
            mrcfile.write(path, values, overwrite=True, voxel_size=12.5)
        self.keep(*self.halves(place))

    @initialize()
    def collect(self):
        for place in "abc":
            self.write(place)
            self.command(place, {"model": self.model, "separate_halves": place == "a"})
        self.restored |= set(self.versions.values())

    @rule(place=PLACES, choices=CHOICES, own_fit=st.booleans())
    def run(self, place, choices=(), own_fit=False):
        fit = TINY_FIT | {"refit": True} if own_fit else {"model": self.model}
        (output,) = self.command(place, dict(choices) | fit)
        self.restored.add(self.versions[place])
        (result,) = (one for one in self.results() if one.output == output)
        anew = self.root / "anew"
        (expected,) = self.command(place, dict(choices) | {"model": result.checkpoint}, anew)
        np.testing.assert_equal(contents_of(output), contents_of(expected))
        shutil.rmtree(anew)

    @rule(place=PLACES, choices=CHOICES, own_fit=st.booleans(), count=st.integers(1, 60))
    def run_and_kill(self, place, choices, own_fit, count):
        fit = TINY_FIT | {"refit": True} if own_fit else {"model": self.model}
        killed_at(count if own_fit else count % 8 + 1, lambda: self.command(place, choices | fit))

    @rule(place=PLACES)
    def reconstruct_again_and_run(self, place):
        self.write(place)
        self.run(place)

    @rule(place=PLACES, origin=st.integers(1, 3))
    def correct_the_origin_and_run(self, place, origin):
        for path in self.halves(place):
            with mrcfile.open(path, "r+") as file:
                file.header.origin = (origin, 0, 0)
        self.keep(*self.halves(place))
        self.run(place)

    @rule(places=st.permutations("abc"))
    def swap_two_names(self, places):
        first, second, _ = places
        for old, new in ((first, "x"), (second, first), ("x", second)):
            (self.root / old).rename(self.root / new)
        self.versions |= {first: self.versions[second], second: self.versions[first]}
        self.keep(*self.halves(first), *self.halves(second))

    @rule()
    def move_everything(self):
        old, self.root = self.root, self.root.with_name(f"{self.root.name}m")
        shutil.copytree(old, self.root, copy_function=shutil.copy)
        shutil.rmtree(old)
        self.own = {self.root / path.relative_to(old): own for path, own in self.own.items()}

    @rule(name=st.sampled_from(OWN_FILES))
    def save_a_file_in_the_project(self, name):
        (path := self.project / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text("shared: {}")
        self.keep(path)

    def command(self, place, options, project=None):
        options = QUICK | {"verbose": False, "project_dir": project or self.project} | options
        return ddw.run(*self.halves(place), **options)

    def results(self):
        return read_results(Project(self.project))

    def version_of(self, path):
        return round(math.log(mrcfile.read(path).std() / self.phantom[0].std() * 1.5, GAIN))

    @invariant()
    def no_file_of_the_users_changes(self):
        assert {path: path.read_bytes() for path in self.own} == self.own

    @invariant()
    def no_result_is_lost(self):
        results = self.project.glob("refined_tomograms/*_refined*")
        assert self.restored <= {self.version_of(one) for one in results if "half" not in one.name}

    @invariant()
    def halves_lie_only_beside_their_own_result(self):
        for half in self.project.glob("refined_tomograms/*_half1*.mrc"):
            result = half.with_name(half.name.replace("_half1", ""))
            assert not result.exists() or self.version_of(half) == self.version_of(result)

    @invariant()
    def each_record_describes_its_result(self):
        for result in self.results():
            _, origin, _ = contents_of(result.output)
            deviation = result.tomogram.scale and result.tomogram.scale.deviation
            assert origin == result.tomogram.placement.origin
            if deviation:
                version = round(math.log(deviation / self.phantom[0].std(), GAIN))
                assert version == self.version_of(result.output)


@pytest.mark.slow
def test_any_sequence_keeps_every_file_and_result(small, finished, tmp_path, monkeypatch):
    monkeypatch.setattr("ddw.storage.lease.STALE_SECONDS", 0)  # a kill may leave it without owner
    limits = settings(
        max_examples=int(os.environ.get("DDW_SEQUENCES", 5)),
        stateful_step_count=16,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    run_machine(seed(SEED)(lambda: Lab(small, finished.project, tmp_path)), settings=limits)
