"""Voxels far outside the bulk of a standardized volume: hot voxels, and gold where noise is low."""

import numpy as np
from torch import Tensor

LIMIT = 7.0  # in a tomogram's standardized units
MARGIN = 2  # voxels


def bulk_deviation(centred: np.ndarray) -> float:
    """The deviation of a Gaussian with the same 99.5th percentile, which beads do not move."""
    return float(np.quantile(np.abs(centred), 0.995)) / 2.807


def median_deviation(centred: Tensor) -> float:
    """That of a Gaussian with the same median size, which no small part of the values moves."""
    return max(1.48 * float(centred.abs().median().nan_to_num()), 1e-37)


def near_outliers(volumes: Tensor) -> Tensor:
    """True within `MARGIN` of a voxel beyond `LIMIT`, in (..., z, y, x) volumes."""
    return widened(volumes.abs() > LIMIT, (-3, -2, -1))


def widened(mask: Tensor, axes: tuple[int, ...]) -> Tensor:
    """By `MARGIN`, in place."""
    for axis in axes * MARGIN:
        before, inner = mask.clone(), mask.shape[axis] - 1
        mask.narrow(axis, 1, inner).logical_or_(before.narrow(axis, 0, inner))
        mask.narrow(axis, 0, inner).logical_or_(before.narrow(axis, 1, inner))
    return mask
