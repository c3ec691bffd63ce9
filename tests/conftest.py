import os
import subprocess
from pathlib import Path

# Before torch is imported, here and in every process that a test starts.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["OMP_WAIT_POLICY"] = "passive"  # a test with two threads shares its cores with others

import pytest
from hypothesis import settings

import ddw
from benchmarks.forking import PLAIN_POPEN, forked_commands
from ddw.console import Console
from ddw.events import listening
from tests.support import RECIPES, TINY_SUBTOMOS, halves_in, tiny_fit

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A test that needs a fit or a server from a fixture is slow too."""
    for item in items:
        if {"models", "finished", "s3"} & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", autouse=True)
def quick_starts():
    with forked_commands(reload=True):
        yield


@pytest.fixture
def cold_start(monkeypatch):
    """Commands and ranks start in a new interpreter, as they do for a user."""
    monkeypatch.setattr(subprocess, "Popen", PLAIN_POPEN)


@pytest.fixture(autouse=True)
def console():
    """Shows the warnings of functions that a test calls below the commands."""
    with listening(Console()):
        yield


@pytest.fixture(scope="session")
def shared_data():
    folder = os.environ.get("DDW_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("DDW_TEST_DATA does not name the folder of real test data")
    return Path(folder).absolute()


@pytest.fixture(scope="session")
def phantom(tmp_path_factory):
    folder = tmp_path_factory.mktemp("phantom")
    ddw.simulate(folder, shape=[32, 48, 56], snr=2, seed=1, verbose=False)
    return folder


@pytest.fixture(scope="session")
def subtomos(phantom, tmp_path_factory):
    """Seven fitting subtomograms and two for validation, which no test may change."""
    folder = tmp_path_factory.mktemp("cubes")
    ddw.prepare_data(**halves_in(phantom), **TINY_SUBTOMOS, subtomo_dir=folder, verbose=False)
    return folder


@pytest.fixture(scope="session")
def many_subtomos(phantom, tmp_path_factory):
    """Options for a fit of one epoch that cannot afford to fill all of its 398 subtomograms."""
    folder = tmp_path_factory.mktemp("many")
    dense = {"subtomo_size": 8, "subtomo_extraction_strides": [3, 4, 4], "max_subtomos": 400}
    options = TINY_SUBTOMOS | dense | {"val_fraction": 0.005}
    ddw.prepare_data(**halves_in(phantom), **options, subtomo_dir=folder, verbose=False)
    spaced = {"update_subtomo_missing_wedges_every_n_epochs": None}
    return spaced | {"subtomo_dir": folder, "num_epochs": 1, "batch_size": 12}


@pytest.fixture(scope="session")
def models(subtomos, tmp_path_factory):
    """A briefly fitted checkpoint of each recipe."""
    logs = tmp_path_factory.mktemp("models")
    return {
        recipe: ddw.fit_model(subtomo_dir=subtomos, logdir=logs, **tiny_fit(recipe, num_epochs=4))
        for recipe in RECIPES
    }
