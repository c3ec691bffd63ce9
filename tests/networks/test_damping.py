"""An answer is flattened only where it is as weak as that to noise."""

import pytest
import torch

from ddw.networks.damping import PLANE_REACH, Damping, moments

DAMPING = Damping(torch.tensor(3.0))


@pytest.fixture
def inputs():
    """Of power 1, and with the mean 0 in each cell."""
    return torch.ones(1, 32, 40, 160) * (-1) ** torch.arange(160)


@pytest.mark.parametrize(("share", "kept"), [(0.06, 0), (0.12, 0.5), (0.24, 1)])
def test_the_answers_share_decides_up_to_the_faces_and_beside_blanks(inputs, share, kept):
    inputs[..., :12] = 0
    assert (DAMPING.applied(inputs, share * inputs, inputs) - kept * inputs).abs().max() < 1e-3


def test_the_level_of_empty_ice_stays(inputs):
    answers = 0.04 + 0.04 * inputs
    assert (DAMPING.applied(3 * answers, answers, inputs) - 0.12).abs().max() < 1e-4


def test_a_feature_stays_whole_and_acts_within_the_reach_only(inputs):
    answers, feature = 0.09 * inputs, (0, slice(10, 20), slice(15, 25), slice(72, 80))
    before = DAMPING.applied(answers, answers, inputs)
    answers[feature] += 2
    after = DAMPING.applied(answers, answers, inputs)
    changed = (after != before).flatten(0, 2).any(0).nonzero()
    assert (after - answers)[feature].abs().max() < 0.01
    assert changed.min() >= 72 - PLANE_REACH and changed.max() < 80 + PLANE_REACH


def test_a_stream_gives_the_same(inputs):
    answers = 0.12 * torch.randn(inputs.shape, generator=torch.Generator().manual_seed(0))
    planes = (map(moments, one[0].unbind(1)) for one in (answers, inputs))
    rows = DAMPING.streamed(iter(answers[0, :, 5:].unbind(1)), *planes, 5)
    whole = DAMPING.applied(answers, answers, inputs)
    assert (torch.stack([*rows], 1) - whole[0, :, 5:]).abs().max() < 1e-5
