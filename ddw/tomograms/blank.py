"""Blank regions, such as the border that a program adds around a reconstruction.

They hold one value and no data. Left as they are, they would set the tomogram's scale.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ddw.errors import InputError
from ddw.volumes.source import VoxelSource
from ddw.volumes.volume import SLAB_VOXELS, whole_box

_SECTIONS = 8  # that are looked at, with the last one and a plane across them all
# Flat squares show a blank region: many small ones, or one that is too large to be flat by chance.
_SMALL, _LARGE = 4, 32  # voxels along each side
_LEAST_SHARE = {_SMALL: 0.005, _LARGE: 0.0}
_MOST_SHARE = 0.9  # a volume with more inside its border is a drawing on a background
_RAGGED = 0.25  # of a blank region: halves that are split by tilt reach slightly different voxels


class Blanks(NamedTuple):
    values: tuple[float, ...] = ()  # of each file; empty if they have no blank regions
    data_box: tuple[range, ...] = ()  # what lies inside the border, along the files' axes


def find_blanks(files: Sequence[VoxelSource]) -> Blanks:
    """Refuses a half with a blank part that the other lacks."""
    samples, whole = [_Sample(file) for file in files], whole_box(files[0].shape)
    found = [sample.blank_value() for sample in samples]
    if not (known := [value for value in found if value is not None]):
        return Blanks((), whole)
    values = tuple(known[0] if value is None else value for value in found)
    filled = [sample.filled(value) for sample, value in zip(samples, values, strict=True)]
    if not all(along[0].any() for along in filled):  # only a full pass can tell if it is all blank
        return Blanks((), whole)
    box = tuple(map(_span, filled[0]))

    def flat(half: int, edge: int) -> np.ndarray:
        return np.equal(samples[half].squares(box, edge), values[half])

    if (share := _share(flat(0, _SMALL) & flat(-1, _SMALL))) > _MOST_SHARE:
        return Blanks((), whole)
    for own, other in ((0, -1), (-1, 0)):
        lacks_planes = any((~a & b).any() for a, b in zip(filled[own], filled[other], strict=True))
        if lacks_planes or any(
            _share(flat(own, edge) & ~flat(other, edge)) > max(least, _RAGGED * share)
            for edge, least in _LEAST_SHARE.items()
        ):
            raise _blank_in(files[own], files[other])
    return Blanks(values, box)


def count_flat_squares(sections: np.ndarray) -> int:
    """The large ones. A sample of their voxels is enough, so this is quick."""
    return int(np.isfinite(_flat_values(sections[:, ::_SMALL, ::_SMALL], _LARGE // _SMALL)).sum())


def require_blank_alike(files: Sequence[VoxelSource], flat_squares: Sequence[int]) -> None:
    """By the counts of a full pass, which also sees what lies between the sampled sections."""
    for own, other in ((0, -1), (-1, 0)):
        if flat_squares[own] - flat_squares[other] > _RAGGED * flat_squares[own]:
            raise _blank_in(files[own], files[other])


def _blank_in(half: VoxelSource, other: VoxelSource) -> InputError:
    return InputError(
        f"A part of {half.path} is blank, but {other.path} has data there. Copy or reconstruct "
        f"{half.path.name} again."
    )


def blank_voxels(block: np.ndarray, value: float) -> np.ndarray:
    """Where `value` comes three times in a row; whole numbers also meet it by chance."""
    equal = block == value
    blank = np.zeros_like(equal)
    for axis in range(block.ndim):
        line, marks = np.moveaxis(equal, axis, 0), np.moveaxis(blank, axis, 0)
        run = line[:-2] & line[1:-1] & line[2:]
        for start in range(3):
            marks[start : start + len(run)] |= run
    return blank


class _Sample:
    """Some sections of a file, and the plane through the middle of their data."""

    def __init__(self, file: VoxelSource) -> None:
        (depth, height, width), self._whole = file.shape, whole_box(file.shape)
        step = max(depth // max(min(_SECTIONS, SLAB_VOXELS // (height * width)), 2), 1)
        parts = range(0, depth, step), range(depth - 1, depth)
        self._depths = [*parts[0], depth - 1]
        self._sections = np.concatenate([file.read([z]) for z in parts])
        rows = _span(np.ptp(self._sections, axis=2).any(0)) or range(height)
        self._row = rows[len(rows) // 2]
        self._plane = file.read([range(depth), range(self._row, self._row + 1)])[:, 0]

    def blank_value(self) -> float | None:
        """The value of a whole plane along any axis, or of flat squares."""
        for voxels, across in (
            (self._plane, 1),
            (self._sections, (0, 2)),
            (self._sections, (0, 1)),
        ):
            lowest = voxels.min(across)
            if (flat := lowest == voxels.max(across)).any():
                return float(lowest[flat][0])
        for edge, least in _LEAST_SHARE.items():
            squares = self.squares(self._whole, edge)
            values, counts = np.unique(squares[~np.isnan(squares)], return_counts=True)
            if len(values) and counts.max() > least * squares.size:
                return float(values[counts.argmax()])
        return None

    def filled(self, value: float) -> tuple[np.ndarray, ...]:
        """Along each axis, which planes hold any data."""
        data, across = self._sections != value, self._plane != value
        z, y = across.any(1), data.any((0, 2))
        z[self._depths] |= data.any((1, 2))
        y[self._row] |= across.any()
        return z, y, data.any((0, 1)) | across.any(0)

    def squares(self, box: Sequence[range], edge: int) -> np.ndarray:
        y, x = (slice(span.start, span.stop) for span in box[1:])
        return _flat_values(self._sections[[z in box[0] for z in self._depths], y, x], edge)


def _flat_values(sections: np.ndarray, edge: int) -> np.ndarray:
    """The value of each square; NaN where it is not flat."""
    rows, columns = (length // edge for length in sections.shape[1:])
    inside = sections[:, : rows * edge, : columns * edge]
    squares = inside.reshape(len(inside), rows, edge, columns, edge)
    corner = squares[:, :, :1, :, :1]
    return np.where((squares == corner).all((2, 4)), corner[:, :, 0, :, 0], np.nan)


def _share(marked: np.ndarray) -> float:
    return float(marked.sum() / max(marked.size, 1))


def _span(marked: np.ndarray) -> range:
    places = np.flatnonzero(marked)
    return range(places[0], places[-1] + 1) if len(places) else range(0)
