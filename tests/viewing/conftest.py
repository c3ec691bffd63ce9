import mrcfile
import numpy as np
import pytest

import ddw


@pytest.fixture(scope="session")
def project(phantom, tmp_path_factory):
    """TS_1 is fitted on. TS_2 is its mirror image."""
    folder = tmp_path_factory.mktemp("viewing")
    for name, axes in (("TS_1", ()), ("TS_2", 1)):
        for half in ("even", "odd"):
            voxels = np.flip(mrcfile.read(phantom / f"{half}.mrc"), axes).copy()
            (folder / half).mkdir(exist_ok=True)
            mrcfile.write(folder / half / f"{name}.mrc", voxels, voxel_size=12.5)
    ddw.run(
        folder / "even",
        folder / "odd",
        project_dir=folder / "project",
        fit_only="TS_1",
        num_epochs=1,
        width=4,
        subtomo_size=16,
        confidence_map=True,
        check_result=False,
        report=False,
    )
    return folder / "project"


@pytest.fixture(scope="session")
def turned(phantom, project, tmp_path_factory):
    """Files with the beam along y and voxels of 6.25 Å, of which a region is binned."""
    folder = tmp_path_factory.mktemp("turned")
    for half in ("even", "odd"):
        voxels = mrcfile.read(phantom / f"{half}.mrc").transpose(2, 0, 1)
        fine = np.kron(voxels, np.ones((2, 2, 2), np.float32))
        mrcfile.write(folder / f"{half}.mrc", np.ascontiguousarray(fine), voxel_size=6.25)
    ddw.run(
        folder / "even.mrc",
        folder / "odd.mrc",
        project_dir=folder / "project",
        model=project,
        beam_axis="y",
        tilt_axis="x",
        mw_angle=60,
        region="z=20:100,x=12:92",
        bin=2,
        strength=0.1,
        check_result=False,
        report=False,
    )
    return folder / "project"
