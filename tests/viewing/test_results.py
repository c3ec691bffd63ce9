import shutil
from pathlib import Path

import mrcfile
import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra.numpy import basic_indices

import ddw
from ddw.formats.mrc import MrcFile
from tests.support import contents, correlation


@given(key=basic_indices((32, 48, 56)))
def test_a_lazy_volume_is_sliced_like_its_array(phantom, key):
    lazy = ddw.open_results(phantom / "even.mrc")[0].volumes()["input"]
    np.testing.assert_array_equal(lazy[key], mrcfile.read(phantom / "even.mrc")[key], strict=True)


def test_what_holds_no_tomogram_is_named(tmp_path):
    (tmp_path / "notes.mrc").write_text("not a volume")
    for name, cause in (("", "no restored"), ("gone", "does not exist"), ("notes.mrc", "not an")):
        with pytest.raises(ddw.InputError, match=cause):
            ddw.open_results(tmp_path / name)


@pytest.mark.slow
def test_a_project_opens_without_reading_or_writing_voxels(project, monkeypatch):
    before = contents(project)
    with monkeypatch.context() as patch:
        patch.delattr(MrcFile, "read")
        first, second = ddw.open_results(project)
        volumes = first.volumes()
    assert (first.name, list(volumes)) == ("TS_1", ["input", "result", "mask", "confidence"])
    assert (second.name, list(second.volumes())) == ("TS_2", ["input", "result", "confidence"])
    even, odd = (mrcfile.read(project.parent / half / "TS_1.mrc") for half in ("even", "odd"))
    np.testing.assert_array_equal(volumes["input"], (even + odd) / 2)
    np.testing.assert_array_equal(volumes["input"].halves[1], odd)
    np.testing.assert_array_equal(volumes["result"], mrcfile.read(first.path))
    np.testing.assert_array_equal(volumes["mask"], mrcfile.read(project / "masks/TS_1.mrc"))
    assert ddw.open_results(second.path) == [second]
    assert contents(project) == before


@pytest.mark.slow
def test_a_binned_region_lies_where_it_was_taken_from(turned):
    whole, result = ddw.open_results(turned)[0].volumes().values()
    assert (whole.voxel_size_angstrom, result.voxel_size_angstrom) == (6.25, 12.5)
    assert (result.start, result.step, result.beam_axis) == ((20, 0, 12), 2, "y")
    assert correlation(whole[20:100:2, ::2, 12:92:2], result) > 0.7


@pytest.mark.slow
def test_a_result_opens_without_its_input_or_its_project(project, tmp_path, capsys):
    copy = shutil.copytree(project.parent, tmp_path / "copy") / "project"
    hidden = (project.parent / "even").rename(tmp_path / "hidden")
    try:
        (tomogram, _) = ddw.open_results(copy)
        assert "input" in tomogram.volumes()
        mrcfile.write(copy.parent / "even/TS_1.mrc", np.ones((9, 9, 9), "f4"), overwrite=True)
        assert list(tomogram.volumes()) == ["result", "mask", "confidence"]
        assert "The input of TS_1 is left out" in capsys.readouterr().err
    finally:
        hidden.rename(project.parent / "even")
    (alone,) = ddw.open_results(shutil.copy(tomogram.path, tmp_path))
    assert alone.volumes()["result"].voxel_size_angstrom == 12.5


@pytest.mark.parametrize(("version", "more"), [(1, []), (3, ["mask"])])
def test_the_project_of_an_earlier_release_opens(version, more, tmp_path):
    shutil.unpack_archive(Path(__file__).parents[1] / f"stored/format-{version}.zip", tmp_path)
    if version == 1:  # it does not say where the project was, so its halves cannot have moved
        (record,) = (tmp_path / "run/.ddw/results").iterdir()
        record.write_text(record.read_text().replace("/data/", f"{tmp_path}/"))
    (tomogram,) = ddw.open_results(tmp_path / "run")
    assert list(tomogram.volumes()) == ["input", "result", *more]
