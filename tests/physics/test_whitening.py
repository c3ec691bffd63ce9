import pytest
import torch

from ddw.physics.fourier import filtered, frequencies, radii
from ddw.physics.whitening import CUBE, Whitening, gains

SHAPE = (CUBE,) * 3


def noise(seed, count=6):
    return torch.randn(count, *SHAPE, generator=torch.Generator().manual_seed(seed))


def whitened(cubes):
    return filtered(cubes, gains(Whitening.measured_in(cubes).kernel, SHAPE))


@pytest.mark.parametrize("seed", range(3))
def test_units_and_filters_do_not_show_in_a_whitened_volume(seed):
    cubes, k = noise(seed), frequencies(SHAPE)
    ramp = (0.05 + k[..., 0].hypot(k[..., 2])) ** 0.5
    other = filtered(cubes, 10.0 ** (3 * seed - 3) * ramp * torch.exp(-3 * radii(SHAPE)))
    assert whitened(cubes).std() == pytest.approx(1, abs=0.05)
    assert (whitened(other) - whitened(cubes)).std() < 0.1


def test_one_cube_with_gold_changes_little():
    cubes = noise(0, 9)
    plain = Whitening.measured_in(cubes)
    cubes[0, 20:26, 20:26, 20:26] = 100
    assert torch.allclose(Whitening.measured_in(cubes).undo, plain.undo, atol=0.01)


def test_gains_are_the_spectrum_of_the_kernel():
    kernel = Whitening.measured_in(noise(0, 1)).kernel
    spread = torch.fft.rfftn(kernel, (40, 35, 50)).abs()
    assert torch.allclose(gains(kernel, (40, 35, 50)).abs(), spread, atol=1e-4)
