import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ddw.physics.fourier import convolved, filtered, mean_power, spectrum
from ddw.physics.rotation import permuted
from ddw.physics.wedge import Wedge, shared_mirrors

shapes = st.tuples(*[st.integers(2, 13)] * 3)
wedges = st.builds(Wedge, st.floats(-85, -5), st.floats(5, 85))
ODD_WEDGES = [
    Wedge(-50, 62, ((10.3, 24.1),)),
    Wedge(-55, 55, about_x=11),
    Wedge(-55, 55, about_z=-14),
    Wedge(-41, 63, about_x=-9, about_z=7),
    Wedge(-52, 52, second_series=(-38, 57)),
]


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def test_the_mask_keeps_the_tilts_between_its_limits():
    mask = Wedge(-30, 50).mask((9, 3, 9))
    assert mask[0, 1, 0] == 1  # on the tilt axis
    assert mask[1, 0, 0] == 0  # along the beam
    assert mask[2, 0, 2] == 1  # +45°
    assert mask[-2, 0, 2] == 0  # -45°
    assert Wedge.of_width(60) == Wedge(-60, 60)


@given(shapes, wedges)
def test_masking_is_self_adjoint_and_loses_nothing_to_the_real_fft(shape, wedge):
    a, b, mask = noise(*shape), noise(*shape, seed=1), wedge.mask(shape)
    assert (filtered(a, mask) * b).sum() == pytest.approx(
        float((a * filtered(b, mask)).sum()), abs=1e-3
    )
    assert torch.allclose(spectrum(filtered(a, mask)), spectrum(a) * mask, atol=1e-5)


@given(shapes, wedges)
def test_any_slab_of_y_is_masked_as_the_whole_volume_is(shape, wedge):
    volume = noise(*shape)
    slab = wedge.measured_part(volume[:, 1:])
    assert torch.allclose(slab, filtered(volume, wedge.mask(shape))[:, 1:], atol=1e-5)


@given(
    wedges | st.sampled_from(ODD_WEDGES),
    st.permutations(range(3)),
    st.tuples(*[st.sampled_from([-1, 1])] * 3),
)
def test_the_rotated_mask_is_where_a_rotated_volume_has_its_power(wedge, order, signs):
    symmetry, shape = np.eye(3)[list(order)] * signs, (9, 9, 9)
    turned = permuted(filtered(noise(*shape), wedge.mask(shape))[None], symmetry, 9, np.zeros(3))[0]
    mask = wedge.mask(shape, rotation=torch.tensor(symmetry).float())
    assert torch.equal(spectrum(turned).abs() > 1e-4, mask > 0)


def test_a_list_of_tilts_has_a_gap_where_several_are_missing():
    wedge = Wedge.of_tilts(tilt for tilt in range(60, -61, -3) if tilt not in (-30, 12, 15, 18))
    assert wedge == Wedge(-60, 60, ((10.5, 19.5),))
    assert len(wedge.tilts) == 37
    mask = wedge.mask((21, 1, 21))
    assert (mask[2, 0, 8], mask[-2, 0, 8]) == (0, 1)  # ±14°


@pytest.mark.parametrize("wedge", ODD_WEDGES)
def test_the_mirrors_are_those_that_keep_the_mask(wedge):
    shape = (15,) * 3
    volume = filtered(noise(*shape), wedge.mask(shape))
    for axis in range(3):
        held = spectrum(volume.flip(axis)).abs() > 1e-4
        assert torch.equal(held, wedge.mirrored(axis).mask(shape) > 0)
        assert torch.equal(held, wedge.mask(shape) > 0) == ((axis,) in wedge.mirrors)
    assert shared_mirrors([wedge, Wedge(-60, 61)]) == wedge.mirrors


@pytest.mark.parametrize("wedge", ODD_WEDGES)
def test_slabs_with_their_context_give_the_measured_part_of_any_wedge(wedge, monkeypatch):
    volume, reach = noise(24, 100, 25), wedge.context_rows
    whole = wedge.measured_part(volume)
    monkeypatch.setattr("ddw.physics.fourier._FILTERED_VOXELS", 1)
    slab = wedge.measured_part(volume[:, 30 - reach : 70 + reach])
    assert torch.allclose(slab[:, reach : reach + 40], whole[:, 30:70], atol=1e-5)
    exact = filtered(volume, wedge.mask(volume.shape))
    assert (whole - exact).square().mean() < 0.03


@given(shapes)
def test_power_over_the_half_spectrum_is_the_mean_square(shape):
    volume = noise(*shape)
    power = mean_power(spectrum(volume), torch.tensor(1.0), shape[2])
    assert power == pytest.approx(float(volume.square().mean()), rel=1e-4)


@pytest.mark.parametrize("width", [5, 256, 300, 520])
def test_convolving_in_blocks_equals_convolving_directly(width):
    volume, kernel = noise(7, 6, width), noise(5, 5, 5, seed=1)
    direct = torch.conv3d(volume[None], kernel.flip(0, 1, 2)[None, None])[0]
    assert torch.allclose(convolved(volume, kernel), direct, atol=1e-3)
