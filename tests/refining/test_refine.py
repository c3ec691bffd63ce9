import gzip
import io
import os
from contextlib import ExitStack

import mrcfile
import numpy as np
import pytest
import torch

import ddw
from ddw.errors import DdwError, InputError, SettingsError
from ddw.models.model import Model
from ddw.physics import beads
from ddw.physics.fourier import filtered
from ddw.physics.wedge import Wedge
from ddw.refining.naming import output_names
from tests.support import RECIPES, finish, halves_in, rewritten, started, use_thin_slabs

NAME = "even+odd_refined.mrc"


@pytest.fixture
def refine(models, phantom):
    def run(folder=phantom, recipe="matched", **changes):
        options = {
            "model_checkpoint_file": models[recipe],
            "precision": "float32",
            "return_tomos": True,
            "batch_size": 16 if recipe == "paper" else None,  # one tile at a time is slow
        }
        return ddw.refine_tomogram(**halves_in(folder) | options | changes)[0].numpy()

    return run


def assert_close(volume, expected, tolerance=1e-4):
    assert np.abs(volume - expected).max() < tolerance * expected.std()


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize(("scale", "offset"), [(1e-6, 0), (1000, 1000)])
def test_the_result_follows_the_inputs_units(refine, phantom, tmp_path, recipe, scale, offset):
    moved = refine(rewritten(phantom, tmp_path, lambda v: v * scale + offset), recipe)
    assert_close((moved - offset) / scale, refine(recipe=recipe), 1e-3)


@pytest.mark.parametrize("dtype", ["f2", "i1", "i2", "u2"])
def test_stored_number_formats_give_the_result_of_float32(refine, phantom, tmp_path, dtype):
    gain, offset = (30, 0) if dtype == "i1" else (3000, 20000)
    stored = rewritten(phantom, tmp_path / "a", lambda v: (v * gain + offset).astype(dtype))
    assert np.array_equal(refine(stored), refine(rewritten(stored, tmp_path / "b", np.float32)))


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("order", [(1, 0, 2), (0, 2, 1), (2, 0, 1)])
def test_a_volume_comes_back_as_it_was_stored(refine, phantom, tmp_path, recipe, order):
    turned = rewritten(phantom, tmp_path, lambda v: v.transpose(order))
    assert_close(
        refine(turned, recipe, output_dir=tmp_path), refine(recipe=recipe).transpose(order)
    )


@pytest.mark.parametrize("recipe", RECIPES)
def test_slabs_and_tiles_leave_no_trace(refine, monkeypatch, recipe):
    whole = refine(recipe=recipe)
    use_thin_slabs(monkeypatch)
    assert_close(refine(recipe=recipe, batch_size=3), whole)


def test_the_streaks_of_beads_are_removed_whatever_the_slabs(
    refine, phantom, tmp_path, monkeypatch
):
    plain, gold = refine(), torch.zeros(32, 48, 56)
    gold[14:18, 9:12, 26:30] = gold[6:10, 23:26, 10:14] = 50
    gold = filtered(gold, Wedge(-60, 60).mask(gold.shape)).numpy()
    gold *= mrcfile.read(phantom / "odd.mrc").std()
    beaded, away = rewritten(phantom, tmp_path, lambda v: v + gold), np.s_[:, 9:12, 34:]
    whole = refine(beaded)
    use_thin_slabs(monkeypatch)
    assert_close(refine(beaded), whole)
    monkeypatch.setattr(beads, "streaks", lambda *_: 0)
    assert (whole - plain)[away].std() < 0.7 * (refine(beaded) - plain)[away].std()


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_volume_smaller_than_a_tile_is_restored(refine, phantom, tmp_path, recipe):
    small = rewritten(phantom, tmp_path, lambda v: v[12:17, 10:21, 20:27])
    axes = {"beam_axis": "z", "tilt_axis": "y"}
    result = refine(small, recipe, allow_uncorrelated=True, check_result=False, **axes)
    assert result.shape == (5, 11, 7)
    assert result.std() > 0


