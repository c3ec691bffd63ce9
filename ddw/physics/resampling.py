"""Changing the voxel size: by how much for a model, and by Fourier cropping for any ratio."""

import math

import numpy as np

LEAST_FACTOR, MOST_FACTOR = 1 / 3, 4.0  # by which a tomogram is resampled for a model
_SAME_SIZE = 1.05


def resampling_factor(size: float, suited: tuple[float, float]) -> float:
    """To the nearest voxel size in a range. 1 if that is near enough, or if either is 0."""
    least, most = suited
    if not (size and most) or least / _SAME_SIZE <= size <= most * _SAME_SIZE:
        return 1.0
    return min(max(size, least), most) / size


def resampling_matrix(length: int, count: int, step: float, first: float = 0) -> np.ndarray:
    """(count, length): from a line's values to its values at first, first + step, and so on.

    Frequencies below both Nyquist limits are kept as they are, and all others are dropped. The
    line is mirrored at its ends first, so that one face of a volume does not ring into the other.
    """
    kept = min(length, math.ceil(length / step - 1e-9))  # cosines, of half a cycle a line each

    def dirichlet(distance: np.ndarray) -> np.ndarray:
        turns = distance / length
        return (kept - 0.5) / length * np.sinc((kept - 0.5) * turns) / np.sinc(turns / 2)

    places, matrix = np.arange(length), np.empty((count, length), np.float32)
    for index, row in enumerate(matrix):
        place = first + index * step
        row[:] = dirichlet(place - places) + dirichlet(place + places + 1)
    return matrix
