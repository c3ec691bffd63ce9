"""Taking gold beads and hot voxels out of a standardized volume, and blending them back in.

A network neither learns from them nor is shown them: their power would outweigh the specimen's.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ddw import heartbeat
from ddw.physics.outliers import LIMIT, MARGIN, widened
from ddw.physics.placing import uploaded
from ddw.physics.streaks import streaks
from ddw.physics.wedge import Wedge

CONTEXT_ROWS = 2 * MARGIN  # of y on each side, which a row's result depends on

_TAPS = torch.tensor([1.0, 4, 6, 4, 1]) / 16
_OFFSETS = torch.cartesian_prod(*[torch.arange(-2, 3)] * 3)
_WEIGHTS = _TAPS[_OFFSETS + 2].prod(1)
_NOISE_REACH = 3.0  # deviations


class Bead(NamedTuple):
    """In voxels."""

    z: float
    y: float
    x: float
    radius: float

    def seen_from(self, corner: Sequence[float]) -> "Bead":
        return Bead(self.z - corner[0], self.y - corner[1], self.x - corner[2], self.radius)

    def resampled(self, factor: float) -> "Bead":
        return Bead(*(length / factor for length in self))


@dataclass(frozen=True)
class Patch:
    """What was taken from one row of y: (n, 2) places, their values without noise, and weights."""

    row: int
    places: Tensor
    values: Tensor
    weights: Tensor

    def blend_into(self, plane: Tensor) -> None:
        places = self.places.unbind(1)
        plane[places] = plane[places].lerp(self.values, self.weights)


def erase_beads(volume: Tensor, beads: Sequence[Bead], wedge: Wedge | None) -> list[Patch]:
    """In place: zero the beads and outliers, and remove their streaks if the wedge is known."""
    spots = []
    for row, outliers, depth in list(_rows_with_spots(volume, beads)):
        plane, hot = volume[:, row], _alone(outliers)
        dense = widened(outliers ^ hot, (0, 1)) | (depth > 0)
        if wedge:
            plane -= streaks(plane.masked_fill(hot, 0), dense, wedge)
        places = (dense | widened(hot, (0, 1))).nonzero()
        spots.append((row, places, depth[places.unbind(1)]))
        heartbeat.beat()
    patches = [_patch(volume, *spot) for spot in spots]
    for patch in patches:
        volume[:, patch.row][patch.places.unbind(1)] = 0
    return patches


def erase_from_halves(halves: Tensor, beads: Sequence[Bead], wedge: Wedge | None) -> None:
    """In place, from the mean of (halves, z, y, x). Their difference stays."""
    mean = halves.mean(0)
    cleaned = mean.clone()
    if erase_beads(cleaned, beads, wedge):
        halves += cleaned - mean


def _rows_with_spots(volume: Tensor, beads: Sequence[Bead]) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Each row's outliers, with those of its neighbours, and how deep it lies within a bead."""
    depth, height, width = volume.shape
    extremes = torch.maximum(volume.amax((0, 2)), -volume.amin((0, 2)))
    loud = (extremes > LIMIT).nonzero().flatten().tolist()
    beyond = {row: (volume[:, row].abs() > LIMIT).nonzero() for row in loud}
    near = [
        b
        for b in beads
        if -b.radius < b.z < depth + b.radius and -b.radius < b.x < width + b.radius
    ]
    for row in range(height):
        points = [beyond[y] for y in range(row - MARGIN, row + MARGIN + 1) if y in beyond]
        cut = [bead for bead in near if abs(bead.y - row) < bead.radius + MARGIN]
        if not (points or cut):
            continue
        inside = volume.new_zeros(depth, width)
        outliers = torch.zeros_like(inside, dtype=torch.bool)
        if points:
            outliers[torch.cat(points).unbind(1)] = True
        for bead in cut:
            _deepen(inside, bead, row)
        yield row, outliers, inside.half()


def _deepen(inside: Tensor, bead: Bead, row: int) -> None:
    reach = bead.radius + MARGIN
    top, left = (max(int(at - reach), 0) for at in (bead.z, bead.x))
    near = inside[top : int(bead.z + reach) + 1, left : int(bead.x + reach) + 1]
    z, x = (
        torch.arange(start, start + length, device=inside.device)
        for start, length in zip((top, left), near.shape, strict=True)
    )
    distance = ((z[:, None] - bead.z) ** 2 + (row - bead.y) ** 2 + (x - bead.x) ** 2).sqrt()
    near.copy_(near.maximum(reach - distance))


def _patch(volume: Tensor, row: int, places: Tensor, depth: Tensor) -> Patch:
    """Smoothed where a voxel could be noise, and as measured where it is far beyond that."""
    points = torch.stack([places[:, 0], torch.full_like(places[:, 0], row), places[:, 1]], dim=1)
    offsets, weights, last = (
        uploaded(one, volume.device) for one in (_OFFSETS, _WEIGHTS, torch.tensor(volume.shape) - 1)
    )
    around = (points[:, None] + offsets).clamp(min=0).minimum(last)
    smooth = volume[around.unbind(-1)].clamp(-LIMIT, LIMIT) @ weights
    measured = volume[points.unbind(1)]
    values = smooth.lerp(measured, (measured.abs() - LIMIT + 2).clamp(0, 2) / 2)
    by_place, by_value = depth.float() / (MARGIN + 1), (values / _NOISE_REACH).square()
    return Patch(row, places, values, by_place.maximum(by_value).clamp(max=1))


def _alone(marked: Tensor) -> Tensor:
    around = functional.pad(marked, (1, 1, 1, 1))
    return marked & ~(around[2:, 1:-1] | around[:-2, 1:-1] | around[1:-1, 2:] | around[1:-1, :-2])