def test_tiles_shrink_when_memory_runs_out(refine, monkeypatch, capsys):
    monkeypatch.setattr("ddw.inference.adapting._SMALLEST_EDGE", 99)  # so that only tiles are run
    recipe, most = "paper", 2 * 16**3
    expected, forward = refine(recipe=recipe), Model.forward

    def cramped(model, tiles):
        if tiles.numel() > most:
            raise torch.OutOfMemoryError
        return forward(model, tiles)

    monkeypatch.setattr(Model, "forward", cramped)
    assert_close(refine(recipe=recipe, batch_size=8), expected)
    assert "Out of memory" in capsys.readouterr().err
    most = 0
    with pytest.raises(DdwError, match="too little memory"):
        refine(recipe=recipe)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_the_output_is_valid_and_keeps_its_place_in_space(refine, phantom, tmp_path, dtype):
    folder = rewritten(phantom, tmp_path, np.copy)
    with mrcfile.open(folder / "even.mrc", "r+") as file:
        file.header.origin = (1, 2, 3)
        file.set_extended_header(np.zeros(64, "V1"))
    (folder / "odd.mrc.gz").write_bytes(gzip.compress((folder / "odd.mrc").read_bytes()))
    for _ in range(2):
        refine(
            folder,
            tomo1_files=[folder / "odd.mrc.gz"],
            output_dir=tmp_path / "out",
            output_dtype=dtype,
        )
    assert sorted(os.listdir(tmp_path / "out")) == [NAME, NAME + "~"]
    with mrcfile.open(tmp_path / "out" / NAME) as file:
        assert (file.voxel_size.x, file.header.origin.item(), file.data.dtype) == (
            12.5,
            (1, 2, 3),
            dtype,
        )
        assert file.header.rms == pytest.approx(file.data.std(dtype=float), rel=1e-5)
        assert file.header.label[0].startswith(b"ddw " + ddw.__version__.encode())
    assert mrcfile.validate(tmp_path / "out" / NAME, io.StringIO())


@pytest.mark.parametrize("scale", [1e-6, 1e7])
def test_float16_is_refused_where_it_would_lose_the_values(refine, phantom, tmp_path, scale):
    scaled = rewritten(phantom, tmp_path, lambda v: v * scale)
    with pytest.raises(DdwError, match="--output-dtype float32"):
        refine(scaled, output_dir=tmp_path / "out", output_dtype="float16")
    assert not os.listdir(tmp_path / "out")


def test_what_cannot_be_made_right_is_refused(refine, phantom, tmp_path):
    with pytest.raises(SettingsError, match="--recompute-normalization"):
        refine(rewritten(phantom, tmp_path, lambda v: v * 1000), recompute_normalization=False)
    with pytest.raises(SettingsError, match=r"voxels of 2 Å, too far from the model's 12\.5 Å"):
        refine(voxel_size_angstrom=2)
    with pytest.raises(SettingsError, match="fitted without the CTF"):
        refine(recipe="paper", defocus_um=3)


def test_names_that_would_collide_get_their_folders():
    halves = [
        [f"/d/{folder}/{half}.mrc" for folder in ("TS_01", "TS_02")] for half in ("even", "odd")
    ]
    assert output_names(list(zip(*halves, strict=True))) == [f"TS_01_{NAME}", f"TS_02_{NAME}"]
    with pytest.raises(SettingsError, match="given twice"):
        output_names([["a.mrc", "b.mrc"]] * 2)


def test_a_project_grows_by_shards_and_resumes_past_a_bad_tomogram(
    models, phantom, tmp_path, capsys
):
    folders = [rewritten(phantom, tmp_path / name, np.copy) for name in "abc"]
    options = {name: [halves_in(f)[name][0] for f in folders] for name in halves_in(phantom)}
    options |= {
        "model_checkpoint_file": models["matched"],
        "output_dir": tmp_path / "out",
        "resume": True,
    }
    ddw.refine_tomogram(**options, shard="1/2")
    assert os.listdir(tmp_path / "out") == [f"b_{NAME}"]

    (folders[0] / "odd.mrc").write_bytes(b"junk")
    with pytest.raises(
        InputError, match=r"(?s)1 of 3.*a/even.mrc +failed.*up to date.*c/even.mrc +refined"
    ):
        ddw.refine_tomogram(**options)

    for folder in folders[:2]:
        rewritten(phantom, folder, np.negative)
    capsys.readouterr()
    ddw.refine_tomogram(**options)
    assert capsys.readouterr().err.count("up to date") == 1
    ddw.refine_tomogram(**options | {"model_checkpoint_file": models["paper"]})
    assert "up to date" not in capsys.readouterr().err


@pytest.mark.slow
def test_three_ranks_write_what_one_does(refine, tmp_path):
    assert_close(refine(num_processes=3, output_dir=tmp_path), refine())


@pytest.mark.slow
def test_unrelated_commands_at_once_write_one_result(refine, models, phantom, tmp_path):
    options = halves_in(phantom) | {
        "model_checkpoint_file": models["matched"],
        "output_dir": tmp_path,
        "precision": 32,
    }
    with ExitStack() as stack:
        commands = [stack.enter_context(started("refine-tomogram", options)) for _ in range(3)]
        assert [finish(command)[0] for command in commands] == [0, 0, 0]
    assert os.listdir(tmp_path) == [NAME]
    assert_close(mrcfile.read(tmp_path / NAME), refine())
