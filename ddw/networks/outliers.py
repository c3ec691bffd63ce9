"""Gold beads and hot voxels, which the tuned network neither learns from nor is shown."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ddw.physics.streaks import streaks
from ddw.physics.wedge import Wedge

LIMIT = 7.0  # in a tomogram's standardized units
MARGIN = 2  # voxels


def near_outliers(volumes: Tensor) -> Tensor:
    """True within `MARGIN` of a voxel beyond `LIMIT`, in (..., z, y, x) volumes."""
    return _widened(volumes.abs() > LIMIT, (-3, -2, -1))


def streaks_by_row(volume: Tensor, wedge: Wedge) -> Iterator[tuple[int, Tensor]]:
    """The outliers' streaks in the XZ planes that have any. Each may be subtracted as it comes."""
    planes = volume.unbind(1)
    beyond = {y: plane.abs() > LIMIT for y, plane in enumerate(planes) if plane.abs().max() > LIMIT}
    for y, plane in enumerate(planes):
        if near := [beyond[row] for row in range(y - MARGIN, y + MARGIN + 1) if row in beyond]:
            yield y, streaks(plane, _widened(torch.stack(near).any(0), (0, 1)), wedge)


def _widened(mask: Tensor, axes: tuple[int, ...]) -> Tensor:
    """In place."""
    for axis in axes * MARGIN:
        before, inner = mask.clone(), mask.shape[axis] - 1
        mask.narrow(axis, 1, inner).logical_or_(before.narrow(axis, 0, inner))
        mask.narrow(axis, 0, inner).logical_or_(before.narrow(axis, 1, inner))
    return mask
