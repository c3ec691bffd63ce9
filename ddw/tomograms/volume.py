"""An MRC file seen in the one axis order: the beam along z, the tilt axis along y."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ddw.formats.mrc import MrcFile

AXIS_NAMES = "zyx"
SLAB_VOXELS = 2**24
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
    file: MrcFile
    axes: Axes

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.file.shape[axis] for axis in self.axes.order)

    def read(self, box: Sequence[range]) -> Tensor:
        """The voxels in a zyx box. Past its ends the volume is reflected."""
        picks = [reflected(wanted, length) for wanted, length in zip(box, self.shape, strict=True)]
        spans = [slice(int(pick.min()), int(pick.max()) + 1) for pick in picks]
        block = self.file.read([spans[axis] for axis in self.axes.inverse])
        values = torch.from_numpy(block).permute(self.axes.order)
        for axis, (wanted, pick, span) in enumerate(zip(box, picks, spans, strict=True)):
            if wanted != range(span.start, span.stop):
                values = values.index_select(axis, pick - span.start)
        return values

    def rows(self, rows: range) -> Tensor:
        return self.read((range(self.shape[0]), rows, range(self.shape[2])))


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


def sample_boxes(shape: Sequence[int], edge: int = 160) -> Iterator[Box]:
    """Up to eight blocks about the middle of a volume: what is measured without reading it all."""
    spans = []
    for length in shape:
        size, count = min(length, edge), 2 if length >= max(2 * edge, 2 * min(shape)) else 1
        centres = np.arange(1, 2 * count, 2) * length // (2 * count)
        spans.append([slice(int(c) - size // 2, int(c) - size // 2 + size) for c in centres])
    return itertools.product(*spans)
