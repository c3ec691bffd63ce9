"""A source of voxels seen in the one axis order: the beam along z, the tilt axis along y."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from ddw.volumes.source import VoxelSource

AXIS_NAMES: tuple[Literal["z", "y", "x"], ...] = ("z", "y", "x")
SLAB_VOXELS = 2**24
SAMPLE_EDGE = 160
Box = tuple[slice, ...]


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

    def read(self, box: Sequence[range]) -> Tensor:
        """The voxels in a zyx box. Past its ends the volume is reflected."""
        picks = [reflected(wanted, length) for wanted, length in zip(box, self.shape, strict=True)]
        spans = [slice(int(pick.min()), int(pick.max()) + 1) for pick in picks]
        block = self.source.read([spans[axis] for axis in self.axes.inverse])
        values = torch.from_numpy(block).permute(self.axes.order)
        held = [range(span.start, span.stop) for span in spans]
        return mirrored(values, held, box, self.shape)


def mirrored(
    values: Tensor, held: Sequence[range], box: Sequence[range], shape: Sequence[int]
) -> Tensor:
    """`box` of a volume of `shape`, reflected past its ends, from its `values` over `held`."""
    for axis, (own, wanted, length) in enumerate(zip(held, box, shape, strict=True)):
        if wanted == own:
            continue
        picks = reflected(wanted, length) - own.start
        inside = range(max(wanted.start, 0), min(wanted.stop, length))
        if not inside:
            values = values.index_select(axis, picks)
            continue
        # Picking is slow along the last axis, so only the ends are picked.
        before, after = picks[: inside.start - wanted.start], picks[inside.stop - wanted.start :]
        middle = values.narrow(axis, inside.start - own.start, len(inside))
        parts = [values.index_select(axis, before), middle, values.index_select(axis, after)]
        values = torch.cat(parts, axis)
    return values


def reflected(wanted: range, length: int) -> Tensor:
    """Indices folded into range(length), without repeating the end voxels."""
    period = max(2 * length - 2, 1)
    folded = torch.arange(wanted.start, wanted.stop) % period
    return torch.minimum(folded, period - folded)


def cut(length: int, step: int) -> list[range]:
    return [range(start, min(start + step, length)) for start in range(0, length, step)]


def slabs(shape: Sequence[int], voxels: int = SLAB_VOXELS) -> list[range]:
    """Ranges of y that cover a volume, each of about `voxels` voxels."""
    return cut(shape[1], max(1, voxels // (shape[0] * shape[2])))


def sample_boxes(
    shape: Sequence[int], edge: int = SAMPLE_EDGE, depth: float = 0.5
) -> Iterator[Box]:
    """Up to eight blocks: what is measured without reading a whole volume.

    `depth` moves them along the shorter axes, from one face at 0 to the other at 1.
    """
    spans = []
    for length in shape:
        size = min(length, edge)
        if length >= 2 * max(edge, min(shape)):
            starts = [quarter * length // 4 - size // 2 for quarter in (1, 3)]
        else:
            starts = [int((length - size) * depth)]
        spans.append([slice(start, start + size) for start in starts])
    return itertools.product(*spans)
