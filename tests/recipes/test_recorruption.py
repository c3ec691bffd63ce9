"""The noise that the matched recipe adds to its examples."""

import pytest
import torch

from ddw.physics.fourier import filtered, spectrum
from ddw.physics.wedge import Wedge
from ddw.recipes.recorruption import correlated_part, flipped_noise

BOX = (24,) * 3


def noise(wedge):
    return filtered(torch.randn(BOX, generator=torch.Generator().manual_seed(0)), wedge.mask(BOX))


def test_displaced_noise_is_new_and_keeps_an_uneven_wedge():
    wedge = Wedge(-30, 66)
    before = noise(wedge)
    after = flipped_noise(before, wedge)
    assert (before * after).mean().abs() < 0.05 * before.var()
    assert float(after.std()) == pytest.approx(float(before.std()), rel=1e-4)
    assert filtered(after, wedge.mask(BOX)).var() > 0.98 * after.var()


def test_displacing_leaves_blank_regions_blank_and_the_rest_noisy():
    _, y, x = torch.meshgrid(*map(torch.arange, BOX), indexing="ij")
    blank = x < y // 6 * 2 + 2
    after = flipped_noise(noise(Wedge(-60, 60)).masked_fill(blank, 0), Wedge(-60, 60))
    assert (after[blank] == 0).float().mean() > 0.9
    assert (after[~blank] != 0).float().mean() > 0.97


def test_a_target_gets_all_of_the_shown_noise_and_only_some_of_the_hidden():
    mask, whole = Wedge(-60, 60).mask(BOX), spectrum(noise(Wedge(-89, 89)))
    taken = correlated_part(whole, mask, Wedge(-60, 60))
    torch.testing.assert_close(taken[mask == 1], whole[mask == 1])
    assert 0.3 < taken[mask == 0].norm() / whole[mask == 0].norm() < 0.8
