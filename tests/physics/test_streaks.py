import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import gaussian_filter

from ddw.physics.beads import Bead, erase_beads
from ddw.physics.outliers import near_outliers
from ddw.physics.projection import detector_width, project, reconstruct
from ddw.physics.streaks import REACH
from ddw.physics.wedge import Wedge

SHAPE = (48, 24, 96)


def beads(*centres):
    points = np.moveaxis(np.indices(SHAPE), 0, -1)
    distance = np.min([np.linalg.norm(points - centre, axis=-1) for centre in centres], axis=0)
    return torch.tensor(np.clip(3.5 - distance, 0, 1)).float()


def noise(shape=SHAPE):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def without_streaks(volume, wedge):
    cleaned = volume.clone()
    erase_beads(cleaned, [], wedge)
    return torch.where(near_outliers(volume), volume, cleaned)


def imaged(low, high, wobble=0):
    tilts, (depth, _, width) = list(range(low, high + 1, 2)), SHAPE
    images = project(beads((20, 12, 30), (30, 13, 64)), tilts, detector_width(depth, width))
    shifts = np.round(wobble * np.sin(np.radians(tilts) * 7)).astype(int).tolist()
    images = torch.stack([one.roll(n, 1) for one, n in zip(images, shifts, strict=True)])
    gold = reconstruct(images, tilts, depth, width)
    return 60 * gold / gold.max()


@pytest.mark.parametrize(("low", "high"), [(-60, 60), (-44, 66)])
def test_the_streaks_of_imaged_beads_are_taken_out(low, high):
    volume = noise() + imaged(low, high)
    left, around = without_streaks(volume, Wedge(low, high)), ~near_outliers(volume)
    assert (left - noise())[around].var() < 0.4 * (volume - noise())[around].var()
    assert torch.equal(left[:, :6], volume[:, :6])


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("wobble", [1, 2])
def test_the_rays_of_beads_that_move_between_tilts_are_taken_out(wobble, sign):
    volume = noise() + sign / 4 * imaged(-60, 60, wobble)
    left, around = without_streaks(volume, Wedge(-60, 60)), ~near_outliers(volume)
    coarse = [gaussian_filter((one - noise()) * around, 1.5).var() for one in (left, volume)]
    assert coarse[0] < 0.1 * coarse[1]


@pytest.mark.parametrize("aside", [0, 4, 8])
def test_a_membrane_in_line_with_a_bead_keeps_most_of_its_density(aside):
    across = torch.arange(SHAPE[2]) - 30.0 - aside
    membrane = (0.7 * torch.exp(-(across**2) / 8)).expand(SHAPE)
    volumes = [noise() + imaged(-60, 60) / 8 + added for added in (0, membrane)]
    for volume in volumes:
        erase_beads(volume, [Bead(20, 12, 30, 4), Bead(30, 13, 64, 4)], Wedge(-60, 60))
    kept, whole = (one[28:, 10:15] for one in (volumes[1] - volumes[0], membrane))
    assert (kept * whole).sum() > 0.7 * whole.square().sum()


@pytest.mark.parametrize("value", [50, 1000])
@pytest.mark.parametrize("where", [np.s_[26, 12, 40], np.s_[2:5, 11:14, 92:95]])
def test_an_outlier_without_streaks_changes_little_beside_a_bead(value, where):
    volume = noise() + imaged(-60, 60)
    spoiled = volume.clone()
    spoiled[where] = value
    plain, found = (without_streaks(v, Wedge(-60, 60)) for v in (volume, spoiled))
    assert (found - plain)[~near_outliers(spoiled)].abs().max() < 2  # within the noise


def test_streaks_end_within_their_reach_on_a_large_plane():
    volume = noise((300, 1, 700))
    volume[:48, 0, :96] += imaged(-60, 60)[:, 12]
    changed = without_streaks(volume, Wedge(-60, 60)) != volume
    assert changed[..., 96:200].any()
    assert not changed[..., 96 + REACH :].any()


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
def test_removing_streaks_does_not_blow_up(shape, tilts, gain):
    volume = gain * noise(shape)
    assert without_streaks(volume, Wedge(*tilts)).norm() <= 1.05 * volume.norm()
