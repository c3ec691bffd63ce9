"""A short default run on part of a real cell at 10 Å, from its tilt series."""

import json

import mrcfile
import numpy as np
import pytest
from scipy import ndimage

import ddw

pytestmark = pytest.mark.slow


def test_the_defaults_restore_a_real_cell(shared_data, tmp_path):
    images = mrcfile.read(shared_data / "cell/tilt_series_10A.mrc")[:, 64:]
    mrcfile.write(tmp_path / "stack.mrc", images.astype("f4"), voxel_size=10)
    angles, quiet = shared_data / "cell/angles.tlt", {"verbose": False}
    ddw.make_halves(tmp_path / "stack.mrc", angles, thickness=160, output_dir=tmp_path, **quiet)
    files = [tmp_path / "even.mrc", tmp_path / "odd.mrc"]
    halves = [mrcfile.read(file)[32:128, :, 64:384] for file in files]
    for file, half in zip(files, halves, strict=True):
        mrcfile.write(file, half, overwrite=True, voxel_size=10)

    project = tmp_path / "project"
    (output,) = ddw.run(*files, project_dir=project, subtomo_size=32, num_epochs=4, seed=0, **quiet)

    result, blurred = mrcfile.read(output), ndimage.gaussian_filter(sum(halves), 3)
    assert np.corrcoef(result.ravel(), blurred.ravel())[0, 1] > 0.4
    assert mrcfile.read(next((project / "masks").glob("*.mrc"))).mean() > 0.6
    report = json.loads((project / "report.json").read_text())
    assert report["verdict"] != "unsupported"
    assert report["tomograms"][0]["split_by_tilt"]
    # Stripes along X would make it far rougher along Y.
    along_y, along_x = (np.diff(result, axis=axis).var() for axis in (1, 2))
    assert along_y < 1.5 * along_x
