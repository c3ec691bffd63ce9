"""Signal and noise, as read from halves whose truth is known."""

import math

import pytest
import torch

from ddw.physics.fourier import filtered, frequencies, radii
from ddw.physics.signal import Signal, by_frequency, measure_halves
from ddw.physics.wedge import Wedge

SHAPE, WEDGE, BLOCKS = (32, 32, 32), Wedge(-60, 60), 24
SPECTRUM = 2 * torch.exp(-((radii(SHAPE) / 0.35) ** 2))
AXIS_DISTANCE = frequencies(SHAPE)[..., [0, 2]].norm(dim=-1)


def field(power, generator):
    return filtered(torch.randn(SHAPE, generator=generator), power**0.5 * WEDGE.mask(SHAPE))


def measured(seed, power=SPECTRUM, shared=1.0):
    """The halves' mean has noise of power 1. What they do not share comes with opposite signs."""
    generator, rows = torch.Generator().manual_seed(seed), []
    for _ in range(BLOCKS):
        signal, streaks = field(power, generator), field(power * (1 - shared), generator)
        halves = [signal + sign * streaks + field(2.0, generator) for sign in (1, -1)]
        rows.append(measure_halves(torch.stack(halves), WEDGE).double())
    return Signal.of(torch.stack(rows).mean(0), BLOCKS, WEDGE)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("split", ["frames", "tilts"])
def test_the_signal_is_found_however_the_halves_are_split(seed, split):
    signal = measured(seed, shared=(AXIS_DISTANCE < 0.12).float() if split == "tilts" else 1.0)
    band = (radii(SHAPE) > 0.15) & (radii(SHAPE) < 0.3)
    assert (by_frequency(signal.power, SHAPE) / SPECTRUM)[band].mean() == pytest.approx(1, abs=0.25)
    far = band & (AXIS_DISTANCE > 0.2)
    noise = (signal.true_noise(SHAPE) * by_frequency(signal.noise, SHAPE))[far].mean()
    assert noise == pytest.approx(1, abs=0.3)
    assert math.isinf(signal.shared_reach) == (split == "frames")


@pytest.mark.parametrize("seed", range(3))
def test_pure_noise_shows_no_signal(seed):
    assert measured(seed, power=0 * SPECTRUM).share < 0.002
