import json

import mrcfile
import numpy as np
import pytest
import starfile
import zarr

import ddw
from ddw.formats.mrc import Placement, write_volume
from ddw.layout import Project
from ddw.physics.view import View
from ddw.project.results import Result, record_result
from ddw.tomograms.record import TomogramRecord
from ddw.volumes.volume import Axes
from tests.support import contents, correlation

DENOISED = "rlnTomoReconstructedTomogramDenoised"
DARK = (3 - np.random.default_rng(0).exponential(size=(8, 12, 14))).astype(np.float32)
STAR = """\
# version 50001

data_global

loop_
_rlnTomoName #1
_rlnVoltage #2
_rlnTomoReconstructedTomogramHalf1 #3
_rlnTomoReconstructedTomogramHalf2 #4
007 300.000000 job7/tomograms/rec_007_half1.mrc job7/tomograms/rec_007_half2.mrc
TS_2 1.2345678901e2 job7/tomograms/rec_TS_2_half1.mrc job7/tomograms/rec_TS_2_half2.mrc
"""


def restored(root, even, odd, values=DARK, name="a.mrc", **changes):
    """A project at root/p with one more result."""
    project = Project(root / "p")
    project.refined.mkdir(parents=True, exist_ok=True)
    write_volume(project.refined / name, values, Placement((10.0,) * 3, (5, 6, 7)), "ddw")
    choices, files = changes.pop("choices", {}), [str(root / even), str(root / odd)]
    facts = {"files": files, "axes": Axes(), "wedge": None, "ctf": None, "voxel_size": 10}
    model = {"checkpoint": "m.ckpt", "checkpoint_digest": "0", "seconds": 1, "choices": choices}
    tomogram = TomogramRecord(**facts | changes)
    record_result(project, Result(output=str(project.refined / name), tomogram=tomogram, **model))
    return project.root


@pytest.fixture
def relion(tmp_path):
    (tmp_path / "job7/tomograms").mkdir(parents=True)
    (tmp_path / "job7/tomograms.star").write_text(STAR)
    return restored(tmp_path, *(f"job7/tomograms/rec_007_half{n}.mrc" for n in (1, 2)))


def test_relion_gets_its_own_table_with_one_more_column(relion, tmp_path, capsys):
    ddw.export(project_dir=relion, to="relion", output_dir=tmp_path / "my job")
    assert "no result here, such as TS_2" in capsys.readouterr().err
    old, new = (tmp_path / job / "tomograms.star" for job in ("job7", "my job"))
    before, after = (starfile.read(one, always_dict=True)["global"] for one in (old, new))
    assert after.drop(columns=DENOISED).equals(before) and "1.2345678901e2" in new.read_text()
    assert after[DENOISED][0] == "my job/tomograms/rec_007.mrc"
    np.testing.assert_array_equal(mrcfile.read(tmp_path / after[DENOISED][0]), DARK)

    ddw.export(project_dir=relion, to="relion", output_dir=tmp_path / "next", star=new)
    again = starfile.read(tmp_path / "next/tomograms.star")
    assert again.shape == after.shape and again[DENOISED][0] == "next/tomograms/rec_007.mrc"


def test_relion_without_its_table_gets_a_new_one(tmp_path):
    project = restored(tmp_path, "TS 1_even.mrc", "TS 1_odd.mrc")
    (path,) = ddw.export(project_dir=project, to="relion", output_dir=tmp_path / "out")
    table = starfile.read(tmp_path / "out/tomograms.star")
    assert table[["rlnTomoName", DENOISED]].values.tolist() == [["TS 1", path]]


@pytest.mark.parametrize(
    ("folder", "values", "inverted"),
    [("reconstruction", DARK, False), ("other", DARK, True), ("other", -DARK, False)],
)
def test_warp_gets_its_name_and_contrast(tmp_path, folder, values, inverted):
    halves = (f"{folder}/{half}/TS_1_5.00Apx.mrc" for half in ("even", "odd"))
    project = restored(tmp_path, *halves, values, view=View(factor=2))
    ddw.export(project_dir=project, to="warp", output_dir=tmp_path)
    with mrcfile.open(tmp_path / "denoised/TS_1_10.00Apx.mrc") as file:
        expected = 2 * values.mean() - values if inverted else values
        np.testing.assert_allclose(file.data, expected, atol=1e-5)
        assert file.voxel_size.item() == (10, 10, 10)


