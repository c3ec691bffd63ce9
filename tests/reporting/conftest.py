import shutil

import pytest

import ddw

ODD_NAME = '<b>&"x.mrc'


@pytest.fixture(scope="session")
def specimen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("specimen")
    ddw.simulate(folder, shape=[40, 64, 80], snr=1.5, seed=3, verbose=False)
    shutil.copy(folder / "even.mrc", folder / ODD_NAME)
    return folder


@pytest.fixture(scope="session")
def good(specimen, tmp_path_factory):
    """The project of a fit that was long enough. Tests may only write reports into it."""
    project = tmp_path_factory.mktemp("good")
    ddw.run(
        specimen / ODD_NAME,
        specimen / "odd.mrc",
        project_dir=project,
        subtomo_size=16,
        width=16,
        num_epochs=22,
        mw_angle=60,
        seed=0,
        confidence_map=True,
        report=False,
        verbose=False,
    )
    return project


@pytest.fixture(scope="session")
def good_report(good):
    return ddw.report(project_dir=good, verbose=False)
