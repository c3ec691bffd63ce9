"""The networks' layers on streams of rows, for inference. A row of features is (z, x, channels)."""

from collections.abc import Callable
from functools import partial
from itertools import islice

import torch
from torch import Tensor, nn
from torch.nn import functional

from ddw.networks.blocks import NOTCH_REACH, Residual, notched, without_nyquist
from ddw.networks.folding import folded, unfolded
from ddw.networks.streams import Rows, forked, neighbourhoods, padded
from ddw.physics.fourier import smooth_size

# Winograd's F(2, 3) makes four taps of three (Lavin and Gray, CVPR 2016).
_WINOGRAD = torch.tensor([[2.0, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]]) / 2


def filtered(planes: Rows, kernel: Tensor, shape: tuple[int, int], first: int = 0) -> Rows:
    """By a centred cube, with zeros past the ends, from row `first` on.

    It works by FFT within a plane, and tap by tap in Y.
    """
    reach = len(kernel) // 2
    size = [2 * smooth_size((max(length, reach + 1) + reach + 1) // 2) for length in shape]
    ends = (0, size[1] - len(kernel), 0, size[0] - len(kernel))
    gains: list[Tensor] = []
    symmetric = torch.equal(kernel, kernel.flip(1))
    for index, tap in enumerate(kernel.flip(1).unbind(1)):
        if symmetric and index > reach:
            gains.append(gains[2 * reach - index])
        else:
            gains.append(torch.fft.rfft2(functional.pad(tap, ends).roll((-reach, -reach), (0, 1))))
    spectra = map(partial(torch.fft.rfft2, s=size), planes)
    for near in islice(neighbourhoods(spectra, reach), first, None):
        total = near[reach] * gains[reach]
        for step in range(reach):
            total.addcmul_(near[step], gains[step]).addcmul_(near[-1 - step], gains[-1 - step])
        yield torch.fft.irfft2(total, size)[: shape[0], : shape[1]]


def without_nyquist_rows(planes: Rows) -> Rows:
    within = (without_nyquist(plane[None])[0] for plane in planes)
    return (notched(near.__getitem__) for near in neighbourhoods(within, NOTCH_REACH, True))


def folded_rows(planes: Rows, dtype: torch.dtype) -> Rows:
    def fold(*pair: Tensor) -> Tensor:
        return folded(torch.stack(pair, 1)[None].to(dtype))[0, :, :, 0].movedim(0, -1)

    return map(fold, planes, planes)


def unfolded_rows(rows: Rows) -> Rows:
    for row in rows:
        yield from unfolded(row.movedim(-1, 0)[None, :, :, None])[0].float().unbind(1)


def convolved(rows: Rows, layer: nn.Conv3d, dtype: torch.dtype, early: bool = False) -> Rows:
    """A 3³ convolution, two rows at a time. With `early`, the pairs start one row before the first.

    A late layer after an early one finds its rows as soon as they are made, so less is queued.
    """
    fewer_products = layer.weight.is_cpu and dtype == torch.float32
    pair_from = _by_winograd(layer) if fewer_products else _directly(layer, dtype)

    def outputs() -> Rows:
        held = []
        for row in padded(rows, 1 + early, 1):
            held.append(row)
            if len(held) == 4:
                pair = pair_from(*held)
                del held[:2]
                yield pair.pop(0)
                yield pair.pop()
        if len(held) == 3:
            yield pair_from(*held, held[-1])[0]

    return islice(outputs(), early, None)


def through_blocks(rows: Rows, blocks: nn.Module, dtype: torch.dtype) -> Rows:
    for block in blocks.children():
        assert isinstance(block, Residual)
        rows, skips = forked(rows)
        rows = convolved(map(block.activation, rows), block.first, dtype, early=True)
        rows = convolved(map(partial(block.activation, inplace=True), rows), block.second, dtype)
        rows = map(Tensor.add_, rows, skips)
    return rows


def halved(rows: Rows, layer: nn.Module, dtype: torch.dtype) -> Rows:
    """A convolution of each 2³ cell."""
    kernel, bias = _weights(layer, dtype)
    first, second = _taps(kernel)
    return map(lambda a, b: _in_plane(a, first, bias).add_(_in_plane(b, second)), rows, rows)


def mixed(rows: Rows, layer: nn.Module, dtype: torch.dtype) -> Rows:
    """A 1³ convolution."""
    kernel, bias = _weights(layer, dtype)
    return map(partial(functional.linear, weight=kernel.flatten(1), bias=bias), rows)


def enlarged(rows: Rows, smoothly: bool) -> Rows:
    """To twice the resolution, as `interpolated` or as `in_each_cell` does it."""
    mode = "bilinear" if smoothly else "nearest"
    for near in neighbourhoods(rows, int(smoothly), repeat_ends=True):
        for side in (0, -1):
            row = near[1].lerp(near[side], 0.25) if smoothly else near[0]
            yield _from_image(functional.interpolate(_as_image(row), scale_factor=2, mode=mode))


def with_gated(row: Tensor, skip: Tensor, gate: Tensor) -> Tensor:
    """Adds to a row in place. The gate has half its resolution."""
    cells = (len(gate), 2, gate.shape[1], 2, -1)
    row.view(cells).addcmul_(skip.view(cells), gate[:, None, :, None])
    return row


def _by_winograd(layer: nn.Module) -> Callable[..., list[Tensor]]:
    """Two rows take four convolutions of a plane instead of six."""
    kernel, bias = _weights(layer, torch.float32)
    taps = _taps(torch.einsum("ty,oizyx->oiztx", _WINOGRAD, kernel))

    def pair(a: Tensor, b: Tensor, c: Tensor, d: Tensor) -> list[Tensor]:
        even, odd = _in_plane(b + c, taps[1], bias), _in_plane(c - b, taps[2])
        first = _in_plane(a - c, taps[0]).add_(even).add_(odd)
        return [first, even.sub_(odd).sub_(_in_plane(b - d, taps[3]))]

    return pair


def _directly(layer: nn.Module, dtype: torch.dtype) -> Callable[..., list[Tensor]]:
    kernel, bias = _weights(layer, dtype)
    kernel = kernel.transpose(2, 3).contiguous(memory_format=torch.channels_last_3d)

    def pair(*rows: Tensor) -> list[Tensor]:
        slab = functional.conv3d(_as_image(torch.stack(rows)), kernel, bias, padding=(0, 1, 1))
        return list(_from_image(slab))

    return pair


def _in_plane(row: Tensor, tap: Tensor, bias: Tensor | None = None) -> Tensor:
    stride, padding = (1, 1) if tap.shape[-1] == 3 else (2, 0)
    return _from_image(functional.conv2d(_as_image(row), tap, bias, stride, padding))


def _weights(layer: nn.Module, dtype: torch.dtype) -> list[Tensor]:
    return [one.detach().to(dtype) for one in layer.parameters()]


def _taps(kernel: Tensor) -> list[Tensor]:
    return [tap.contiguous(memory_format=torch.channels_last) for tap in kernel.unbind(3)]


def _as_image(values: Tensor) -> Tensor:
    return values[None].movedim(-1, 1)


def _from_image(image: Tensor) -> Tensor:
    return image.movedim(1, -1)[0].contiguous()