@pytest.mark.parametrize("folder", ["reconstruction", "other"])
def test_warp_gets_bright_density_from_a_result_that_was_inverted(tmp_path, folder):
    halves = (f"{folder}/{half}/TS_1.mrc" for half in ("even", "odd"))
    project = restored(tmp_path, *halves, choices={"invert_contrast": True})
    (path,) = ddw.export(project_dir=project, to="warp", output_dir=tmp_path)
    np.testing.assert_allclose(mrcfile.read(path), 2 * DARK.mean() - DARK, atol=1e-5)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("border", [((0, 0), (2, 2), (2, 2)), ((1, 0), (0, 0), (0, 0))])
def test_a_padded_border_does_not_decide_the_contrast(tmp_path, sign, border):
    padded = np.pad(sign * (DARK - 50), border)
    project = restored(tmp_path, "TS_even.mrc", "TS_odd.mrc", padded)
    (path,) = ddw.export(project_dir=project, to="warp", output_dir=tmp_path)
    assert correlation(mrcfile.read(path)[padded != 0], DARK) == pytest.approx(-1)


def test_the_newest_result_of_a_tomogram_is_exported_but_never_another_in_its_place(tmp_path):
    restored(tmp_path, "TS_even.mrc", "TS_odd.mrc")
    project = restored(
        tmp_path, "TS_even.mrc", "TS_odd.mrc", 2 * DARK, "b.mrc", view=View(factor=2)
    )
    options = {"project_dir": project, "to": "relion", "output_dir": tmp_path / "out"}
    (path,) = ddw.export(**options)
    np.testing.assert_array_equal(mrcfile.read(path), 2 * DARK)
    assert (tmp_path / "out/tomograms.star").read_text().count("rec_TS.mrc") == 1
    restored(tmp_path, "other/TS_even.mrc", "other/TS_odd.mrc", name="c.mrc")
    with pytest.raises(ddw.DdwError, match="would both become"):
        ddw.export(**options)


def test_copick_gets_a_pyramid_at_its_spacing(relion, tmp_path):
    root = tmp_path / "copick"
    ddw.export(project_dir=relion, to="copick", output_dir=root, voxel_size_angstrom=7.84)
    group = zarr.open(root / "ExperimentRuns/007/VoxelSpacing7.840/ddw.zarr", mode="r")
    np.testing.assert_array_equal(group["0"][:], DARK)
    (image,) = group.attrs["multiscales"]
    assert [(one["name"], one["unit"]) for one in image["axes"]] == [(n, "angstrom") for n in "zyx"]
    scale, shift = image["datasets"][0]["coordinateTransformations"]
    assert (scale["scale"], shift["translation"]) == ([7.84] * 3, [0] * 3)
    config = json.loads((root / "copick_config.json").read_text())
    assert config["overlay_root"] == f"local://{root}"


@pytest.mark.parametrize("to", ["relion", "warp", "copick"])
def test_an_export_is_only_replaced_on_request(relion, tmp_path, to, capsys):
    options = {"project_dir": relion, "to": to, "output_dir": tmp_path / "out"}
    for _ in range(2):
        ddw.export(**options, contrast="keep")
    assert "Exported 0 tomogram(s); 1 were up to date" in capsys.readouterr().err
    before = contents(tmp_path / "out")
    with pytest.raises(ddw.StorageError, match="--overwrite"):
        ddw.export(**options, contrast="invert")
    assert contents(tmp_path / "out") == before
    ddw.export(**options, contrast="invert", overwrite=True)
    after = contents(tmp_path / "out")
    assert after.keys() == before.keys() and after != before


@pytest.mark.parametrize("to", ["relion", "warp"])
def test_the_users_own_files_are_never_replaced(relion, tmp_path, to):
    (tmp_path / "job7/denoised").mkdir()
    mrcfile.write(tmp_path / "job7/denoised/007_10.00Apx.mrc", DARK)
    before = contents(tmp_path)
    with pytest.raises(ddw.StorageError, match="not written by `ddw export`"):
        ddw.export(project_dir=relion, to=to, output_dir=tmp_path / "job7", overwrite=True)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"voxel_size": 0}, "--voxel-size-angstrom"),
        ({"view": View(((0, 8), None, None))}, "no whole restored tomograms"),
        ({"values": np.concatenate([DARK, -DARK])}, "--contrast invert"),
    ],
)
def test_what_would_be_wrong_is_refused(tmp_path, changes, message):
    project = restored(tmp_path, "TS_even.mrc", "TS_odd.mrc", **changes)
    with pytest.raises(ddw.DdwError, match=message):
        ddw.export(project_dir=project, to="warp", output_dir=tmp_path / "out")
    assert not (tmp_path / "out").exists()
