"""What the matched recipe shows its network."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

from ddw.models.model import ModelCard
from ddw.models.registry import new_model
from ddw.physics.fourier import filtered, from_spectrum, radii, spectrum
from ddw.physics.signal import Signal
from ddw.physics.specimens import Specimens
from ddw.physics.wedge import Wedge
from ddw.recipes.matched import Matched
from ddw.recipes.prior import Prior
from ddw.subtomos.dataset import Subtomo

BOX, STORED = (24,) * 3, (32,) * 3


def calibrated(wedge, signal, prior):
    generator, mask = torch.Generator().manual_seed(0), wedge.mask(STORED)
    gain = signal * torch.exp(-((radii(STORED) / 0.25) ** 2))
    subtomos = []
    for _ in range(16):
        white = torch.randn(3, *STORED, generator=generator)
        halves = filtered(white[0], gain * mask) + filtered(white[1:], mask)
        subtomos.append(Subtomo(halves, None, wedge, None))
    card = ModelCard(
        recipe="matched", network={"width": 4}, subtomo_size=BOX[0], voxel_size=10, prior=prior
    )
    recipe = Matched(card)
    means = torch.stack([recipe.measure(one, None) for one in subtomos]).double().mean(0)
    row = torch.cat([torch.tensor([len(subtomos)]), means])
    recipe.calibrate(row[None], [wedge], new_model(card), 0)
    return recipe, subtomos


def drawn(recipe, subtomos, progress, count=64):
    rngs = [np.random.default_rng(seed) for seed in range(count)]
    return recipe.examples([subtomos[index % 16] for index in range(count)], rngs, progress)


def watched(kind, method):
    return mock.patch.object(kind, method, autospec=True, side_effect=getattr(kind, method))


def test_an_inputs_noise_says_nothing_of_its_targets():
    examples = drawn(*calibrated(Wedge(-60, 60), signal=0, prior=False), progress=0.5)
    inputs, targets, weights = spectrum(examples.inputs), examples.targets, examples.weights
    shared = (weights * (inputs * targets.conj()).real).sum()
    assert shared.abs() < 0.02 * (weights * inputs.abs().square()).sum()


@pytest.mark.parametrize("axis", [1, 3])
def test_the_noise_on_a_face_says_nothing_of_that_in_the_hidden_wedge(axis):
    wedge = Wedge(-60, 60)
    recipe, subtomos = calibrated(wedge, signal=0, prior=False)
    colour = torch.exp(-((radii(STORED) / 0.2) ** 2))
    subtomos = [replace(one, halves=filtered(one.halves, colour)) for one in subtomos]
    examples = drawn(recipe, subtomos, progress=0.5, count=256)
    asked = (examples.weights > 0) * (1 - wedge.mask(BOX))
    hidden = from_spectrum(examples.targets * asked, BOX)
    shared = (examples.inputs * hidden).select(axis, 0).mean()
    assert shared.abs() < 0.03 * examples.inputs.std() * hidden.std()


@pytest.mark.parametrize("by_tilt", [False, True])
def test_only_halves_split_by_tilt_get_noise_from_another_place(by_tilt):
    """Density and the halves' difference are both strongest at low x."""
    wedge, measured = Wedge(-60, 60), Signal.of

    def with_streaks(*measures):
        signal = measured(*measures)
        return replace(signal, streaks=torch.full_like(signal.streaks, by_tilt))

    with mock.patch.object(Signal, "of", with_streaks):
        recipe, subtomos = calibrated(wedge, signal=0, prior=False)
    left = (torch.arange(STORED[2]) < STORED[2] // 2).float()
    difference = subtomos[0].halves[0] * (1 + 2 * left)
    subtomo = Subtomo(torch.stack([left + difference, left - difference]), None, wedge, None)
    for seed in range(4):
        mean, noise = recipe._cropped(subtomo, np.random.default_rng(seed))
        assert (noise[mean < 0.5].std() > noise[mean > 0.5].std()) == by_tilt


@pytest.mark.parametrize("wedge", [Wedge(-60, 60), Wedge(-30, 66)])
def test_the_prior_hides_the_tomograms_own_wedge_and_asks_for_it(wedge):
    recipe, subtomos = calibrated(wedge, signal=1.0, prior=True)
    examples, wider = drawn(recipe, subtomos, 0.0), Wedge(wedge.tilt_min - 15, wedge.tilt_max + 15)
    hidden, seen = (wider.mask(BOX) == 0) & (radii(BOX) > 0.15), wedge.mask(BOX) == 1
    inputs, targets = (one.abs().square() for one in (spectrum(examples.inputs), examples.targets))
    assert inputs[:, hidden].mean() < 0.15 * inputs[:, seen].mean()
    assert targets[:, hidden].mean() > 0.2 * targets[:, seen & (radii(BOX) > 0.15)].mean()
    assert (examples.weights[:, hidden] > 0).all()
    assert from_spectrum(examples.targets, BOX).isfinite().all()


def test_only_the_real_halves_teach_the_background():
    recipe, subtomos = calibrated(Wedge(-60, 60), signal=0.3, prior=True)
    simulated, real = (drawn(recipe, subtomos, progress).weights for progress in (0.0, 1.0))
    cycles = radii(BOX) * BOX[0]
    assert (simulated[:, cycles < 1.5] == 0).all()
    assert (simulated[:, cycles > 2] > 0).all()
    assert (real.sum(0)[cycles < 1.5] > 0).all()


def test_the_wedge_erases_more_of_a_membrane_that_faces_the_beam():
    specimens, rng = Specimens(48, 10.0, 2, (0,)), np.random.default_rng(0)
    ice = torch.zeros(48, 48, 48)

    def erased(facing):
        walls = torch.stack([specimens.with_membrane(ice, rng, facing) for _ in range(40)])
        power = spectrum(walls).abs().square() * (radii(ice.shape) > 0.05)
        return (power * (1 - Wedge(-60, 60).mask(ice.shape))).sum() / power.sum()

    assert erased(True) > 1.3 * erased(False)


def test_validation_never_meets_the_prior():
    recipe, subtomos = calibrated(Wedge(-60, 60), signal=1.0, prior=True)
    recipe._prior.draw = None
    assert drawn(recipe, subtomos, 1.0, 16).inputs.isfinite().all()
    with pytest.raises(TypeError):
        drawn(recipe, subtomos, 0.9, 16)


def test_a_fit_ends_on_the_real_halves_and_on_few_membranes():
    recipe, subtomos = calibrated(Wedge(-60, 60), signal=0.3, prior=True)

    def shares(progress):
        """Of the examples that are simulated, and of membranes to specimens."""
        with (
            watched(Prior, "draw") as simulated,
            watched(Specimens, "draw") as specimens,
            watched(Specimens, "with_membrane") as membranes,
        ):
            drawn(recipe, subtomos, progress, 128)
        return simulated.call_count / 128, membranes.call_count / specimens.call_count

    start, middle, end = map(shares, (0.0, 0.5, 0.99))
    assert start[0] == 1
    assert 0.35 < middle[0] < 0.65
    assert end[0] < 0.25
    assert end[1] <= 1 < middle[1]


@pytest.mark.parametrize("wedge", [Wedge(-60, 60), Wedge(-30, 66)])
def test_every_real_example_asks_for_denoising(wedge):
    weights = drawn(*calibrated(wedge, signal=0.3, prior=False), progress=0.5).weights
    asked = (weights * wedge.mask(BOX) > 0).float().mean((1, 2, 3))
    assert asked.min() > 0.1


def test_turned_examples_count_texture_as_noise_as_upright_ones_do():
    """The gain doubles d, as for a tomogram whose texture has three times the noise's power."""
    wedge, powers = Wedge(-60, 60), []
    for ratio in (1.0, 4.0):
        with mock.patch.object(Signal, "true_noise", lambda _, s, r=ratio: r + 0 * radii(s)):
            examples = drawn(*calibrated(wedge, signal=0, prior=False), progress=0.5)
        denoised = examples.weights * wedge.mask(BOX)
        powers.append((denoised * examples.targets.abs().square()).sum((1, 2, 3)))
    assert (powers[1] / powers[0]).min() > 2.5


def test_a_step_goes_the_same_way_and_as_far_whatever_the_size_of_its_loss():
    recipe, subtomos = calibrated(Wedge(-60, 60), signal=1.0, prior=False)
    model = new_model(recipe.card)
    means = torch.stack([recipe.measure(one, None) for one in subtomos]).double().mean(0)
    recipe.calibrate(torch.cat([torch.tensor([16]), means])[None], [subtomos[0].wedge], model, 0)

    def gradient(factor):
        model.zero_grad()
        (factor * recipe.losses(model, subtomos[:1], [np.random.default_rng(0)])).backward()
        recipe.adjust_gradients()
        return torch.cat([one.grad.flatten() for one in model.parameters()])

    assert gradient(1).norm() > 0
    torch.testing.assert_close(gradient(32), gradient(1))
    assert (gradient(0) == 0).all()
