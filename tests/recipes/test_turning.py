import numpy as np
import pytest
import torch

from ddw.physics.wedge import Wedge
from ddw.recipes.turning import upright


@pytest.mark.parametrize(("wedge", "count"), [(Wedge(-60, 60), 8), (Wedge(-30, 66), 4)])
def test_upright_boxes_come_in_every_mirror_that_keeps_the_wedge_and_no_other(wedge, count):
    shape, rng = (15,) * 3, np.random.default_rng(0)
    mask = wedge.mask(shape)
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    volume = torch.fft.irfftn(torch.fft.rfftn(noise) * (mask == 1), shape)
    boxes = torch.cat([upright(volume[None], 15, wedge, rng) for _ in range(64)]).unique(dim=0)
    assert len(boxes) == count
    assert torch.fft.rfftn(boxes, dim=(1, 2, 3))[:, mask == 0].abs().max() < 1e-3
