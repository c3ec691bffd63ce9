"""Models whose answers are known, on a signal that is known."""

import math
from dataclasses import replace

import pytest
import torch

from ddw.inference.blocks import Blocks, shared_reach
from ddw.inference.evidence import measure_denoising, measure_filling
from ddw.models.model import ModelCard
from ddw.models.registry import new_model
from ddw.physics.ctf import Ctf, Remainder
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
    return Blocks([halves], WEDGE, ctf and Remainder(ctf))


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
    assert filling.correlation == pytest.approx(correlation, abs=0.08)
    assert filling.support == pytest.approx(correlation, abs=0.08)


def test_signal_that_is_left_out_costs_no_support_and_invented_signal_does():
    coarse = (radii(SHAPE) < 0.125).float()
    part, invented = filtered(smooth(0), coarse), filtered(smooth(2), 1 - coarse)
    for measure in (measure_denoising, measure_filling):
        modest, bold = (
            measure(answering(p), sample_of(smooth(0))) for p in (part, part + invented)
        )
        share = float(part.var() / smooth(0).var())
        assert modest.support == pytest.approx(1, abs=0.05)
        assert (modest.recovered, bold.support) == pytest.approx((share, share), abs=0.07)


def blurred(volumes):
    return torch.nn.functional.avg_pool3d(volumes, 3, 1, 1)


@pytest.mark.parametrize("function", [torch.clone, blurred])
def test_passing_on_the_input_earns_nothing_even_where_the_faces_cut_the_signal(function):
    cut_out = smooth(0, (64, 64, 64))[:40, :48, :56] + torch.linspace(0, 9, 48)[:, None]
    filling = measure_filling(
        model(function), Blocks([cut_out + noise(1, (2, *SHAPE))], WEDGE, None)
    )
    assert filling.recovered < 0.01
    assert filling.support < max(0.5, 2 * filling.error)


def test_the_unmeasured_wedge_is_never_compared():
    invented = filtered(smooth(2), 1 - WEDGE.mask(SHAPE))
    truthful, inventive = (
        measure_filling(answering(smooth(0) + extra), sample_of(smooth(0))).support
        for extra in (0, 5 * invented)
    )
    assert inventive == pytest.approx(truthful, abs=0.01)


@pytest.mark.parametrize("mix", [1.0, 0.25])
def test_denoising_ranks_the_truth_the_wiener_filter_and_the_raw_input(mix, monkeypatch):
    monkeypatch.setattr(type(model(None)), "test_mix", mix)
    power = 16 * torch.exp(-2 * (radii(SHAPE) / 0.2) ** 2)
    truth, wiener, copy = (
        measure_denoising(one, sample_of(smooth(0)))
        for one in (
            answering(smooth(0)),
            model(lambda v: filtered(v, power / (power + (1 + mix**2) / 2))),
            model(torch.clone),
        )
    )
    assert (truth.recovered, truth.support, wiener.support) == pytest.approx((1, 1, 1), abs=0.03)
    assert copy.recovered < wiener.recovered < 0.95
    assert copy.support < 0.5


def test_a_prediction_free_of_the_ctf_is_compared_as_it_would_be_recorded():
    ctf = Ctf(defocus_um=2, voxel_size=10)
    recorded = filtered(smooth(0), Remainder(ctf).at(radii(SHAPE)))
    aware, unaware = (
        measure_denoising(answering(smooth(0)), sample_of(recorded, known)).recovered
        for known in (ctf, None)
    )
    assert aware == pytest.approx(1, abs=0.04)
    assert unaware < aware - 0.02


@pytest.mark.parametrize("seed", range(8))
def test_noise_shares_no_signal(seed):
    sample = Blocks([noise(seed, (2, 32, 32, 32))], WEDGE, None)
    assert not measure_denoising(model(torch.relu), sample).has_signal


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
    assert measure_denoising(perfect, near).recovered == pytest.approx(1, abs=0.03)


def test_a_model_is_shown_nothing_of_the_sector_on_which_it_is_scored():
    sample, shown = sample_of(smooth(0)), []

    def watching(volumes):
        shown.append(volumes[0])
        return volumes

    assert measure_filling(model(watching), sample).power.sum() < 1e-6
    assert len(shown) == 4
    for volume in shown:
        assert filtered(volume, (WEDGE.mask(volume.shape) == 0).float()).std() < 1e-5


@pytest.mark.parametrize("by_tilt", [False, True])
def test_the_wedges_support_counts_the_whole_hidden_sector_for_either_split(by_tilt):
    """The guess is right only near the tilt axis, where halves that are split by tilt agree."""
    signal = smooth(0)
    k = frequencies(SHAPE)
    near = (torch.hypot(k[..., 0], k[..., 2]) <= 0.1).float()
    guess = answering(filtered(signal, near) + filtered(smooth(2), 1 - near))
    streaks = filtered(smooth(3), (1 - near) * WEDGE.mask(SHAPE)) * by_tilt
    (halves,) = sample_of(signal).halves
    sample = Blocks(
        [halves + torch.stack([streaks, -streaks])], WEDGE, None, 0, 0.1 if by_tilt else math.inf
    )
    expected = measure_filling(guess, Blocks([signal.expand(2, *SHAPE)], WEDGE, None)).support
    assert expected < 0.6
    assert measure_filling(guess, sample).support == pytest.approx(expected, abs=0.07)


def test_the_supports_error_is_its_scatter_between_recordings():
    shape = (24, 28, 32)
    found = [
        measure_filling(
            answering(smooth(0, shape)),
            Blocks([smooth(0, shape) + 4 * noise(seed, (2, *shape))], WEDGE),
        )
        for seed in range(10, 30)
    ]
    supports, errors = torch.tensor([(one.support, one.error) for one in found]).T
    assert 0.6 < errors.mean() / supports.std() < 1.8
