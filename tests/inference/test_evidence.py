"""Models whose answers are known, on a signal that is known."""

import math
from dataclasses import replace

import pytest
import torch

from ddw.inference.evidence import (
    Blocks,
    measure_denoising,
    measure_filling,
    shared_reach,
    signal_of,
)
from ddw.models.model import ModelCard
from ddw.models.registry import new_model
from ddw.physics.ctf import Ctf
from ddw.physics.fourier import filtered, frequencies, radii
from ddw.physics.wedge import Wedge
from tests.specimens import recorded

SHAPE = (40, 48, 56)
WEDGE = Wedge(-48, 66)


def noise(seed, shape=SHAPE):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def smooth(seed, shape=SHAPE):
    return 4 * filtered(noise(seed, shape), torch.exp(-((radii(shape) / 0.2) ** 2)))


def sample_of(signal, ctf=None):
    halves = filtered(signal + noise(1, (2, *SHAPE)), WEDGE.mask(SHAPE))
    return Blocks([halves], WEDGE, ctf)


def model(function):
    made = new_model(ModelCard(recipe="matched", network={"width": 2}))
    made.on_any_size = function
    return made


def answering(volume):
    """Gives the volume, turned like the input, whatever the input holds."""
    turned = {v.shape: v for v in (volume, volume.rot90(1, (1, 2)), volume.rot90(1, (0, 1)))}
    return model(lambda shown: turned[shown.shape[1:]][None])


@pytest.mark.parametrize("correlation", [1.0, 0.7, 0.0])
def test_the_wedge_score_is_the_correlation_with_the_noise_free_signal(correlation):
    guess = correlation * smooth(0) + (1 - correlation**2) ** 0.5 * smooth(2)
    filling = measure_filling(answering(guess), sample_of(smooth(0)))
    assert filling.score == pytest.approx(correlation, abs=0.08)
    assert (filling.limit is None) == (correlation == 0)


def test_the_limit_is_where_the_prediction_stops_being_right():
    coarse = (radii(SHAPE) < 0.125).float()
    guess = filtered(smooth(0), coarse) + filtered(smooth(2), 1 - coarse)
    limit = measure_filling(answering(guess), sample_of(smooth(0))).limit
    assert limit == pytest.approx(0.125, abs=0.012)


def blurred(volumes):
    return torch.nn.functional.avg_pool3d(volumes, 3, 1, 1)


@pytest.mark.parametrize("function", [torch.clone, blurred])
def test_passing_on_the_input_earns_nothing_even_where_the_faces_cut_the_signal(function):
    cut_out = smooth(0, (64, 64, 64))[:40, :48, :56] + torch.linspace(0, 9, 48)[:, None]
    filling = measure_filling(
        model(function), Blocks([cut_out + noise(1, (2, *SHAPE))], WEDGE, None)
    )
    assert abs(filling.score) < 0.1
    assert filling.limit is None


def test_the_unmeasured_wedge_is_never_compared():
    invented = filtered(smooth(2), 1 - WEDGE.mask(SHAPE))
    truthful, inventive = (
        measure_filling(answering(smooth(0) + extra), sample_of(smooth(0))).score
        for extra in (0, 5 * invented)
    )
    assert inventive == pytest.approx(truthful, abs=0.01)


@pytest.mark.parametrize("mix", [1.0, 0.25])
def test_denoising_ranks_the_truth_the_wiener_filter_and_the_raw_input(mix):
    variance = (1 + mix**2) / 2
    sample, power = sample_of(smooth(0)), 16 * torch.exp(-2 * (radii(SHAPE) / 0.2) ** 2)
    wiener = measure_denoising(
        model(lambda v: filtered(v, power / (power + variance))), sample, mix
    )
    copy = measure_denoising(model(torch.clone), sample, mix)
    assert measure_denoising(answering(smooth(0)), sample, mix).score() == pytest.approx(
        1, abs=0.03
    )
    assert wiener.score() == pytest.approx(wiener.score("linear_filter"), abs=0.01)
    assert copy.score() == pytest.approx(copy.score("raw"), abs=1e-4)
    assert copy.score() < wiener.score() < 0.95


def test_a_prediction_free_of_the_ctf_is_compared_as_it_would_be_recorded():
    ctf = Ctf(defocus_um=2, voxel_size=10)
    recorded = filtered(smooth(0), ctf.remainder(radii(SHAPE)))
    aware, unaware = (
        measure_denoising(answering(smooth(0)), sample_of(recorded, known)).score()
        for known in (ctf, None)
    )
    assert aware == pytest.approx(1, abs=0.04)
    assert unaware < aware - 0.02


@pytest.mark.parametrize("seed", range(8))
def test_noise_shares_no_signal(seed):
    sample = Blocks([noise(seed, (2, 32, 32, 32))], WEDGE, None)
    filling = measure_filling(model(torch.relu), sample)
    assert (filling.tally.shared, filling.score, filling.limit) == (0, 0, None)


