"""The faster ways give what torch's own layers give, and the same gradients."""

import pytest
import torch
from torch.nn import functional

from ddw.networks.convolutions import CellConvolution, Convolution
from ddw.networks.folding import folded, interpolated, unfolded

SHAPES = [(1, 8, 6, 10), (1, 2, 1, 3), (1, 6, 4, 4), (1, 5, 4, 6), (2, 4, 4, 4)]  # batch, z, y, x


def assert_alike(ours, theirs, *leaves):
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-5)
    gradient = torch.randn(theirs.shape)
    found, expected = (
        torch.autograd.grad(one, leaves, gradient, retain_graph=True) for one in (ours, theirs)
    )
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def features(shape, channels, layout=torch.channels_last_3d):
    torch.manual_seed(0)
    values = torch.randn(shape[0], channels, *shape[1:])
    return values.contiguous(memory_format=layout).requires_grad_()


@pytest.mark.parametrize("layout", [torch.channels_last_3d, torch.contiguous_format])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_convolution(shape, layout):
    given, layer = features(shape, 8, layout), Convolution(8, 5).to(memory_format=layout)
    expected = functional.conv3d(given, layer.weight, layer.bias, padding=1)
    assert_alike(layer(given), expected, given, layer.weight, layer.bias)


@pytest.mark.parametrize("edge", [1, 2])
@pytest.mark.parametrize("shape", [shape for shape in SHAPES if min(shape[1:]) > 1])
def test_a_convolution_of_cells(shape, edge):
    given, layer = features(shape, 8), CellConvolution(8, 5, edge)
    expected = functional.conv3d(given, layer.weight, layer.bias, stride=edge)
    assert_alike(layer(given), expected, given, layer.weight, layer.bias)


@pytest.mark.parametrize("shape", SHAPES)
def test_interpolation(shape):
    given = features(shape, 3)
    expected = functional.interpolate(given, scale_factor=2, mode="trilinear")
    assert_alike(interpolated(given), expected, given)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_folding_puts_each_voxel_of_a_cell_in_its_channel(dtype):
    torch.manual_seed(0)
    whole = torch.randn(2, 5, 6, 9, dtype=dtype, requires_grad=True)
    volumes = whole[:, 1:, :, 1:]  # its pairs are not aligned in memory
    corners = [volumes[:, z::2, y::2, x::2] for z in (0, 1) for y in (0, 1) for x in (0, 1)]
    assert_alike(folded(volumes), torch.stack(corners, 1), whole)
    assert_alike(unfolded(folded(volumes)), volumes.clone(), whole)
