"""Fourier cropping along one axis, as a matrix, so that any ratio of voxel sizes is exact."""

import math

import numpy as np


def resampling_matrix(length: int, count: int, step: float) -> np.ndarray:
    """(count, length): from a line's values to its values at 0, step, 2 step, and so on.

    Frequencies below both Nyquist limits are kept as they are, and all others are dropped. The
    line is mirrored at its ends first, so that one face of a volume does not ring into the other.
    """
    kept = min(length, math.ceil(length / step - 1e-9))  # cosines, of half a cycle a line each

    def dirichlet(distance: np.ndarray) -> np.ndarray:
        turns = distance / length
        return (kept - 0.5) / length * np.sinc((kept - 0.5) * turns) / np.sinc(turns / 2)

    places, matrix = np.arange(length), np.empty((count, length), np.float32)
    for index, row in enumerate(matrix):
        row[:] = dirichlet(index * step - places) + dirichlet(index * step + places + 1)
    return matrix
