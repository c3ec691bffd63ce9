"""Gold beads and hot voxels, which the tuned network neither learns from nor is shown."""

from torch import Tensor

LIMIT = 7.0  # in a tomogram's standardized units
MARGIN = 2  # voxels


def near_outliers(volumes: Tensor) -> Tensor:
    """True within `MARGIN` of a voxel beyond `LIMIT`, in (..., z, y, x) volumes."""
    near = volumes.abs() > LIMIT
    for axis in (-3, -2, -1) * MARGIN:
        before, inner = near.clone(), near.shape[axis] - 1
        near.narrow(axis, 1, inner).logical_or_(before.narrow(axis, 0, inner))
        near.narrow(axis, 0, inner).logical_or_(before.narrow(axis, 1, inner))
    return near
