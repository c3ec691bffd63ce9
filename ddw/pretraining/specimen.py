"""A random slab of what tomograms hold. Lengths are in ångström; ice has density 0, protein 1.

Sizes, contrasts and amounts vary widely, so that a network learns how density behaves, and not
what one cell looks like.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional

from ddw.physics.fourier import filtered, radii
from ddw.physics.rotation import random_rotation
from ddw.pretraining.molecules import Packer, random_molecule

_FAR = 1e4
_WHOLE = (slice(None),) * 3
_BOWL_SHARE, _OPEN_SHARE = 0.1, 0.3
# The radii of each class of molecule, its most kinds, and its usual share of the volume.
_MOLECULES = (((90, 125), 2, 0.05), ((52, 90), 4, 0.11), ((30, 52), 4, 0.09))


@dataclass(frozen=True)
class Vesicles:
    """How many a slab is offered on average, and their least and most radius."""

    count: float
    radii: tuple[float, float]


USUAL_VESICLES, MANY_VESICLES = Vesicles(7, (130, 800)), Vesicles(12, (200, 850))


@dataclass(frozen=True)
class Specimen:
    structure: Tensor  # what a user wants to see
    texture: Tensor  # real too, but too fine and crowded to be told apart; its mean is 0
    gold: Tensor
    caps: Tensor  # 1 where the wall of a vesicle faces the beam, or would if it were not open


def random_specimen(
    shape: tuple[int, int, int],
    voxel_size: float,
    rng: Generator,
    vesicles: Vesicles = USUAL_VESICLES,
) -> Specimen:
    slab = _Slab(shape, voxel_size, rng)
    ice = slab.ice()
    compartment = slab.add_membranes(vesicles)
    for _ in range(rng.poisson(4) + 1 if rng.random() < 0.25 else 0):
        slab.add_filament()
    crowding = slab.crowding(compartment)
    slab.density *= ice
    slab.add_molecules(crowding * ice)
    texture = slab.add_cytosol(crowding * ice) if rng.random() < 0.7 else torch.zeros(shape)
    if rng.random() < 0.12:
        texture += slab.add_carbon_film()
    for _ in range(rng.integers(1, 4) if rng.random() < 0.1 else 0):
        slab.add_ice_crystal()
    beads = int(rng.integers(1, 5)) * (rng.random() < 0.15)
    return Specimen(slab.density, texture, slab.gold(beads), slab.caps)


def log_uniform(low: float, high: float, rng: Generator) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))


class _Slab:
    def __init__(self, shape: tuple[int, int, int], voxel_size: float, rng: Generator) -> None:
        self.shape, self.voxel_size, self.rng = shape, voxel_size, rng
        self.size = np.array(shape) * voxel_size
        self.thickness = self.size[0] * rng.uniform(0.6, 1.1)
        self.density, self.caps = torch.zeros(shape), torch.zeros(shape)
        self.clearance = torch.full(shape, _FAR)  # from membranes and filaments
        self.membrane_distance = torch.full(shape, _FAR)

    def ice(self) -> Tensor:
        """1 within the specimen, whose faces may slope."""
        z, _, x = self._from(np.zeros(3))
        slope = self.rng.normal(0, 0.08) * (self.rng.random() < 0.4)
        return self._step(self.thickness / 2 - (z - slope * x).abs(), 30).expand(self.shape)

    def add_membranes(self, vesicles: Vesicles) -> Tensor:
        """Returns 1 on one side of the largest."""
        rng, inside = self.rng, torch.zeros(self.shape)
        if rng.random() < 0.08:
            return inside
        if rng.random() < 0.55:
            distance = self._large_surface()
            self._add_wall(distance)
            if rng.random() < 0.25:  # an envelope
                self._add_wall(distance - rng.uniform(70, 300))
            inside = self._step(-distance, 20)
        placed: list[tuple[np.ndarray, float]] = []
        radii = [log_uniform(*vesicles.radii, rng) for _ in range(rng.poisson(vesicles.count))]
        for radius in sorted(radii, reverse=True):
            centre = self._place() + rng.normal(0, (0, 0.3 * radius, 0))
            centre[0] *= max(1 - 1.6 * radius / self.thickness, 0.2)
            gaps = (
                max(away - radius - other, other - radius - away)
                for at, other in placed
                for away in [np.linalg.norm(centre - at)]
            )
            if all(gap > 50 for gap in gaps):
                placed.append((centre, radius))
                self._add_vesicle(centre, radius, inside)
        return inside

    def add_filament(self) -> None:
        """A hollow tube, or a rod that may be beaded."""
        rng = self.rng
        along, away = self._along_a_line()
        if rng.random() < 0.4:
            radius, wall = rng.uniform(50, 125), rng.uniform(15, 28)
            depth = wall - (away - radius).abs()
        else:
            beads = rng.uniform(0, 0.3) * torch.cos(along * (2 * math.pi / rng.uniform(40, 110)))
            radius, wall = 0, rng.uniform(12, 50)
            depth = wall * (1 + beads) - away
        free = self._step(self.clearance, 20)
        self.density += self._step(depth, 9) * free * rng.uniform(0.7, 1.2)
        self.clearance = self.clearance.minimum(away - radius - wall - 5)

    def crowding(self, compartment: Tensor) -> Tensor:
        """From 0 for empty places to 1."""
        rng = self.rng
        inner, outer = ((1, 1), (1, 0.02), (1, 0.2), (0.05, 1), (0.1, 0.1))[
            rng.choice(5, p=(0.47, 0.18, 0.1, 0.17, 0.08))
        ]
        crowding = outer + (inner - outer) * compartment
        if rng.random() < 0.15 or (outer < 1 and not compartment.any()):
            return self._step(self._field(500) + rng.uniform(-0.5, 1), 0.3)
        return crowding

    def add_molecules(self, room: Tensor) -> None:
        rng = self.rng
        packer = Packer(self.density.numpy(), (self.clearance < 0).numpy(), self.voxel_size)
        if rng.random() < 0.35:  # in and on membranes
            radius = rng.uniform(28, 60)
            near = (self.membrane_distance < radius + 25).logical_and_(self.density < 0.1).nonzero()
            count = int(len(near) * (self.voxel_size / radius) ** 3 * rng.uniform(0.005, 0.06))
            places = near.numpy()[rng.integers(max(len(near), 1), size=count)]
            packer.place(packer.poses(random_molecule(radius, rng), rng), places, rng, 0.45)
        fullness = rng.uniform(0.4, 2.2)
        for (low, high), most_kinds, usual_share in _MOLECULES:
            kinds, share = rng.integers(1, most_kinds + 1), usual_share * rng.uniform(0.1, 1.9)
            for radius in sorted(rng.uniform(low, high, kinds))[::-1]:
                molecule = random_molecule(radius, rng)
                packer.scatter(molecule, fullness * share / kinds, room.numpy(), rng)

    def add_cytosol(self, room: Tensor) -> Tensor:
        """Small proteins fill what is left. Their mean joins the structure; returns the rest."""
        rng = self.rng
        near = self.density.clamp(min=0)
        for axis in range(3):
            near = (near + near.roll(1, axis) + near.roll(-1, axis)) / 3
        free = (1 - rng.uniform(3, 8) * near).clamp(min=0) * self._step(self.clearance, 20) * room
        grains = self._grains(rng.uniform(45, 110)).sub_(rng.uniform(0.3, 1.3)).mul_(4).sigmoid_()
        grains *= rng.uniform(0.4, 1.1)
        self.density += free * grains.mean()
        return free * (grains - grains.mean())

    def add_carbon_film(self) -> Tensor:
        """With the rough edge of a hole. Returns its grain."""
        rng = self.rng
        z, y, x = self._from(self._place(on_a_face=True))
        angle, rough = rng.uniform(0, 2 * math.pi), self._field(rng.uniform(80, 250))
        beyond_edge = x * math.cos(angle) + y * math.sin(angle) + rough * rng.uniform(5, 40)
        depth = beyond_edge.minimum(rng.uniform(60, 160) - (z + rough * rng.uniform(0, 15)).abs())
        film = self._step(depth, 15)
        self.density = self.density.lerp(torch.tensor(rng.uniform(0.8, 2)).float(), film)
        return film * self._grains(rng.uniform(30, 120)) * rng.uniform(0.15, 0.6)

    def add_ice_crystal(self) -> None:
        """It lies in vacuum, so its contrast is high."""
        rng, radius = self.rng, log_uniform(60, 350, self.rng)
        z, y, x = self._from(self._place(on_a_face=True))
        depth = radius - (z**2 + y**2 + x**2).sqrt() + self._field(1.5 * radius) * 0.2 * radius
        self.density = self.density.lerp(
            torch.tensor(rng.uniform(1, 3)).float(), self._step(depth, 12)
        )

    def gold(self, count: int) -> Tensor:
        gold, radius = torch.zeros(self.shape), self.rng.uniform(25, 75)
        density = log_uniform(6, 30, self.rng)
        for _ in range(count):
            z, y, x = self._from(self._place(on_a_face=self.rng.random() < 0.6))
            gold = gold.maximum(self._step(radius - (z**2 + y**2 + x**2).sqrt(), 8) * density)
        return gold

    def _large_surface(self) -> Tensor:
        """The signed distance to a folded sheet, a tube, or a part of a large sphere."""
        rng, kind = self.rng, self.rng.random()
        if kind < 0.2:
            field = self._field(rng.uniform(600, 1400)) + rng.uniform(-0.7, 0.7)
            slope = sum(one**2 for one in torch.gradient(field, spacing=self.voxel_size)) ** 0.5
            return field / (slope + 0.1 * torch.as_tensor(slope).mean())
        if kind < 0.4:
            distance = self._along_a_line()[1] - log_uniform(150, 1200, rng)
        else:
            radius, outward = log_uniform(600, 6000, rng), rng.normal(size=3) * (0.5, 0.7, 1)
            z, y, x = self._from(self._place() * 0.7 - outward / np.linalg.norm(outward) * radius)
            distance = (z**2 + y**2 + x**2).sqrt() - radius
        return distance + self._field(rng.uniform(500, 1200)) * rng.uniform(0, 40) * rng.random()

    def _add_vesicle(self, centre: np.ndarray, radius: float, inside: Tensor) -> None:
        """Some are dented, some are open towards the beam, and some are only a bowl."""
        rng = self.rng
        stretch = np.exp(rng.normal(0, 0.13 * rng.random() ** 2, 3))
        reach = radius / stretch.min() + 120
        low, high = ((centre + self.size / 2 + side) / self.voxel_size for side in (-reach, reach))
        box = tuple(
            slice(max(int(a), 0), max(int(b) + 1, 0)) for a, b in zip(low, high, strict=True)
        )
        z, y, x = self._from(centre, box)
        squares = sum(
            (z * a + y * b + x * c) ** 2 for a, b, c in (random_rotation(rng) * stretch).T
        )
        distance = squares**0.5 - radius
        if rng.random() < 0.5:
            distance += self._field(1.2 * radius)[box] * radius * 0.1 * rng.random() ** 2
        if rng.random() < _BOWL_SHARE:
            a, b, c = random_rotation(rng)[0]
            self._add_wall(distance, box, self._step(z * a + y * b + x * c, 60))
            return
        top, bottom = (
            radius * rng.uniform(0.5, 0.8) if rng.random() < _OPEN_SHARE else _FAR for _ in range(2)
        )
        self._add_wall(distance, box, self._step((top - z).minimum(bottom + z), 20))
        slope = (distance.roll(1, 0) - distance.roll(-1, 0)).abs() / (2 * self.voxel_size)
        cap = self._step(60 - distance.abs(), 25) * self._step(slope - 0.65, 0.2)
        self.caps[box] = self.caps[box].maximum(cap)
        if rng.random() < 0.5:
            inside[box] = inside[box].maximum(self._step(-distance, 20))

    def _add_wall(
        self, distance: Tensor, box: tuple[slice, ...] = _WHOLE, present: Tensor | float = 1
    ) -> None:
        """A bilayer or a single layer, which may have pores. It ends at earlier walls."""
        rng, away = self.rng, distance.abs()
        single = rng.random() < 0.17
        half, width = (
            (0, rng.uniform(6, 20)) if single else (rng.uniform(15, 23), rng.uniform(5, 9))
        )
        blurred = math.hypot(width, self.voxel_size / 3)
        wall = _bell(away - half, blurred) * (width / blurred)
        if not single:
            wall *= 1 + rng.normal(0, 0.08) * distance.sign()
            wall += _bell(away, 0.55 * half) * rng.uniform(-0.4, 0.3)
        free = self._step(self.clearance[box], 20) * present
        if rng.random() < 0.15:
            free *= self._step(self._field(rng.uniform(150, 400))[box] + rng.uniform(0.6, 1.5), 0.2)
        self.density[box] += wall * free * log_uniform(0.6, 1.6, rng)
        self.clearance[box] = self.clearance[box].minimum(away - half - width - rng.uniform(0, 20))
        self.membrane_distance[box] = self.membrane_distance[box].minimum(
            away + _FAR * (free < 0.5)
        )

    def _along_a_line(self) -> tuple[Tensor, Tensor]:
        """The position along a random line, which tends to lie flat, and the distance from it."""
        direction = self.rng.normal(size=3) * (0.4, 1, 1)
        a, b, c = direction / np.linalg.norm(direction)
        z, y, x = self._from(self._place())
        along = z * a + y * b + x * c
        return along, (z**2 + y**2 + x**2 - along**2).clamp(min=0).sqrt()

    def _place(self, on_a_face: bool = False) -> np.ndarray:
        place = self.rng.uniform(-0.5, 0.5, 3) * (self.thickness, *self.size[1:])
        if on_a_face:
            place[0] = math.copysign(0.42 * min(self.thickness, self.size[0]), place[0])
        return place

    def _from(self, place: np.ndarray, box: tuple[slice, ...] = _WHOLE) -> list[Tensor]:
        """The z, y and x of each voxel as seen from a place, which is given from the centre."""
        z, y, x = (
            ((torch.arange(length) - (length - 1) / 2) * self.voxel_size - float(at))[part]
            for length, at, part in zip(self.shape, place, box, strict=True)
        )
        return [z[:, None, None], y[:, None], x]

    def _step(self, depth: Tensor, width: float) -> Tensor:
        """From 0 to 1, as `depth` passes through 0."""
        return (depth / (max(width, self.voxel_size) if width > 1 else width) + 0.5).clamp_(0, 1)

    def _field(self, length: float) -> Tensor:
        """Smooth noise of deviation about 1, whose hills are about `length` wide."""
        values = torch.from_numpy(
            self.rng.standard_normal(np.ceil(2 * self.size / length).astype(int) + 2, np.float32)
        )
        for voxels in self.shape:
            knots = torch.arange(len(values))
            places = torch.arange(voxels)[:, None] * (2 * self.voxel_size / length) + 0.5
            weights = functional.normalize(_bell(places - knots, 0.8), dim=1)
            values = torch.tensordot(values, weights, ([0], [1]))
        return values

    def _grains(self, spacing: float) -> Tensor:
        """Noise of deviation 1, like particles that keep about this far apart."""
        white = torch.from_numpy(self.rng.standard_normal(self.shape, np.float32))
        frequency = radii(self.shape) * (spacing / self.voxel_size)
        grains = filtered(white, (self.rng.uniform(0.1, 0.8) + frequency) * _bell(frequency, 1.2))
        return grains / grains.std()


def _bell(offset: Tensor, width: float) -> Tensor:
    return (offset / width).square_().clamp_(max=60).mul_(-0.5).exp_()
