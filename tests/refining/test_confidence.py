"""The confidence map."""

import mrcfile
import numpy as np
import pytest
import torch

import ddw
from ddw.errors import SettingsError
from tests.support import RECIPES, halves_in, rewritten, use_thin_slabs


@pytest.fixture
def refine(models, phantom):
    def run(recipe="matched", folder=phantom, **changes):
        options = {"model_checkpoint_file": models[recipe], "precision": "float32", "mw_angle": 60}
        options["batch_size"] = 16 if recipe == "paper" else None  # one tile at a time is slow
        asked = {"return_tomos": True, "check_result": False, "confidence_map": True}
        return ddw.refine_tomogram(**halves_in(folder) | options | asked | changes)

    return run


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_map_has_no_seams_and_leaves_the_result_alone(refine, recipe, tmp_path, monkeypatch):
    result, whole = refine(recipe, output_dir=tmp_path)
    assert torch.equal(result, refine(recipe, confidence_map=False)[0])
    assert np.array_equal(mrcfile.read(tmp_path / "even+odd_confidence.mrc"), whole)
    assert whole.shape == result.shape
    assert 0 < whole.min() < whole.max() <= 1
    use_thin_slabs(monkeypatch)
    assert (refine(recipe)[1] - whole).abs().max() < 1e-3


def test_confidence_falls_where_the_halves_disagree(refine, phantom, tmp_path):
    rng = np.random.default_rng(0)

    def noisier(values):
        part = values[:, : values.shape[1] // 3]
        return np.hstack(
            [part + values.std() * rng.standard_normal(part.shape, "f4"), values[:, len(part[0]) :]]
        )

    change = refine(folder=rewritten(phantom, tmp_path / "noisier", noisier))[1] / refine()[1]
    third = change.shape[1] // 3
    assert change[:, :third].mean() < 0.9 * change[:, -third:].mean()


def test_the_map_ignores_units_and_contrast(refine, phantom, tmp_path):
    scaled = rewritten(phantom, tmp_path / "scaled", lambda values: 500 + 40 * values)
    other = refine(folder=scaled, recompute_normalization=True, invert_contrast=True)[1]
    assert (other - refine(recompute_normalization=True)[1]).abs().max() < 1e-2


def test_it_needs_halves(refine, phantom):
    with pytest.raises(SettingsError, match="Leave out --confidence-map"):
        refine(tomo0_files=phantom / "truth.mrc", tomo1_files=[], single=True)
