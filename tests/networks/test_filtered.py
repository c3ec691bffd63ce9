import torch

from ddw.networks.filtered import FilteredNet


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
