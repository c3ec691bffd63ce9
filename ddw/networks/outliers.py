"""Gold beads and hot voxels, which the tuned network neither learns from nor is shown."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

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
    beyond = [(plane.abs() > LIMIT).nonzero() for plane in planes]
    for y, plane in enumerate(planes):
        if len(points := torch.cat(beyond[max(y - MARGIN, 0) : y + MARGIN + 1])):
            marked = torch.zeros_like(plane, dtype=torch.bool)
            marked[points.unbind(1)] = True
            hot = _alone(marked)
            yield y, streaks(plane.masked_fill(hot, 0), _widened(marked ^ hot, (0, 1)), wedge)


def remove_streaks(halves: Tensor, wedge: Wedge) -> None:
    """In place, from (halves, z, y, x): those of the beads that lie within it."""
    for row, found in streaks_by_row(halves.mean(0), wedge):
        halves[:, :, row] -= found


def _alone(marked: Tensor) -> Tensor:
    around = functional.pad(marked, (1, 1, 1, 1))
    return marked & ~(around[2:, 1:-1] | around[:-2, 1:-1] | around[1:-1, 2:] | around[1:-1, :-2])


def _widened(mask: Tensor, axes: tuple[int, ...]) -> Tensor:
    """In place."""
    for axis in axes * MARGIN:
        before, inner = mask.clone(), mask.shape[axis] - 1
        mask.narrow(axis, 1, inner).logical_or_(before.narrow(axis, 0, inner))
        mask.narrow(axis, 0, inner).logical_or_(before.narrow(axis, 1, inner))
    return mask
