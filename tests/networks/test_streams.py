"""A stream of rows gives what one pass over the whole volume gives."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from ddw.networks.filtered import FilteredNet
from ddw.networks.streams import RowBuffer, forked
from ddw.networks.whitened import WhitenedNet
from ddw.physics.whitening import Whitening

SHAPES = [(8, 8, 8), (16, 24, 8), (8, 136, 24)]


def network_of(kind, down=(1, 2), up=(1, 1)):
    """With its further arguments. Its kernels have no symmetry, and its furthest voxels count."""
    torch.manual_seed(0)
    if kind == "whitened":
        network = WhitenedNet((4, 6, 10), down, up, (3, 5)).eval()
        network.head.weight.data *= 10  # or its answer would be flattened, as that to noise is
        network.caps.head.normal_(std=0.1)
        return network, Whitening(*torch.randn(2, 33, 33, 33) / 99)
    network = FilteredNet(2).eval()
    network.kernels.normal_(std=0.03)
    network.gain.fill_(9)
    network.bypass.data.fill_(0.7)
    return (network,)


def streamed(network, volume, dtype, *more, first=0):
    rows = network.streamed(iter(volume.unbind(1)), volume.shape[::2], first, dtype, iter, *more)
    return torch.stack(list(rows), 1)


@pytest.mark.parametrize("kind", ["filtered", "whitened"])
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.bfloat16, 0.1)])
def test_a_stream_equals_the_single_pass(kind, shape, dtype, tolerance):
    (network, *more), volume = network_of(kind), torch.randn(shape)
    whole, answer = network(volume[None], *more)[0], streamed(network, volume, dtype, *more)
    assert not answer.requires_grad
    assert (answer - whole).abs().max() < tolerance * whole.std()


@pytest.mark.parametrize(("down", "up"), [((1, 2), (1, 1)), ((1, 1), (2, 1)), ((2, 1), (3, 0))])
def test_the_whitened_networks_reach_is_the_least_that_holds(down, up):
    """A NaN marks every row that depends on it, however faintly."""
    network, whitening = network_of("whitened", down, up)
    furthest = 0
    for row in (112, 119):
        volume = torch.zeros(8, 232, 8)
        volume[:, row] = torch.nan
        cells = streamed(network, volume, torch.float32, whitening)[0, :, 0].view(-1, 8)
        starts = 8 * cells.isnan().any(1).nonzero()
        furthest = max(furthest, row - (starts.min() + 7), starts.max() - row)
    assert network.row_reach - 8 < furthest <= network.row_reach


@pytest.mark.parametrize(
    "shape", [("filtered",), ("whitened", (1, 2), (1, 1)), ("whitened", (2, 1), (3, 2))]
)
def test_a_stream_may_leave_out_its_first_rows(shape):
    (network, *more), volume = network_of(*shape), torch.randn(8, 144, 8)
    whole = network(volume[None], *more)[0]
    for first in (1, 20, *range(64, 72), 95, 113, 143):
        answer = streamed(network, volume, torch.float32, *more, first=first)
        assert (answer - whole[:, first:]).abs().max() < 2e-5 * whole.std()


def test_two_threads_may_read_the_two_ends_of_a_fork():
    def slowly():
        for row in range(20):
            time.sleep(0.002)
            yield row

    with ThreadPoolExecutor(2) as pool:
        assert [*pool.map(list, forked(slowly()))] == [[*range(20)]] * 2


def test_slabs_of_a_stream_may_overlap_and_skip():
    volume = torch.arange(2 * 30 * 3).view(2, 30, 3)
    buffer = RowBuffer(volume[:, 4:].unbind(1), 4)
    for start, stop, overlap in [(5, 9, None), (6, 8, None), (6, 12, 2), (10, 13, 9), (20, 30, 0)]:
        assert torch.equal(buffer.slab(range(start, stop), overlap), volume[:, start:stop])
