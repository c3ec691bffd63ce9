"""Made-up molecules, and packing them into a specimen. No real structure is used.

A molecule is a set of overlapping balls. Lengths are in ångström, and protein has a density of 1.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from ddw.physics.rotation import random_rotation

_POSES = 2  # that are drawn of each kind; the cube's 48 symmetries multiply them
_MOST_OVERLAP = 0.03


@dataclass(frozen=True)
class Molecule:
    centres: np.ndarray  # (balls, 3)
    ball_radius: float
    density: float

    def drawn(self, voxel_size: float, rng: Generator) -> np.ndarray:
        """A cube that holds it, in a random pose."""
        centres = (self.centres - self.centres.mean(0)) @ random_rotation(rng)
        reach = math.ceil((np.abs(centres).max() + self.ball_radius) / voxel_size + 0.5)
        axis = (np.arange(-reach, reach + 1) + rng.uniform(-0.5, 0.5)) * voxel_size
        squares = ((axis - centres[..., None]) ** 2).astype(np.float32)
        layers = np.searchsorted(axis, centres[:, :1] + np.array([-1, 1]) * (self.ball_radius + 10))
        nearest = np.full((len(axis),) * 3, np.inf, np.float32)
        for (z, y, x), (low, high) in zip(squares, layers, strict=True):
            np.minimum(
                nearest[low:high], z[low:high, None, None] + y[:, None] + x, out=nearest[low:high]
            )
        distance = np.sqrt(nearest)
        inside = np.clip((self.ball_radius - distance) / max(voxel_size, 9) + 0.5, 0, 1)
        grain = 1 + rng.standard_normal(inside.shape, np.float32) * min(2 / voxel_size, 0.25)
        return inside * grain * self.density


def random_molecule(radius: float, rng: Generator) -> Molecule:
    """About as heavy as a loosely filled ball of this radius."""
    kind, density = rng.random(), rng.uniform(0.8, 1.2)
    if radius > 80 and kind < 0.75:
        return Molecule(_coil(radius, rng), rng.uniform(10, 13), density * rng.uniform(1, 1.3))
    ball = rng.uniform(13, min(0.7 * radius, 27))
    count = max(round(0.6 * (radius / ball) ** 3), 2)
    if kind < 0.4 or count < 8:
        return Molecule(_cluster(count, ball, rng), ball, density)
    return Molecule(_oligomer(count, ball, rng), ball, density)


def _cluster(count: int, ball: float, rng: Generator) -> np.ndarray:
    """Domains that each grow on an earlier one, more or less compactly."""
    centres, tries = np.zeros((count, 3)), rng.integers(4, 16)
    stretch = np.exp(rng.normal(0, 0.3, 3))
    for index in range(1, count):
        steps = _unit(rng.normal(size=(tries, 3))) * ball * rng.uniform(1, 1.6)
        places = centres[rng.integers(index, size=tries)] + steps
        crowded = np.linalg.norm(places[:, None] - centres[:index], axis=2).min(1) < 0.95 * ball
        centres[index] = places[np.argmin(np.linalg.norm(places * stretch, axis=1) + 1e3 * crowded)]
    return centres


def _oligomer(count: int, ball: float, rng: Generator) -> np.ndarray:
    """A ring of equal subunits, or a barrel of such rings."""
    order, rings = rng.choice([2, 3, 4, 5, 6, 7, 8, 12]), rng.choice([1, 1, 2, 2, 4])
    subunit = _cluster(max(round(count / order / rings), 1), ball, rng)
    subunit -= subunit.mean(0)
    size = ball * len(subunit) ** (1 / 3)
    subunit[:, 1] += size / math.sin(math.pi / order) * rng.uniform(0.75, 1.05)
    height, across = subunit[:, 0], subunit[:, 1] + 1j * subunit[:, 2]
    parts = []
    for ring, place in np.ndindex(rings, order):
        turned = across * np.exp(2j * math.pi * (place + ring / 2) / order)
        parts.append(
            np.stack([height * (-1) ** ring + 1.7 * size * ring, turned.real, turned.imag])
        )
    return np.concatenate(parts, axis=1).T


def _coil(radius: float, rng: Generator) -> np.ndarray:
    """Short rods, as of RNA, packed into a few lobes."""
    lobes = rng.normal(0, 0.24 * radius, (rng.integers(2, 6), 3))
    count = round(rng.uniform(0.075, 0.13) * (radius / 12) ** 3 * 1.5)
    middles = _unit(rng.normal(size=(count, 3))) * rng.random((count, 1)) ** (1 / 3) * 0.72 * radius
    middles += lobes[rng.integers(len(lobes), size=count)]
    along = _unit(rng.normal(size=(count, 1, 3))) * np.linspace(-26, 26, 5)[:, None]
    return (middles[:, None] + along).reshape(-1, 3)


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


class Packer:
    """Adds molecules to `density` where they fit. The volume's faces cut through them."""

    def __init__(self, density: np.ndarray, taken: np.ndarray, voxel_size: float) -> None:
        self.density, self.taken, self._voxel_size = density, taken, voxel_size

    def scatter(self, molecule: Molecule, share: float, room: np.ndarray, rng: Generator) -> None:
        """Tries to fill this share of the volume, times the chance `room` of each place."""
        cubes = self.poses(molecule, rng)
        count = rng.poisson(share * room.size / max(cubes[0].sum() / molecule.density, 1))
        places = rng.integers(0, room.shape, (count, 3))
        places = places[rng.random(count) < room[tuple(places.T)]]
        self.place(cubes, places[~self.taken[tuple(places.T)]], rng)

    def poses(self, molecule: Molecule, rng: Generator) -> list[np.ndarray]:
        return [molecule.drawn(self._voxel_size, rng) for _ in range(_POSES)]

    def place(
        self,
        cubes: Sequence[np.ndarray],
        places: np.ndarray,
        rng: Generator,
        most_overlap: float = _MOST_OVERLAP,
    ) -> None:
        poses = []
        for index in range(min(len(places), 24)):
            flips = tuple(axis for axis in range(3) if rng.random() < 0.5)
            cube = np.flip(cubes[index % len(cubes)], flips).transpose(rng.permutation(3)).copy()
            poses.append((cube, cube > 0.3, cube > 0, most_overlap * np.count_nonzero(cube > 0.3)))
        for index, place in enumerate(places.tolist()):
            cube, core, outline, allowed = poses[index % len(poses)]
            starts = [at - len(cube) // 2 for at in place]
            there = tuple(slice(max(start, 0), start + len(cube)) for start in starts)
            taken = self.taken[there]
            own = tuple(
                slice(max(-start, 0), max(-start, 0) + length)
                for start, length in zip(starts, taken.shape, strict=True)
            )
            if np.count_nonzero(taken & core[own]) <= allowed:
                np.maximum(
                    self.density[there], cube[own], out=self.density[there], where=outline[own]
                )
                taken |= outline[own]
