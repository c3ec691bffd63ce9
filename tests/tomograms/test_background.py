"""A strong, smooth background is hidden from the network, and comes back in the result."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ddw
from ddw.models.general import SHIPPED_WEIGHTS
from ddw.tomograms.background import Background
from tests.specimens import SHAPE, balls_and_bilayer, halves_of, written
from tests.support import correlation, use_thin_slabs


def uneven(shape):
    z, y, x = np.indices(shape)
    return np.float32(np.sin(x / 60) + np.cos(y / 40) + z / 200)


@given(st.tuples(*[st.integers(1, 30)] * 3), st.integers(1, 4), st.booleans())
def test_it_is_found_at_any_size_and_beside_a_blank_border(counts, edge, bordered):
    shape = tuple(edge * count for count in counts)
    truth = torch.from_numpy(uneven(shape))
    cells = torch.nn.functional.avg_pool3d(truth[None], edge)[0]
    blank = counts[2] // 5 * bordered
    cells[..., :blank] = 0
    if background := Background.found_in(cells, edge, shape, 10):
        error = background.at([*map(range, shape)]) - truth
        assert min(counts) < 4 or error[..., blank * edge :].abs().max() < 0.1
    else:
        assert min(counts) < 4


def test_noise_and_one_dense_object_are_no_background():
    cells = torch.randn(24, 24, 96, generator=torch.Generator().manual_seed(0))
    assert Background.found_in(cells, 4, (96, 96, 384), 10) is None
    cells[8:16, 8:16, :8] = 20
    assert Background.found_in(cells, 4, (96, 96, 384), 10) is None


@pytest.mark.slow
@pytest.mark.parametrize("gain", [1, 3])
def test_each_result_is_the_plain_one_with_the_background(tmp_path, monkeypatch, gain):
    def restored(name, added):
        even, odd = written(tmp_path / name, [halves[0] + added, gain * (halves[1] + added)], 10)
        options = {"model_checkpoint_file": SHIPPED_WEIGHTS, "separate_halves": True}
        return ddw.refine_tomogram(tomo0_files=even, tomo1_files=odd, **options, return_tomos=True)

    halves = halves_of(balls_and_bilayer(), 12)
    background = uneven(SHAPE) * halves[0].std()
    use_thin_slabs(monkeypatch)
    results = zip(restored("plain", 0), restored("uneven", background), (1, 1, gain), strict=True)
    for plain, result, unit in results:
        assert correlation(result.numpy() - unit * background, plain.numpy()) > 0.95
