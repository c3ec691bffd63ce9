import pytest
import torch
from scipy.ndimage import gaussian_filter

from ddw.physics.contrast import contrast_match, contrast_terms

SHAPE = 64, 64, 64


def spots(seed):
    places = torch.rand(SHAPE, generator=torch.Generator().manual_seed(seed)) < 1e-3
    return torch.from_numpy(gaussian_filter(places.float(), 2.5)) * 250


def keeping_bright_spots_but_no_gold(volumes):
    return volumes.where(volumes > 0, volumes / 2) * (volumes < 4)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("sign", [1, -1])
def test_a_bead_does_not_outvote_the_specimen(seed, sign):
    block = spots(seed)
    block[20:27, 20:27, 20:27] = 12
    shown = sign * (block - block.median())
    assert sign * contrast_match([contrast_terms(keeping_bright_spots_but_no_gold, shown, 10)]) > 3


def test_blank_cells_speak_for_no_contrast():
    blocks = torch.randn(12, *SHAPE, generator=torch.Generator().manual_seed(0))
    blocks[:, :40] = 0
    terms = [contrast_terms(keeping_bright_spots_but_no_gold, block / 2, 10) for block in blocks]
    assert max(abs(contrast_match([one])) for one in terms) < 3.5


def test_a_model_that_takes_either_contrast_prefers_none():
    assert contrast_match([contrast_terms(lambda volumes: volumes / 2, spots(0), 10)]) == 0
