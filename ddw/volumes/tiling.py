"""Cutting a volume into tiles, one axis at a time, and putting the results together."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ddw import heartbeat
from ddw.physics.placing import uploaded
from ddw.volumes.volume import offsets, slices

EDGE_MARGIN = 8  # of reflected context, where a tile with a halo meets the volume's end


@dataclass(frozen=True)
class Window:
    """Along one axis: what a tile reads, what it yields, and with what weights (None: all 1)."""

    source: range
    kept: range
    weights: Tensor | None = None

    def within(self, span: range) -> "Window":
        kept = range(max(self.kept.start, span.start), min(self.kept.stop, span.stop))
        if self.weights is None or not kept:
            return Window(self.source, kept)
        return Window(self.source, kept, self.weights[offsets(kept, self.kept)])


Windows = list[list[Window]]  # for each axis


@dataclass(frozen=True)
class Blending:
    """Overlapping cubes of one size, for a network whose output depends on all that it sees."""

    size: int
    overlap: int
    advice = "Free it, or lower --subtomo-size"
    batches = True  # small tiles need company to fill a GPU

    @property
    def margin(self) -> int:
        return self.size

    @property
    def step(self) -> int:
        return self.size - self.overlap

    @property
    def effect(self) -> list[int]:
        """What the result depends on."""
        return [self.size, self.overlap]

    def voxels(self, windows: Windows) -> int:
        return largest_tile(windows)

    def windows(self, shape: Sequence[int], rows: range, voxels: float) -> Windows:
        whole = (blended_windows(length, self.size, self.overlap) for length in shape)
        return [
            [part for window in axis if (part := window.within(span)).kept]
            for axis, span in zip(whole, (range(shape[0]), rows, range(shape[2])), strict=True)
        ]


@dataclass(frozen=True)
class Halos:
    """Tiles of any size, for a network that looks no further than `margin`."""

    margin: int
    step: int  # the network's stride
    streams: bool = False  # True: a tile has any height, and ends where the volume does
    advice = "Free it"
    batches = False

    @property
    def effect(self) -> list[int]:
        return [0, 0]

    def voxels(self, windows: Windows) -> int:
        """That are held at once; of a stream, those of one plane."""
        return largest_tile(windows[::2] if self.streams else windows)

    def windows(self, shape: Sequence[int], rows: range, voxels: float) -> Windows:
        """The longest edge is cut until tiles have at most `voxels`, or are mostly halo."""
        box, counts = (range(shape[0]), rows, range(shape[2])), [1, 1, 1]
        beyond = 0 if self.streams else EDGE_MARGIN
        while True:
            cores = [
                _rounded_up(math.ceil(len(span) / count), self.step)
                for span, count in zip(box, counts, strict=True)
            ]
            axes = zip(box, shape, cores, strict=True)
            windows = [halo_windows(*axis, self.margin, self.step, beyond) for axis in axes]
            longest = max((0, 2) if self.streams else range(3), key=cores.__getitem__)
            if self.voxels(windows) <= voxels or cores[longest] <= 2 * self.step:
                return windows
            counts[longest] += 1


Tiling = Blending | Halos


def largest_tile(windows: Windows) -> int:
    return math.prod(max(len(window.source) for window in axis) for axis in windows)


def blended_windows(length: int, size: int, overlap: int) -> list[Window]:
    """DeepDeWedge's cubes and linear ramps, with weights that sum to 1 at every voxel."""
    stride = size - overlap
    padded = max(size, length + stride - (length - size) % stride)
    starts = [start for start in range(0, padded - size + 1, stride) if start < length]
    rise = torch.ones(size)
    rise[:overlap] = torch.linspace(0, 1, overlap) + 1e-6
    ramp, total = torch.minimum(rise, rise.flip(0)), torch.zeros(padded)
    for start in starts:
        total[start : start + size] += ramp
    spans = (range(start, start + size) for start in starts)
    return [
        Window(span, span, ramp / total[span.start : span.stop]).within(range(length))
        for span in spans
    ]


def halo_windows(
    span: range, length: int, core: int, halo: int, stride: int, beyond: int = EDGE_MARGIN
) -> list[Window]:
    """Windows over `span` whose kept voxels are as one window over the whole axis gives them."""
    end = _rounded_up(length, stride) + beyond
    windows = []
    for start in range(span.start, span.stop, core):
        stop = min(start + core, span.stop)
        first = max((start - halo) // stride * stride, -beyond)
        windows.append(
            Window(range(first, min(_rounded_up(stop + halo, stride), end)), range(start, stop))
        )
    return windows


def covered(windows: Sequence[Window]) -> range:
    return range(min(w.source.start for w in windows), max(w.source.stop for w in windows))


def run_tiles(
    network: Callable[[Tensor], Tensor],
    block: Tensor,
    block_box: Sequence[range],
    windows: Sequence[Sequence[Window]],
    batch_size: int,
    on_progress: Callable[[float], None] = lambda _: None,
) -> Tensor:
    """The network's output on the kept voxels. `block` holds the volume over `block_box`."""
    box = [range(axis[0].kept.start, axis[-1].kept.stop) for axis in windows]
    output = block.new_zeros([len(span) for span in box])
    tiles, done = sorted(itertools.product(*windows), key=_tile_shape), 0
    for _, same_shape in itertools.groupby(tiles, _tile_shape):
        while batch := list(itertools.islice(same_shape, batch_size)):
            inputs = [block[slices([w.source for w in tile], block_box)] for tile in batch]
            results = network(torch.stack(inputs))
            for tile, result in zip(batch, results, strict=True):
                kept = [window.kept for window in tile]
                part = result[slices(kept, [window.source for window in tile])]
                for axis, window in enumerate(tile):
                    if window.weights is not None:
                        weights = uploaded(window.weights, part.device)
                        part = part * weights.view(-1, *[1] * (2 - axis))
                output[slices(kept, box)] += part.to(output.device)
            del results, result, part
            heartbeat.beat()
            on_progress((done := done + len(batch)) / len(tiles))
    return output


def _tile_shape(tile: Sequence[Window]) -> list[int]:
    return [len(window.source) for window in tile]


def _rounded_up(length: int, stride: int) -> int:
    return length + -length % stride
