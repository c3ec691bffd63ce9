import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from ddw.physics.ctf import Ctf
from ddw.physics.fourier import filtered, radii
from ddw.physics.wedge import Wedge
from ddw.pretraining import examples, specimen
from ddw.pretraining.examples import Simulation, Slab
from ddw.pretraining.microscope import TiltSeries
from ddw.pretraining.specimen import random_specimen


def perfect_series(tilts, noise=0.0):
    none, ctf = np.zeros(len(tilts)), Ctf(0, 10, cs_mm=0, amplitude_contrast=1)
    shifts = np.zeros((len(tilts), 2))
    return TiltSeries(10, tilts, none, ctf, none + noise, shifts, none, none + 1, False, math.inf)


def blobs(seed):
    white = torch.randn(48, 8, 48, generator=torch.Generator().manual_seed(seed))
    band = torch.exp(-(((radii(white.shape) - 0.2) / 0.06) ** 2))
    return filtered(white, band) * torch.hann_window(48)[:, None, None] ** 2


@pytest.mark.parametrize("limits", [(-60, 60), (-20, 55)])
def test_dense_tilts_give_the_measured_part_in_the_specimens_units(limits):
    density = blobs(0)
    series = perfect_series(np.arange(limits[0], limits[1] + 0.1, 0.5))
    expected = filtered(density, Wedge(*limits).mask(density.shape))
    error = series.reconstruct(density, np.random.default_rng(0)) - expected
    assert error.std() < 0.2 * expected.std()


def test_a_point_leaves_a_streak_along_each_tilt():
    density = torch.zeros(65, 4, 128)
    density[32, :, 64] = 1
    tomogram = perfect_series(np.array([-45.0, 0, 45])).reconstruct(
        density, np.random.default_rng(0)
    )
    assert sorted(tomogram[60, 0].topk(3).indices.tolist()) == [36, 64, 92]


def test_noise_has_the_stated_size_in_each_image():
    """One untilted image is smeared along z, under a ramp whose mean square is 1/12."""
    series = replace(perfect_series(np.array([0.0, 1]), 50), weights=np.array([1.0, 0]))
    noise = series.reconstruct(torch.zeros(2, 128, 128), np.random.default_rng(0))
    assert noise.std() == pytest.approx(5 * math.radians(1) / 12**0.5, rel=0.05)


@pytest.mark.parametrize("seed", range(24))
def test_any_specimen_is_finite(seed):
    rng = np.random.default_rng(seed)
    made = random_specimen((24, 16, 40), rng.uniform(12, 20), rng)
    assert all(part.isfinite().all() for part in vars(made).values())
    assert made.structure.abs().max() < 10


@pytest.mark.parametrize("is_bowl", [False, True])
def test_only_a_whole_vesicle_has_caps_and_they_are_its_top_and_bottom(monkeypatch, is_bowl):
    monkeypatch.setattr(specimen, "_BOWL_SHARE", is_bowl)
    monkeypatch.setattr(specimen, "_OPEN_SHARE", 0)
    slab = specimen._Slab((65, 65, 65), 10, np.random.default_rng(0))
    slab._add_vesicle(np.zeros(3), 200, torch.zeros(slab.shape))
    assert slab.density.max() > 0.3
    assert slab.caps[[12, 52], 32, 32].tolist() == [not is_bowl] * 2
    assert not slab.caps[26:39].any()


def test_some_tomograms_have_noise_in_the_wedge(monkeypatch):
    monkeypatch.setattr(examples, "_WIDTH", 64)
    made = []
    for share in (0, 1):
        monkeypatch.setattr(examples, "_WHITE_NOISE_SHARE", share)
        made.append(Simulation.random(np.random.default_rng(0)))
    added = made[1].tomogram - made[0].tomogram
    assert filtered(added, 1 - Wedge(-60, 60).mask(added.shape)).var() > 0.2 * added.var() > 0
    assert torch.equal(made[0].structure, made[1].structure)


def test_a_slab_shows_its_truth_and_depends_only_on_its_seed():
    rngs = [np.random.default_rng((1, 0)) for _ in range(2)]
    first, second = (Slab.of(Simulation.random(rng), rng).volumes for rng in rngs)
    assert torch.equal(first, second)
    assert first[0].float().std() == pytest.approx(1, abs=0.15)
    assert torch.corrcoef(first.float().flatten(1))[0, 1] > 0.05
