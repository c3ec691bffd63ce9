"""A project only gains results, and none is passed off for what it is not."""

import gzip
import os
import shutil
from pathlib import Path

import mrcfile
import numpy as np
import pytest

import ddw
from ddw.errors import DdwError
from ddw.fitting import stage
from tests.pipeline.projects import QUICK, TINY_FIT, Lab, add_pair
from tests.support import contents, rewritten

pytestmark = pytest.mark.slow
WATCH = {"watch": True, "settle_time": 0.02, "idle_time": 0.05}


@pytest.fixture
def restore(finished, tmp_path):
    """With a finished model, into a new project."""

    def run(*inputs, **options):
        places = {"model": finished.project, "project_dir": tmp_path / "p"}
        return [Path(one) for one in ddw.run(*inputs, **QUICK | places | options)]

    return run


def pair(small, folder, gain=1):
    rewritten(small, folder, lambda values: values * gain)
    return folder / "even.mrc", folder / "odd.mrc"


def exported(project, folder):
    paths = ddw.export(project_dir=project, to="warp", output_dir=folder, contrast="keep")
    return [Path(path).name.removesuffix("_12.50Apx.mrc") for path in paths]


def test_halves_that_are_replaced_during_the_fit_give_no_result(small, tmp_path, monkeypatch):
    halves, fit_model = pair(small, tmp_path / "TS"), stage.fit_model

    def replacing(*arguments):
        pair(small, tmp_path / "TS", 0.02)
        return fit_model(*arguments)

    monkeypatch.setattr(stage, "fit_model", replacing)
    with pytest.raises(DdwError, match=r"even.mrc changed while ddw was using it"):
        ddw.run(*halves, project_dir=tmp_path / "p", **QUICK | TINY_FIT)
    assert not contents(tmp_path / "p/refined_tomograms")


def test_halves_that_are_replaced_while_they_are_restored_give_no_result(
    restore, small, tmp_path, monkeypatch
):
    from ddw.inference.restorer import Restorer

    halves, restored = pair(small, tmp_path / "TS"), Restorer.restored

    def replacing(*arguments, **options):
        pair(small, tmp_path / "TS", 0.02)
        return restored(*arguments, **options)

    monkeypatch.setattr(Restorer, "restored", replacing)
    with pytest.raises(DdwError, match=r"even.mrc changed while ddw was using it"):
        restore(*halves)
    assert not contents(tmp_path / "p/refined_tomograms")


def test_tomograms_whose_files_have_the_same_names_each_keep_a_result(restore, small, tmp_path):
    pairs = [pair(small, tmp_path / f"TS_{number}", number) for number in (1, 2, 3)]
    results = {}
    for halves in pairs:
        (result,) = restore(*halves)
        results[result] = result.read_bytes()
    assert [restore(*halves)[0] for halves in pairs] == list(results)
    assert {path: path.read_bytes() for path in result.parent.iterdir()} == results
    assert exported(tmp_path / "p", tmp_path) == ["TS_2", "TS_3", "TS_1"]


def test_without_a_project_too_another_tomograms_result_stays(finished, small, tmp_path):
    options = {"model_checkpoint_file": finished.project, "output_dir": tmp_path / "out"}
    for number in (1, 2, 2):
        even, odd = pair(small, tmp_path / f"TS_{number}", number)
        ddw.refine_tomogram(tomo0_files=even, tomo1_files=odd, **options, check_result=False)
    names = ["TS_2_even+odd_refined.mrc", "TS_2_even+odd_refined.mrc~", "even+odd_refined.mrc"]
    assert sorted(os.listdir(tmp_path / "out")) == names


def test_what_cannot_be_made_again_is_never_overwritten(restore, small, tmp_path):
    result = tmp_path / "p/refined_tomograms/even+odd_refined.mrc"
    result.parent.mkdir(parents=True)
    result.write_text("the user's")
    earlier = [result.read_bytes()]
    for gain in (1, 2, 3):
        assert restore(*pair(small, tmp_path / "TS", gain)) == [result]
        assert Path(f"{result}~").read_bytes() == earlier[-1]
        earlier.append(result.read_bytes())
    assert sorted(contents(result.parent).values()) == sorted(earlier)


def test_the_maps_of_a_replaced_result_do_not_stay_beside_the_new_one(restore, small, tmp_path):
    halves = pair(small, tmp_path / "TS")
    (result,) = restore(*halves, confidence_map=True, separate_halves=True)
    restore(*halves)
    assert len(list(result.parent.glob("*.mrc"))) == 4
    restore(*pair(small, tmp_path / "TS", 2))
    assert list(result.parent.glob("*.mrc")) == [result]
    assert len(list(result.parent.glob("*.mrc~"))) == 4


