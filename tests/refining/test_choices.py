"""The choices that need no new fit."""

import shutil
from pathlib import Path

import mrcfile
import numpy as np
import pytest
import torch

import ddw
from ddw.errors import SettingsError
from ddw.physics.fourier import filtered
from ddw.physics.wedge import Wedge
from tests.support import RECIPES, halves_in, rewritten, use_thin_slabs


@pytest.fixture
def refine(models, phantom):
    def run(recipe="matched", **changes):
        options = {"model_checkpoint_file": models[recipe], "precision": "float32", "mw_angle": 60}
        options["batch_size"] = 16 if recipe == "paper" else None  # one tile at a time is slow
        given = halves_in(phantom) | options | {"return_tomos": True, "check_result": False}
        return ddw.refine_tomogram(**given | changes)

    return run


def measured_part(volume):
    return filtered(volume, Wedge.of_width(60).mask(volume.shape))


def assert_close(volume, expected):
    assert (volume - expected).abs().max() < 1e-3 * expected.std()


@pytest.mark.parametrize("recipe", RECIPES)
def test_each_choice_changes_only_its_own_part(refine, phantom, recipe, monkeypatch):
    (plain,) = refine(recipe)
    mean = torch.tensor(sum(mrcfile.read(phantom / f"{half}.mrc") for half in ("even", "odd")) / 2)
    use_thin_slabs(monkeypatch)
    assert_close(refine(recipe, fill_wedge=False, invert_contrast=True)[0], -measured_part(plain))
    assert_close(refine(recipe, strength=0.25)[0], plain + 0.75 * measured_part(mean - plain))


def test_a_separate_half_depends_on_that_half_alone(refine, phantom, tmp_path, capsys):
    whole, first, second = refine(separate_halves=True, output_dir=tmp_path)
    assert "not a gold standard" in capsys.readouterr().err
    assert torch.equal(whole, refine()[0])
    assert np.array_equal(mrcfile.read(tmp_path / "even+odd_refined_half2.mrc"), second)
    other = rewritten(phantom, tmp_path / "other", lambda values: np.roll(values, 1, 1))
    _, same, moved = refine(
        separate_halves=True, tomo1_files=other / "odd.mrc", allow_uncorrelated=True
    )
    assert_close(same, first)
    assert not torch.allclose(moved, second, atol=0.01 * second.std())


def test_a_choice_makes_a_result_out_of_date(refine, tmp_path):
    (plain,) = refine(output_dir=tmp_path, resume=True)
    assert torch.equal(refine(output_dir=tmp_path, resume=True, invert_contrast=True)[0], -plain)
    assert b"contrast inverted" in (tmp_path / "even+odd_refined.mrc").read_bytes()[:1024]


def test_choices_that_the_data_rules_out_are_refused(refine, phantom):
    single = {"tomo0_files": phantom / "truth.mrc", "tomo1_files": [], "single": True}
    with pytest.raises(SettingsError, match="has no halves"):
        refine(**single, separate_halves=True)
    with pytest.raises(SettingsError, match="--tilt-range"):
        refine(**single, fill_wedge=False, mw_angle=None)


def test_a_folder_stands_for_its_fit(refine, models, tmp_path):
    shutil.copytree(Path(models["matched"]).parents[2], tmp_path / "logs/version_3")
    (expected,) = refine()
    for folder in (tmp_path, tmp_path / "logs", tmp_path / "logs/version_3"):
        assert torch.equal(refine(model_checkpoint_file=folder)[0], expected)
