import pytest
import torch

from ddw.networks.resnet import TunedNet


@pytest.mark.parametrize("shape", [(16, 8, 12), (12, 8, 8), (4, 4, 4)])
def test_a_volume_alone_gets_the_answer_and_gradients_that_it_gets_in_a_batch(shape):
    torch.manual_seed(0)
    network, volumes = TunedNet(4, 1), torch.randn(2, *shape)
    alone, together = network(volumes[:1])[0], network(volumes)[0]
    assert torch.allclose(alone, together, atol=1e-6)
    first, second = (
        torch.autograd.grad(output.square().sum(), list(network.parameters()))
        for output in (alone, together)
    )
    assert all(torch.allclose(a, b, atol=1e-4) for a, b in zip(first, second, strict=True))


@torch.no_grad()
def test_the_bypass_can_pass_on_every_frequency():
    torch.manual_seed(0)
    network, volumes = TunedNet(4, 1, bypass=True), torch.randn(1, 8, 8, 8)
    closed = network(volumes)
    network.bypass.fill_(1)
    passed = (network(volumes) - closed) / volumes
    assert torch.allclose(passed, passed.median(), rtol=1e-2)
    assert passed.median() >= 1
