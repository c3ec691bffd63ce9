import shutil

import pytest

import ddw
from tests.pipeline.projects import Lab, add_pair


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    ddw.simulate(folder, shape=[24, 32, 40], snr=2, seed=1, verbose=False)
    return folder


@pytest.fixture(scope="session")
def finished(small, tmp_path_factory):
    """Two tomograms, and the project of a run on both. No test may change them."""
    lab = Lab(tmp_path_factory.mktemp("finished"))
    for number in (1, 2):
        add_pair(small, lab.halves, number)
    lab.run(width=None, seed=None, num_epochs=1)
    return lab


@pytest.fixture
def lab(finished, tmp_path):
    """A copy of both, with new dates as after `cp -r`."""
    shutil.copytree(finished.root, tmp_path / "lab", copy_function=shutil.copy)
    return Lab(tmp_path / "lab")
