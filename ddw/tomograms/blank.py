"""Blank regions, such as the border that a program adds around a reconstruction.

They hold one value and no data. Left as they are, they would set the tomogram's scale.
"""

import numpy as np

from ddw.volumes.source import VoxelSource

_PATCH = 4  # voxels along each side of the flat square that shows a blank region
_LEAST_SHARE = 0.005
_MOST_SHARE = 0.9  # a volume with more is a drawing on a background, or is blank altogether


def find_blank_value(source: VoxelSource) -> float | None:
    """The value that fills flat patches of the first, middle or last section."""
    depth = source.shape[0]
    sections = source.read((slice(0, depth, max((depth - 1) // 2, 1)), slice(None), slice(None)))
    rows, columns = (length // _PATCH for length in source.shape[1:])
    patches = sections[:, : rows * _PATCH, : columns * _PATCH].reshape(
        len(sections), rows, _PATCH, columns, _PATCH
    )
    highest = patches.max((2, 4))
    values, counts = np.unique(highest[highest == patches.min((2, 4))], return_counts=True)
    if len(values) and _LEAST_SHARE < counts.max() / highest.size < _MOST_SHARE:
        return float(values[counts.argmax()])
    return None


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
