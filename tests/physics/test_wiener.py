import torch

from ddw.physics.fourier import filtered, radii
from ddw.physics.wiener import best_linear


def test_it_is_nearly_as_good_as_the_ideal_filter_whatever_the_result_holds():
    white, *noises = torch.randn(3, 32, 48, 48, generator=torch.Generator().manual_seed(0))
    amplitude = 2 * torch.exp(-((radii(white.shape) / 0.2) ** 2))
    truth = filtered(white, amplitude)
    halves = torch.stack([truth + noise for noise in noises])
    ideal = filtered(halves.mean(0), amplitude**2 / (amplitude**2 + 0.5))
    for result in (truth, 0 * truth, -truth):
        made = best_linear(1e-6 * halves + 1e-5, 1e-6 * result) / 1e-6
        assert (made - truth).std() < 1.1 * (ideal - truth).std()


def test_signal_that_the_halves_do_not_share_is_kept_if_the_result_shows_it():
    first, second = torch.randn(2, 16, 32, 32, generator=torch.Generator().manual_seed(0))
    mean = (first + second) / 2
    assert (best_linear(torch.stack([first, second]), mean) - mean).std() < 0.02
