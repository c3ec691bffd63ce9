import json
from pathlib import Path

import mrcfile
import numpy as np
import pytest

from ddw.errors import DdwError
from ddw.formats.names import is_named
from tests.pipeline.projects import TINY_FIT, add_pair


def manifest(lab):
    return json.loads((lab.project / "subtomos/manifest.json").read_text())


def fitted(lab):
    return [Path(origin["files"][0]).name[:4] for origin in manifest(lab)["tomograms"]]


def write_mask(path, columns=slice(0), shape=(24, 32, 40)):
    mask = np.zeros(shape, np.int8)
    mask[..., columns] = 1
    mrcfile.write(path, mask, overwrite=True)
    return path


@pytest.mark.parametrize(
    ("word", "names"),
    [
        ("TS_1", ["TS_1", "TS_1_10.00Apx"]),
        ("TS_1?", ["TS_10"]),
        ("TS_1_2", ["TS_1_2"]),
        ("[a]", ["[a]"]),
        ("TS_10_even.mrc", ["TS_10"]),
    ],
)
def test_a_word_names_only_its_own_tomograms(word, names):
    every = ["TS_1", "TS_10", "TS_1_2", "TS_1_10.00Apx", "[a]"]
    assert [name for name in every if is_named(name, [f"/x/{name}_even.mrc"], word)] == names


@pytest.mark.slow
def test_names_choose_what_is_fitted_on_and_what_is_left_out(lab, small):
    add_pair(small, lab.halves, 3)
    assert len(lab.run(fit_only="TS_1,TS_2", leave_out="TS_3")) == 2
    with pytest.raises(DdwError, match=r"TS_1_even.mrc, which --leave-out names.*--refit"):
        lab.run(leave_out="TS_1")
    assert lab.fits() == ["version_0"]
    for _ in range(2):
        assert len(lab.run(fit_only=["TS_3"], leave_out=["TS_1"], **TINY_FIT)) == 2
    assert (fitted(lab), lab.fits()) == (["TS_3"], ["version_0", "version_1"])


@pytest.mark.slow
def test_a_mask_goes_to_its_tomogram_and_is_known_by_its_voxels(lab):
    mask = write_mask(lab.root / "TS_2_mask.mrc", slice(28, None))
    lab.run(mask_files=mask, **TINY_FIT)
    assert fitted(lab) == ["TS_2"]
    corners = [corner for split in manifest(lab)["cubes"].values() for corner in split]
    assert min(x for *_, x in corners) > 12
    mask = mask.rename(lab.root / "mask_TS_2.mrc")
    lab.run(mask_files=mask)
    write_mask(mask, slice(20))
    with pytest.raises(DdwError, match=r"the mask .*mask_TS_2.mrc changed.*--refit"):
        lab.run(mask_files=mask)
    assert lab.fits() == ["version_0", "version_1"]


@pytest.mark.slow
def test_bad_names_and_masks_are_refused_and_cost_no_fit(lab):
    empty = write_mask(lab.root / "TS_1.mrc")
    for options, cause in (
        ({"fit_only": "TS_9"}, "no tomogram is named TS_9. Use one of these: TS_1, TS_2"),
        ({"leave_out": "TS_9"}, "--leave-out: no tomogram is named TS_9"),
        ({"leave_out": "TS_*"}, "leaves no tomogram"),
        ({"mask_files": write_mask(lab.root / "cell.mrc")}, "no tomogram is named cell"),
        ({"mask_files": empty}, "TS_1.mrc marks too little"),
        ({"mask_files": write_mask(lab.root / "TS_2.mrc", shape=(8, 8, 8))}, "TS_2.mrc"),
        ({"mask_files": empty, "mask": False}, "not both"),
        ({"model": lab.halves}, "holds no finished fit"),
    ):
        with pytest.raises(DdwError, match=cause):
            lab.run(**options)
    lab.run()
    assert lab.fits() == ["version_0"]
