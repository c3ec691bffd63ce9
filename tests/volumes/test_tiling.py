import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ddw.networks.resnet import TunedNet
from ddw.volumes import tiling
from ddw.volumes.volume import reflected

shapes = st.tuples(*[st.integers(1, 30)] * 3)


def tiled(network, volume, windows, batch=3):
    box = [tiling.covered(axis) for axis in windows]
    z, y, x = map(reflected, box, volume.shape)
    return tiling.run_tiles(network, volume[z][:, y][..., x], box, windows, batch)


def noise(shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@given(shapes, st.sampled_from([(8, 0), (8, 1), (8, 3), (12, 8), (32, 11)]))
def test_blending_an_identity_returns_the_volume(shape, subtomo):
    volume, windows = noise(shape), [tiling.blended_windows(length, *subtomo) for length in shape]
    assert torch.allclose(tiled(torch.clone, volume, windows), volume, atol=1e-5)


@given(shapes, st.integers(5, 40))
def test_tiling_an_identity_with_halos_returns_the_volume(shape, core):
    windows = [tiling.halo_windows(range(length), length, core, 8, 4) for length in shape]
    assert torch.equal(tiled(torch.clone, noise(shape), windows), noise(shape))


@pytest.mark.parametrize("depth", [1, 2])
@torch.no_grad()
def test_the_networks_halo_gives_the_whole_volume_answer(depth):
    torch.manual_seed(0)
    network, volume = TunedNet(4, depth).double(), noise((3, 5, 150)).double()
    volume[1, 2, ::13] = 50

    def answer(core):
        windows = [tiling.halo_windows(range(n), n, core, network.reach, 4) for n in volume.shape]
        return tiled(lambda tiles: network(tiles.double()), volume, windows)

    assert torch.allclose(answer(1000), answer(10), rtol=0, atol=1e-7)


def test_tiles_stay_within_the_memory_given():
    windows = tiling.Halos(24, 4).windows((300, 1000, 1000), range(96, 192), 10**7)
    z, y, x = (max(len(window.source) for window in axis) for axis in windows)
    assert 5 * 10**6 < z * y * x <= 10**7


@torch.no_grad()
def test_the_tuned_network_cannot_make_a_checkerboard_of_a_constant():
    torch.manual_seed(0)
    network = TunedNet(8, 1)
    inner = network(torch.full((1, 56, 56, 56), 3.0))[0, 24:32, 24:32, 24:32]
    assert inner.std() < 1e-6 < inner.abs().mean()
