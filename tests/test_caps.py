"""The shipped model closes vesicles, and continues no other membrane."""

import pytest
import torch

from benchmarks.caps import VESICLE, X, Z, cap_contrast
from ddw.checkpoints.checkpoint import read_checkpoint
from ddw.models.general import SHIPPED_WEIGHTS
from ddw.physics.whitening import Whitening
from tests.specimens import recorded

pytestmark = pytest.mark.slow


def test_a_vesicle_is_closed():
    assert cap_contrast(VESICLE) > 0.7  # the U-Net alone gives 0.34


@pytest.mark.parametrize("present", [X < -18, Z.abs() < 28], ids=["a bowl", "cut by milling"])
def test_what_is_left_of_a_vesicle_is_not_closed(present):
    assert cap_contrast(VESICLE * present) < 0.15


@torch.no_grad()
def test_a_strip_with_its_margin_has_the_caps_of_the_whole_plane():
    volume = recorded(VESICLE[:, 16:48].repeat(1, 1, 2), 2.5, by_tilt=False).mean(0)
    volume /= volume.std()
    whitening = Whitening.measured_in([volume[:48, :, :48]])
    model, kept = read_checkpoint(SHIPPED_WEIGHTS).model().with_whitening(whitening), 96
    whole, strip = (model(one[None]) for one in (volume, volume[..., : kept + model.unet.reach]))
    assert (strip[..., :kept] - whole[..., :kept]).abs().max() < 1e-3 * whole.std()
