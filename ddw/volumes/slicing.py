"""Small pictures of a volume, which are gathered from its blocks in whatever order they come."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional


@dataclass(frozen=True)
class Detail:
    """How many slices of each plane there are, and how many pixels along their longest edge."""

    slices: int
    pixels: int

    @classmethod
    def for_count(cls, tomograms: int) -> Self:
        """Less for each of many, so that a hundred make a page of about 20 MB."""
        steps = ((2, 15, 512), (8, 7, 384), (30, 5, 256), (120, 3, 192), (math.inf, 1, 160))
        return next(cls(slices, pixels) for most, slices, pixels in steps if tomograms <= most)


class Piece(NamedTuple):
    """What one block adds to the stack of a plane."""

    plane: int
    where: tuple[int | slice, ...]
    sums: np.ndarray


@dataclass(frozen=True)
class Slicer:
    """Each slice is made once for each of `reaches`, over which it is averaged on both sides."""

    shape: Sequence[int]
    detail: Detail
    reaches: Sequence[int] = (0,)

    @property
    def binning(self) -> int:
        return math.ceil(max(self.shape) / self.detail.pixels)

    def places(self, plane: int) -> list[int]:
        """Along the axis that crosses this plane."""
        length, count = self.shape[plane], self.detail.slices
        return sorted({(2 * index + 1) * length // (2 * count) for index in range(count)})

    def pieces(self, block: Tensor, axis: int, first: int) -> Iterator[Piece]:
        """Of a zyx block that begins at `first` along `axis`, and is whole along the others."""
        for plane, length in enumerate(self.shape):
            corner = [first * (one == axis) for one in range(3)]
            layers, start = block.movedim(plane, 0), corner.pop(plane)
            for index, at in enumerate(self.places(plane)):
                for kind, reach in enumerate(self.reaches):
                    low, high = max(at - reach, 0), min(at + reach + 1, length)
                    if len(own := layers[max(low - start, 0) : max(high - start, 0)]):
                        where, sums = self._binned(own.sum(0) / (high - low), corner)
                        yield Piece(plane, (kind, index, *where), sums.numpy())

    def joined(self, pieces: Iterable[Piece]) -> list[Tensor]:
        """For each plane, (reaches, slices, rows, columns)."""
        faces = [[n for axis, n in enumerate(self.shape) if axis != plane] for plane in range(3)]
        counts = [self._binned(torch.ones(face), [0, 0])[1] for face in faces]
        stacks = [
            torch.zeros(len(self.reaches), len(self.places(plane)), *one.shape)
            for plane, one in enumerate(counts)
        ]
        for piece in pieces:
            stacks[piece.plane][piece.where] += torch.from_numpy(piece.sums)
        return [stack.div_(one) for stack, one in zip(stacks, counts, strict=True)]

    def _binned(self, image: Tensor, corner: Sequence[int]) -> tuple[list[slice], Tensor]:
        """The pixels that an image with this corner touches, and its sum in each."""
        (row, above), (column, left) = (divmod(start, self.binning) for start in corner)
        padded = functional.pad(image, (left, 0, above, 0))[None]
        sums = functional.avg_pool2d(padded, self.binning, ceil_mode=True, divisor_override=1)[0]
        return [slice(row, row + len(sums)), slice(column, column + sums.shape[1])], sums
