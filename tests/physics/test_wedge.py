import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ddw.physics.fourier import convolved, filtered, mean_power, spectrum
from ddw.physics.rotation import permuted
from ddw.physics.wedge import Wedge, filtered_by_plane, wedge_mask

shapes = st.tuples(*[st.integers(2, 13)] * 3)
wedges = st.builds(Wedge, st.floats(-85, -5), st.floats(5, 85))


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
    slab = filtered_by_plane(volume[:, 1:], wedge.mask((shape[0], 1, shape[2])))
    assert torch.allclose(slab, filtered(volume, wedge.mask(shape))[:, 1:], atol=1e-5)


@given(wedges, st.permutations(range(3)), st.tuples(*[st.sampled_from([-1, 1])] * 3))
def test_the_rotated_mask_is_where_a_rotated_volume_has_its_power(wedge, order, signs):
    symmetry, shape = np.eye(3)[list(order)] * signs, (9, 9, 9)
    turned = permuted(filtered(noise(*shape), wedge.mask(shape))[None], symmetry, 9, np.zeros(3))[0]
    mask = wedge_mask(torch.tensor(wedge.limits), shape, torch.tensor(symmetry).float())
    assert torch.equal(spectrum(turned).abs() > 1e-4, mask > 0)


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