def test_a_linear_filter_is_not_credited_with_what_it_fits_by_chance():
    """At low dose and on a small block, gains that are fitted to it would seem to beat the best."""
    shape, margins = (24, 24, 24), []
    power = torch.exp(-2 * (radii(shape) / 0.2) ** 2)
    best = model(lambda volumes: filtered(volumes, power / (power + 1)))
    for seed in range(12):
        halves = smooth(seed, shape) / 4 + noise(100 + seed, (2, *shape))
        found = measure_denoising(best, Blocks([halves], None, None), 1.0)
        margins.append(found.score("linear_filter") - found.score())
    assert abs(sum(margins)) / len(margins) < 0.03


@pytest.mark.parametrize("level", [0, 1, 30])
def test_only_halves_that_are_split_by_tilt_are_compared_near_the_axis(level):
    by_frame, by_tilt = (
        shared_reach([recorded(smooth(0, (48,) * 3), level + 1e-3, split)], Wedge(-60, 60))
        for split in (False, True)
    )
    assert by_frame == math.inf
    assert by_tilt <= 0.3


def test_the_opposite_streaks_of_halves_split_by_tilt_do_not_count_against_a_model():
    truth = filtered(noise(0, (48,) * 3), torch.exp(-((radii((48,) * 3) / 0.5) ** 2)))
    halves, wedge = recorded(truth, 0.1, by_tilt=True), Wedge(-60, 60)
    whole = recorded(truth, 0, by_tilt=False)[:1]
    perfect = model(lambda _: whole)
    everywhere = Blocks([halves], wedge, None)
    near = replace(everywhere, reach=shared_reach([halves], wedge))
    assert measure_denoising(perfect, near).score() == pytest.approx(1, abs=0.03)
    assert abs(measure_denoising(perfect, everywhere).score() - 1) > 0.15


def test_a_model_is_shown_nothing_of_the_sector_on_which_it_is_scored():
    sample, shown = sample_of(smooth(0)), []

    def watching(volumes):
        shown.append(volumes[0])
        return volumes

    assert measure_filling(model(watching), sample).tally.power.sum() < 1e-6
    assert len(shown) == 4
    for volume in shown:
        assert filtered(volume, (WEDGE.mask(volume.shape) == 0).float()).std() < 1e-5


@pytest.mark.parametrize("by_tilt", [False, True])
def test_the_wedge_score_counts_the_whole_hidden_sector_for_either_split(by_tilt):
    """The guess is right only near the tilt axis, where halves that are split by tilt agree."""
    signal = smooth(0)
    k = frequencies(SHAPE)
    near = (torch.hypot(k[..., 0], k[..., 2]) <= 0.1).float()
    guess = answering(filtered(signal, near) + filtered(smooth(2), 1 - near))
    streaks = filtered(smooth(3), (1 - near) * WEDGE.mask(SHAPE)) * by_tilt
    (halves,) = sample_of(signal).blocks
    sample = Blocks(
        [halves + torch.stack([streaks, -streaks])], WEDGE, None, 0, 0.1 if by_tilt else math.inf
    )
    expected = measure_filling(guess, Blocks([signal.expand(2, *SHAPE)], WEDGE, None)).score
    assert expected < 0.6
    assert measure_filling(guess, sample).score == pytest.approx(expected, abs=0.07)


def test_the_wedge_scores_error_is_its_scatter_between_recordings():
    shape = (24, 28, 32)
    useless = answering(smooth(2, shape))
    found = [
        measure_filling(
            useless, Blocks([smooth(seed + 50, shape) + noise(seed, (2, *shape))], WEDGE, None)
        )
        for seed in range(10, 30)
    ]
    scores, errors = torch.tensor([(one.score, one.error) for one in found]).T
    assert 0.6 < errors.mean() / scores.std() < 1.8


@pytest.mark.parametrize("contrast", [0.85, 1.4])
def test_the_tomograms_spectrum_steadies_the_score_of_a_faint_block(contrast):
    """The block's contrast is not the tomogram's, and its fine signal is lost in its noise."""

    def faint(seed, shape):
        return filtered(noise(seed, shape), torch.exp(-((radii(shape) / 0.25) ** 2)))

    def back_projected(seed, shape):
        k = frequencies(shape)
        return filtered(noise(seed, (2, *shape)), 3 * torch.hypot(k[..., 0], k[..., 2]).sqrt())

    cube, shape = (48,) * 3, (48, 56, 64)
    signal = signal_of([faint(n, cube) + back_projected(n + 50, cube) for n in range(16)], WEDGE)
    truth = contrast * faint(20, shape)
    guess = answering(truth + contrast * faint(21, shape))
    blocks = (truth + back_projected(seed, shape) for seed in range(30, 36))
    scores = torch.tensor(
        [measure_filling(guess, Blocks([one], WEDGE, None, signal=signal)).score for one in blocks]
    )
    assert (scores - 0.5**0.5).square().mean().sqrt() < 0.06
