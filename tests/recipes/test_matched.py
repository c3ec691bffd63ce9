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
from ddw.physics.wedge import Wedge
from ddw.recipes.matched import Matched
from ddw.subtomos.dataset import Imaging, Subtomo

BOX, STORED = (24,) * 3, (32,) * 3


def calibrated(wedge, signal):
    generator, mask = torch.Generator().manual_seed(0), wedge.mask(STORED)
    gain = signal * torch.exp(-((radii(STORED) / 0.25) ** 2))
    subtomos = []
    for _ in range(16):
        white = torch.randn(3, *STORED, generator=generator)
        halves = filtered(white[0], gain * mask) + filtered(white[1:], mask)
        subtomos.append(Subtomo(halves, None, Imaging(wedge)))
    card = ModelCard(recipe="matched", network={"width": 4}, subtomo_size=BOX[0], voxel_size=10)
    recipe = Matched(card)
    means = torch.stack([recipe.measure(one, None) for one in subtomos]).double().mean(0)
    row = torch.cat([torch.tensor([len(subtomos)]), means])
    recipe.calibrate(row[None], [Imaging(wedge)], new_model(card))
    return recipe, subtomos


def drawn(recipe, subtomos, count=64):
    rngs = [np.random.default_rng(seed) for seed in range(count)]
    return recipe.examples([subtomos[index % 16] for index in range(count)], rngs, False)


def test_an_inputs_noise_says_nothing_of_its_targets():
    examples = drawn(*calibrated(Wedge(-60, 60), signal=0))
    inputs, targets, weights = spectrum(examples.inputs), examples.targets, examples.weights
    shared = (weights * (inputs * targets.conj()).real).sum()
    assert shared.abs() < 0.02 * (weights * inputs.abs().square()).sum()


@pytest.mark.parametrize("axis", [1, 3])
def test_the_noise_on_a_face_says_nothing_of_that_in_the_hidden_wedge(axis):
    wedge = Wedge(-60, 60)
    recipe, subtomos = calibrated(wedge, signal=0)
    colour = torch.exp(-((radii(STORED) / 0.2) ** 2))
    subtomos = [replace(one, halves=filtered(one.halves, colour)) for one in subtomos]
    examples = drawn(recipe, subtomos, count=256)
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
        recipe, subtomos = calibrated(wedge, signal=0)
    left = (torch.arange(STORED[2]) < STORED[2] // 2).float()
    difference = subtomos[0].halves[0] * (1 + 2 * left)
    subtomo = Subtomo(torch.stack([left + difference, left - difference]), None, Imaging(wedge))
    for seed in range(4):
        mean, noise = recipe._cropped(subtomo, np.random.default_rng(seed))
        assert (noise[mean < 0.5].std() > noise[mean > 0.5].std()) == by_tilt


@pytest.mark.parametrize("wedge", [Wedge(-60, 60), Wedge(-30, 66)])
def test_every_example_asks_for_denoising(wedge):
    weights = drawn(*calibrated(wedge, signal=0.3)).weights
    asked = (weights * wedge.mask(BOX) > 0).float().mean((1, 2, 3))
    assert asked.min() > 0.1


def test_turned_examples_scale_their_noise_as_upright_ones_do():
    """The gain doubles d."""
    wedge, powers = Wedge(-60, 60), []
    for ratio in (1.0, 4.0):
        with mock.patch.object(Signal, "true_noise", lambda _, s, r=ratio: r + 0 * radii(s)):
            examples = drawn(*calibrated(wedge, signal=0))
        denoised = examples.weights * wedge.mask(BOX)
        powers.append((denoised * examples.targets.abs().square()).sum((1, 2, 3)))
    assert (powers[1] / powers[0]).min() > 2.5


def test_a_step_goes_the_same_way_and_as_far_whatever_the_size_of_its_loss():
    recipe, subtomos = calibrated(Wedge(-60, 60), signal=1.0)
    model = new_model(recipe.card)
    means = torch.stack([recipe.measure(one, None) for one in subtomos]).double().mean(0)
    recipe.calibrate(torch.cat([torch.tensor([16]), means])[None], [Imaging(Wedge(-60, 60))], model)

    def gradient(factor):
        model.zero_grad()
        (factor * recipe.losses(model, subtomos[:1], [np.random.default_rng(0)])).backward()
        recipe.adjust_gradients()
        return torch.cat([one.grad.flatten() for one in model.parameters()])

    assert gradient(1).norm() > 0
    torch.testing.assert_close(gradient(32), gradient(1))
    assert (gradient(0) == 0).all()
