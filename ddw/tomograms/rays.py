"""The rays of hot pixels. Back-projection draws each as a line through one XZ plane.

A ray is in both halves, so a network would keep it as signal. No specimen looks like it: it is
straight, a voxel thin, missing from the rows beside it, and as strong from one face to the other.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import starmap

import torch
from torch import Tensor

from ddw import heartbeat
from ddw.physics.outliers import median_deviation
from ddw.physics.placing import uploaded
from ddw.volumes.volume import Reader, reflected

_ROWS = 3  # on each side, whose median stands for a row without its rays
_DEPTHS = 7  # at which every row is looked at
_LOUD = 2.5  # deviations
_LEAST_STRENGTH = 1.5  # deviations, which each part of a ray must reach
_LEAST_LENGTH = 24  # voxels
_REACH, _FINE = 4, 3  # voxels on each side of a ray, and the steps of its profile in a voxel
_MOST_POINTS, _MOST_TILT = 4000, 80.0
_MISSES = 3  # lines that are no ray, which end the search in a plane
_AT_ONCE = 2**19  # voxels
_PATIENCE = 8  # rows without a ray, in the order of suspicion, that end the search


@dataclass(frozen=True)
class Ray:
    """It lies where x cos(angle) + z sin(angle) is `offset`."""

    row: int
    angle: float  # in radians
    offset: float
    profile: tuple[float, ...] = ()  # across it, in the volume's units

    def distances(self, z: Tensor, x: Tensor) -> Tensor:
        return x * math.cos(self.angle) + z * math.sin(self.angle) - self.offset

    def image(self, z: Tensor, x: Tensor) -> Tensor:
        distances = self.distances(z[:, None], x)
        near = distances.abs() < _REACH
        values = _basis(distances[near]) @ torch.tensor(self.profile)
        return torch.zeros_like(distances).masked_scatter_(near, values)


def subtract_rays(
    block: Tensor, box: Sequence[range], shape: Sequence[int], rays: Sequence[Ray]
) -> None:
    """In place, from a zyx box of a volume, which is reflected past its ends."""
    z, y, x = map(reflected, box, shape)
    for ray in rays:
        for index in (y == ray.row).nonzero().flatten().tolist():
            block[:, index] -= uploaded(ray.image(z, x), block.device)


def find_rays(read: Reader, box: Sequence[range]) -> list[Ray]:
    """Within a zyx box. Only the rows that stand out at a few depths are read whole."""
    z, y, x = box
    if min(len(z), len(x)) < _LEAST_LENGTH or len(y) <= 2 * _ROWS:
        return []
    rays, misses = list[Ray](), 0
    for row in _suspect_rows(read, box):
        excess = _excess(read((z, range(row - _ROWS, row + _ROWS + 1), x)))[:, 0]
        found = _rays_in(excess, row, z, x)
        rays += found
        if (misses := 0 if found else misses + 1) == _PATIENCE:
            break
    return rays


def _suspect_rows(read: Reader, box: Sequence[range]) -> list[int]:
    """Those whose loudest voxel is louder than in most rows, on average over the depths."""
    z, y, x = box
    depths = [z[(2 * index + 1) * len(z) // (2 * _DEPTHS)] for index in range(_DEPTHS)]
    rows = range(y.start - _ROWS, y.stop + _ROWS)
    step = len(y) * len(x) // _AT_ONCE | 1

    def loudest(depth: int) -> Tensor:
        section = read((range(depth, depth + 1), rows, x))
        excess = torch.cat([*map(_excess, section.split(_AT_ONCE // len(rows) + 1, 2))], 2)[0]
        sample = excess.flatten()[::step]
        return excess.abs().amax(1) / median_deviation(sample[sample != 0])

    peaks = torch.stack([*map(loudest, depths)]).mean(0)
    order = peaks.argsort(descending=True, stable=True)
    return [y[index] for index in order[peaks[order] > peaks.quantile(0.2) + 0.6].tolist()]


def _excess(block: Tensor) -> Tensor:
    """Of each row over the median of the six beside it. `_ROWS` are lost at each end.

    Sorting each three rows once is much faster than sorting each six.
    """
    heartbeat.beat()
    a, b, c = block[:, :-2], block[:, 1:-1], block[:, 2:]
    low, high = a.minimum(b), a.maximum(b)
    ordered = low.minimum(c), c.clamp(low, high), high.maximum(c)
    pairs = [(x[:, :-4], y[:, 4:]) for x, y in zip(ordered, reversed(ordered), strict=True)]
    third = reduce(torch.maximum, starmap(torch.minimum, pairs))
    fourth = reduce(torch.minimum, starmap(torch.maximum, pairs))
    return block[:, _ROWS:-_ROWS] - (third + fourth) / 2


def _rays_in(excess: Tensor, row: int, depths: range, columns: range) -> list[Ray]:
    """The strongest first. Each is taken out of the (z, x) plane before the next is sought."""
    z, x = (torch.arange(span.start, span.stop) for span in (depths, columns))
    unit, rays, misses = median_deviation(excess[excess != 0]), list[Ray](), 0
    untried = torch.ones_like(excess)
    while misses < _MISSES and (line := _strongest_line(excess * untried / unit, row, z, x)):
        distances = line.distances(z[:, None], x).abs()
        untried[distances < 0.5] = 0
        if _is_ray(excess / unit, distances):
            rays.append(_fitted(line, excess, z, x))
            excess -= rays[-1].image(z, x)
        else:
            misses += 1
    for index in [*range(len(rays))] * 2 if rays[1:] else ():  # rays that cross disturb each other
        excess += rays[index].image(z, x)
        rays[index] = _fitted(rays[index], excess, z, x)
        excess -= rays[index].image(z, x)
    return rays


def _is_ray(plane: Tensor, distances: Tensor) -> bool:
    core, flanks = plane[distances < 0.5], plane[(distances > 1) & (distances < 3)]
    if len(core) < _LEAST_LENGTH:
        return False
    strength = core.mean()
    weakest = min(float(part.mean() * strength.sign()) for part in core.tensor_split(4))
    is_thin = bool(flanks.mean() / strength < 0.2)
    return is_thin and weakest > max(_LEAST_STRENGTH, abs(float(strength)) / 3)


def _fitted(line: Ray, plane: Tensor, z: Tensor, x: Tensor) -> Ray:
    """With the profile, and the angle near its own, that leave the least of the plane."""
    rows, columns = (line.distances(z[:, None], x).abs() < _REACH).nonzero().unbind(1)
    values, z, x = plane[rows, columns], z[rows].float(), x[columns].float()
    middle = z.mean(), x.mean()

    def fit(angle: float) -> tuple[float, Ray]:
        through = Ray(line.row, angle, 0.0).distances(*middle) - line.distances(*middle)
        basis = _basis(Ray(line.row, angle, float(through)).distances(z, x))
        profile = torch.linalg.solve(
            basis.T @ basis + 0.1 * torch.eye(len(basis.T)), values @ basis
        )
        left = float((values - basis @ profile).square().sum())
        return left, Ray(line.row, angle, float(through), tuple(profile.tolist()))

    for step in (0.5, 0.15, 0.05):  # in voxels, at its ends
        turn = step * 4 * _REACH / len(values)
        line = min((fit(line.angle + way * turn) for way in (-1, 0, 1)), key=lambda f: f[0])[1]
    return line


def _basis(distances: Tensor) -> Tensor:
    """Linear interpolation between the steps of a profile."""
    steps = torch.arange(1 - _REACH * _FINE, _REACH * _FINE)
    return (1 - (distances[:, None] * _FINE - steps).abs()).clamp(min=0)


def _strongest_line(plane: Tensor, row: int, z: Tensor, x: Tensor) -> Ray | None:
    """By the Hough transform of the loud voxels of a standardized plane."""
    loudness, places = plane.abs().flatten().topk(min(_MOST_POINTS, plane.numel()))
    if len(places := places[loudness > _LOUD]) < _LEAST_LENGTH / 2:
        return None
    votes = plane.flatten()[places].clamp(-4 * _LOUD, 4 * _LOUD)
    most = math.radians(_MOST_TILT)
    angles = torch.linspace(-most, most, 8 * len(z))[:, None]
    along = angles.cos() * x[places % len(x)] + angles.sin() * z[places // len(x)]
    first = along.min().floor()
    bins = ((along - first) * 2).long()
    sums = torch.zeros(len(angles), int(bins.max()) + 2).scatter_add_(
        1, bins, votes.expand_as(bins)
    )
    best = (sums[:, 1:] + sums[:, :-1]).abs()
    angle, place = divmod(int(best.argmax()), best.shape[1])
    return Ray(row, float(angles[angle]), float(first) + (place + 1) / 2)
