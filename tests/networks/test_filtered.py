import pytest
import torch

from ddw.networks.filtered import FilteredNet


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("span", [range(56, 72), range(61, 67), range(3, 20), range(100, 136)])
@torch.no_grad()
def test_a_wanted_box_gets_the_whole_answer(axis, span):
    torch.manual_seed(0)
    network, shape, wanted = FilteredNet(2).eval(), [16] * 3, [range(16)] * 3
    shape[axis], wanted[axis] = 136, span
    for weights in network.parameters():
        weights.mul_(2)  # so that the furthest voxels count
    taper = torch.hann_window(13, periodic=False)[1:-1] / 3
    network.kernels.copy_(taper[:, None, None] * taper[:, None] * taper)
    tiles = torch.randn(2, *shape)
    whole = network(tiles)
    error = (network(tiles, wanted) - whole).narrow(axis + 1, span.start, len(span))
    assert error.abs().max() < 2e-5 * whole.std()


@torch.no_grad()
def test_an_answer_depends_on_nothing_beyond_the_reach():
    torch.manual_seed(0)
    network, volume = FilteredNet(4).double().eval(), torch.randn(1, 16, 16, 160).double()
    network.kernels.copy_(torch.rand_like(network.kernels) / 100)
    for place in range(72, 80):  # every position within the stride
        changed = volume.clone()
        changed[..., place] += 100
        moved = (network(changed) - network(volume)).abs().amax((0, 1, 2))
        reached = (moved > 1e-6 * moved.max()).nonzero() - place
        assert FilteredNet.stride < reached.abs().max() <= FilteredNet.reach


@torch.no_grad()
def test_refining_leaves_the_filters_that_a_captured_step_reads_in_place():
    network, box = FilteredNet(2), torch.randn(1, 16, 16, 16)
    network(box)
    captured = network._gains_at([16] * 3)
    network.eval()(torch.randn(1, 24, 16, 32))
    network.train()(box)
    assert network._gains_at([16] * 3) is captured


def test_a_fit_scores_the_answer_that_refining_gives():
    torch.manual_seed(0)
    network, box = FilteredNet(2), torch.randn(1, 16, 24, 16)
    network.bypass.data.zero_()
    in_a_fit = network.train()(box)
    with torch.no_grad():
        refined = network.eval()(box)
    assert (in_a_fit - refined).abs().max() < 1e-4 * refined.std()
