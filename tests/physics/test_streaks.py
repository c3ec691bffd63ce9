import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ddw.networks.outliers import near_outliers, streaks_by_row
from ddw.physics.projection import detector_width, project, reconstruct
from ddw.physics.wedge import Wedge

SHAPE = (48, 24, 96)


def beads(*centres):
    points = np.moveaxis(np.indices(SHAPE), 0, -1)
    distance = np.min([np.linalg.norm(points - centre, axis=-1) for centre in centres], axis=0)
    return torch.tensor(np.clip(3.5 - distance, 0, 1)).float()


def noise(shape=SHAPE):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def without_streaks(volume, wedge):
    volume = volume.clone()
    for row, found in streaks_by_row(volume, wedge):
        volume[:, row] -= found
    return volume


@pytest.mark.parametrize(("low", "high"), [(-60, 60), (-44, 66)])
def test_the_streaks_of_imaged_beads_are_taken_out(low, high):
    tilts, (depth, _, width) = list(range(low, high + 1, 2)), SHAPE
    images = project(beads((20, 12, 30), (30, 13, 64)), tilts, detector_width(depth, width))
    gold = reconstruct(images, tilts, depth, width)
    volume = noise() + 60 * gold / gold.max()
    left, around = without_streaks(volume, Wedge(low, high)), ~near_outliers(volume)
    assert (left - noise())[around].var() < 0.4 * (volume - noise())[around].var()
    assert torch.equal(left[~around], volume[~around])
    assert torch.equal(left[:, :6], volume[:, :6])


def test_outliers_that_have_no_streaks_are_given_none():
    volume = noise() + 40 * beads((20, 12, 30))
    volume[5, 3, 80] = -1000
    by_chance = 3 / volume[:, 0].numel()  # of the noise's power, as three shapes are fitted
    assert (without_streaks(volume, Wedge(-60, 60)) - volume).square().mean() < 2 * by_chance


@given(
    st.tuples(*[st.integers(1, 20)] * 3),
    st.sampled_from([(-60, 60), (-89, 89), (0, 70), (-5, 5)]),
    st.sampled_from([1, 4, 1000]),
)
def test_removing_streaks_never_adds_power(shape, tilts, gain):
    volume = gain * noise(shape)
    assert without_streaks(volume, Wedge(*tilts)).norm() <= 1.0001 * volume.norm()
