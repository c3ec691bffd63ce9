"""A source of voxels seen in the one axis order: the beam along z, the tilt axis along y."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Literal

import torch
from torch import Tensor

from ddw.physics.placing import HOST, uploaded
from ddw.volumes.source import VoxelSource

AXIS_NAMES: tuple[Literal["z", "y", "x"], ...] = ("z", "y", "x")
SLAB_VOXELS = 2**24
SAMPLE_EDGE = 160

Box = tuple[range, ...]  # along z, y and x
Reader = Callable[[Box], Tensor]  # gives (..., z, y, x), also past the volume's ends


@dataclass(frozen=True)
class Axes:
    """The array axes of a file that are the beam and the tilt axis."""

    beam: int = 0
    tilt: int = 1

    @property
    def order(self) -> tuple[int, int, int]:
        return self.beam, self.tilt, 3 - self.beam - self.tilt

    @property
    def inverse(self) -> tuple[int, ...]:
        return tuple(self.order.index(axis) for axis in range(3))

    def __str__(self) -> str:
        return f"beam along {AXIS_NAMES[self.beam]}, tilt axis {AXIS_NAMES[self.tilt]}"


@dataclass(frozen=True)
class Volume:
    source: VoxelSource
    axes: Axes

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.source.shape[axis] for axis in self.axes.order)

    def read(self, box: Sequence[range], device: torch.device = HOST) -> Tensor:
        """The voxels in a zyx box. Past its ends the volume is reflected."""
        held = list(map(needed_for, box, self.shape))
        block = self.source.read([held[axis] for axis in self.axes.inverse])
        values = uploaded(torch.from_numpy(block), device).permute(self.axes.order)
        if held == list(box):
            return values
        whole = list(map(hull, held, box))
        padded = values.new_empty([len(span) for span in whole])
        padded[slices(held, whole)] = values
        reflect_ends(padded, whole, box, self.shape)
        return padded[slices(box, whole)]


def read_together(boxes: Iterable[Box], read: Reader) -> Iterator[tuple[Box, Tensor]]:
    """Each box and its voxels. Boxes on the same rows take one read: files give whole rows."""
    columns = defaultdict(list)
    for z, y, x in boxes:
        columns[z, y].append(x)
    for (z, y), spans in columns.items():
        whole = reduce(hull, spans)
        if len(z) * len(y) * len(whole) > 2 * SLAB_VOXELS:
            yield from (((z, y, x), read((z, y, x))) for x in spans)
        else:
            rows = read((z, y, whole))
            yield from (((z, y, x), rows[..., offsets(x, whole)].clone()) for x in spans)
            del rows


def reflect_ends(
    block: Tensor, whole: Sequence[range], box: Sequence[range], shape: Sequence[int]
) -> None:
    """`block` lies over `whole`, and holds what is `needed_for` a box. This completes that box."""
    for axis, (own, wanted, length) in enumerate(zip(whole, box, shape, strict=True)):
        before = range(wanted.start, min(wanted.stop, 0))
        for end in filter(None, (before, range(max(wanted.start, length), wanted.stop))):
            picks = reflected(end, length, block.device) - own.start
            block.narrow(axis, end.start - own.start, len(end)).copy_(
                block.index_select(axis, picks)
            )


def reflected(wanted: range, length: int, device: torch.device = HOST) -> Tensor:
    """Indices folded into range(length), without repeating the end voxels."""
    period = max(2 * length - 2, 1)
    folded = torch.arange(wanted.start, wanted.stop, device=device) % period
    return torch.minimum(folded, period - folded)


def needed_for(wanted: range, length: int) -> range:
    """The part of range(length) that `wanted` shows or reflects."""
    picks = reflected(wanted, length)
    return range(int(picks.min()), int(picks.max()) + 1)


def hull(first: range, second: range) -> range:
    return range(min(first.start, second.start), max(first.stop, second.stop))


def offsets(inner: range, outer: range) -> slice:
    return slice(inner.start - outer.start, inner.stop - outer.start)


def slices(inner: Sequence[range], outer: Sequence[range]) -> tuple[slice, ...]:
    """Where a box lies in an array over a larger box."""
    return tuple(map(offsets, inner, outer))


def cut(span: range, step: int) -> list[range]:
    return [span[start : start + step] for start in range(0, len(span), step)]


def slabs(shape: Sequence[int], voxels: int = SLAB_VOXELS) -> list[range]:
    """Ranges of y that cover a volume, each of about `voxels` voxels."""
    return cut(range(shape[1]), max(1, voxels // (shape[0] * shape[2])))


def whole_box(shape: Sequence[int]) -> Box:
    return tuple(map(range, shape))


def sample_boxes(within: Box, edge: int = SAMPLE_EDGE, depth: float = 0.5) -> list[Box]:
    """Up to eight blocks: what is measured without reading a whole volume.

    `depth` moves them along the shorter axes, from one face at 0 to the other at 1.
    """
    spans, shortest = [], min(map(len, within))
    for span in within:
        size = min(len(span), edge)
        if len(span) >= 2 * max(edge, shortest):
            starts = [quarter * len(span) // 4 - size // 2 for quarter in (1, 3)]
        else:
            starts = [int((len(span) - size) * depth)]
        spans.append([span[start : start + size] for start in starts])
    return list(itertools.product(*spans))
