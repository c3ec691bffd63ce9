"""The confidence map."""

import mrcfile
import numpy as np
import pytest
import torch
from scipy.ndimage import distance_transform_edt

import ddw
from ddw.inference.judge import Judge
from ddw.models.general import SHIPPED_WEIGHTS
from ddw.physics.fourier import filtered, radii
from tests.specimens import SHAPE, balls_and_bilayer, halves_of, written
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


@pytest.fixture
def map_of(refine, tmp_path):
    def run(truth, noise):
        even, _ = written(tmp_path / str(noise), halves_of(truth, noise), voxel_size=10)
        general = {"model_checkpoint_file": SHIPPED_WEIGHTS, "allow_uncorrelated": True}
        return refine(folder=even.parent, **general)[1]

    return run


def test_real_features_score_high_and_less_so_under_more_noise(map_of):
    truth = balls_and_bilayer()
    clear, noisy = map_of(truth, 12), map_of(truth, 60)
    dense, empty = truth < -0.5, torch.from_numpy(distance_transform_edt(truth > -0.01) > 8)
    assert clear[dense].mean() > 0.9
    assert noisy[dense].mean() < clear[dense].mean() - 0.1
    assert clear[empty].quantile(0.99) < 0.5


def test_what_is_made_of_pure_noise_scores_low(map_of):
    assert map_of(torch.zeros(SHAPE), 12).quantile(0.998) < 0.5


def test_the_map_ignores_units_and_contrast(refine, phantom, tmp_path):
    scaled = rewritten(phantom, tmp_path / "scaled", lambda values: 500 + 40 * values)
    other = refine(folder=scaled, recompute_normalization=True, invert_contrast=True)[1]
    assert (other - refine(recompute_normalization=True)[1]).abs().max() < 1e-2


def test_a_tomogram_without_halves_gets_the_map_of_its_halves(refine, tmp_path):
    halves = halves_of(balls_and_bilayer(), 12)
    even, _ = written(tmp_path / "pair", halves, voxel_size=10)
    whole, _ = written(tmp_path / "whole", [sum(halves) / 2] * 2, voxel_size=10)
    general = {"model_checkpoint_file": SHIPPED_WEIGHTS}
    alone = refine(tomo0_files=whole, tomo1_files=[], single=True, **general)[1]
    assert (alone - refine(folder=even.parent, **general)[1]).abs().mean() < 0.01


@pytest.mark.parametrize("voxel_size", [4, 10])
def test_the_judge_ignores_units_and_contrast_and_its_parts_leave_no_seams(voxel_size, monkeypatch):
    judge, generator = Judge(voxel_size), torch.Generator().manual_seed(0)
    result, noise = torch.randn(2, 6, 5 * judge.reach, 7, generator=generator)
    given, rows = result + noise, range(3, 5 * judge.reach)
    whole = judge.chances(result, given, 0.5, rows)
    monkeypatch.setattr("ddw.inference.judge._VOXELS_AT_ONCE", 1)
    assert torch.allclose(judge.chances(7 - 3 * result, 7 - 3 * given, 4.5, rows), whole, atol=1e-4)


@pytest.mark.parametrize("finest", [0.1, 0.2, 9])
def test_noise_that_a_poor_model_passes_on_scores_low(finest):
    judge, noise = Judge(10), torch.from_numpy(halves_of(torch.zeros(SHAPE), 12)[0])
    result = filtered(noise, torch.exp(-((radii(SHAPE) / finest) ** 2)))
    chances = judge.chances(result, noise, judge.variance(noise), range(SHAPE[1]))
    assert chances.quantile(0.95) < 0.5


@pytest.mark.parametrize(("shape", "voxel_size"), [((2, 40, 40), 10), ((8, 24, 40), 3)])
def test_a_volume_that_is_one_cell_thick_gets_a_result_and_a_map(
    refine, tmp_path, shape, voxel_size
):
    shared, *noises = np.random.default_rng(0).standard_normal((3, *shape))
    written(tmp_path, [shared + noise for noise in noises], voxel_size)
    volumes = refine(folder=tmp_path, model_checkpoint_file=SHIPPED_WEIGHTS)
    assert [tuple(one.shape) for one in volumes if one.isfinite().all()] == [shape] * 2