def test_the_users_own_files_in_the_project_stay(small, tmp_path):
    lab = Lab(tmp_path)
    add_pair(small, lab.halves, 1)
    (lab.project / "masks").mkdir(parents=True)
    mrcfile.write(lab.project / "masks/TS_1.mrc", np.ones((24, 32, 40), np.int8))
    (lab.project / "config.yaml").write_text("run: {num_epochs: 1}")
    own = contents(lab.project)
    lab.run(**TINY_FIT)
    lab.run(**TINY_FIT | {"seed": 1}, config=lab.project / "config.yaml")
    assert own.items() <= contents(lab.project).items()
    assert sorted(os.listdir(lab.project / "masks")) == ["TS_1-ddw1.mrc", "TS_1.mrc"]
    ddw.fit_model(config=lab.project / "config-ddw1.yaml")
    assert lab.fits() == ["version_0", "version_1"]


@pytest.mark.parametrize("name", ["report.html", "report.json"])
@pytest.mark.parametrize("options", [{}, TINY_FIT])
def test_a_report_does_not_replace_a_file_of_the_users(lab, name, options):
    (lab.project / name).write_text('{"notes": []}')
    with pytest.raises(DdwError, match=f"{name} was not written by ddw"):
        lab.run(report=True, strength=0.5, **options)
    assert (lab.project / name).read_text() == '{"notes": []}'


def test_a_mask_or_config_that_the_user_has_edited_stays(lab):
    with mrcfile.open(lab.project / "masks/TS_1.mrc", "r+") as mask:
        mask.data[0, 0, 0] = 1 - mask.data[0, 0, 0]
    with (lab.project / "config.yaml").open("a") as config:
        config.write("  strength: 0.5\n")
    edited = {name: (lab.project / name).read_bytes() for name in ("masks/TS_1.mrc", "config.yaml")}
    lab.run(**TINY_FIT)
    assert {name: (lab.project / name).read_bytes() for name in edited} == edited


def test_a_run_on_one_tomogram_or_on_a_region_forgets_no_other(lab, small):
    add_pair(small, lab.halves, 3)
    lab.run()
    halves = [lab.halves / f"TS_1_{half}.mrc" for half in ("even", "odd")]
    for options in ({}, {"model": lab.project, "region": "x=0:32"}):
        ddw.run(*halves, project_dir=lab.project, **QUICK | options)
        assert exported(lab.project, lab.root) == ["TS_1", "TS_2", "TS_3"]


def test_results_in_another_folder_do_not_displace_those_in_the_project(lab):
    lab.run(output_dir=lab.root / "soft", strength=0.5)
    shutil.rmtree(lab.root / "soft")
    assert exported(lab.project, lab.root) == ["TS_1", "TS_2"]


@pytest.mark.parametrize("field", ["origin", "voxel_size"])
def test_a_corrected_header_reaches_the_result(restore, small, tmp_path, field, capsys):
    halves = pair(small, tmp_path / "TS")
    restore(*halves)
    for half in halves:
        with mrcfile.open(half, "r+") as file:
            setattr(file.header if field == "origin" else file, field, (12.6, 12.6, 12.6))
    with mrcfile.open(restore(*halves)[0]) as file:
        value = file.header.origin if field == "origin" else file.voxel_size
        assert value.item() == pytest.approx((12.6,) * 3)
    assert "header" in capsys.readouterr().err.partition("is replaced, for a change in")[2]


@pytest.mark.parametrize("view", [{"resample_angstrom": 12.5}, {"bin": 1.25}, {}])
def test_the_stated_voxel_size_reaches_the_header(restore, small, tmp_path, view):
    (result,) = restore(*pair(small, tmp_path / "TS"), voxel_size_angstrom=10, **view)
    with mrcfile.open(result) as file:
        assert file.voxel_size.item() == pytest.approx((12.5 if view else 10,) * 3)


def test_a_result_that_was_replaced_by_hand_is_not_exported(lab, capsys):
    first, second = lab.run()
    shutil.copy(first, second)
    assert exported(lab.project, lab.root) == ["TS_1"]
    assert f"{second} was replaced" in capsys.readouterr().err


def test_a_watch_goes_on_after_a_half_was_written_again(lab, small):
    before = mrcfile.read(lab.run(**WATCH)[0])
    for half in ("even", "odd"):
        with mrcfile.open(lab.halves / f"TS_1_{half}.mrc", "r+") as file:
            file.data[:] *= 2
    assert np.allclose(mrcfile.read(lab.run(**WATCH)[0]), 2 * before, atol=1e-3 * before.std())
    assert lab.fits() == ["version_0"]


def test_restored_halves_are_not_taken_for_new_input(restore, small, tmp_path):
    folder = tmp_path / "halves"
    add_pair(small, folder, 1)
    for _ in range(2):
        assert len(restore(folder, output_dir=folder, separate_halves=True)) == 1
    assert len(os.listdir(folder)) == 5


def test_a_plain_result_is_not_named_like_a_compressed_file(restore, small, tmp_path):
    halves = [tmp_path / f"{half}.MRC.GZ" for half in ("even", "odd")]
    for half, plain in zip(halves, pair(small, tmp_path), strict=True):
        half.write_bytes(gzip.compress(plain.read_bytes(), 1))
    assert restore(*halves)[0].name == "even+odd_refined.MRC"
