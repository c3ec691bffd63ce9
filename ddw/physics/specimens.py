"""Random specimens for a fit's prior: molecules, membranes, filaments, holes and empty ice.

They hold no real structure, and their sizes and contrasts vary widely, so that a network learns
from them how density behaves and not what one cell looks like. Lengths are in ångström.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ddw.physics.fourier import filtered, radii

_MOLECULE_RADII = ((90.0, 140.0, 0.25), (45.0, 90.0, 0.4), (20.0, 45.0, 0.35))  # and their shares
_FAR = 40.0  # from a molecule, where its distance is no longer followed


class Specimens:
    """Makes cubes of `edge` voxels, by mixing `count` stored layers of each kind."""

    def __init__(self, edge: int, voxel_size: float, count: int, seed: Sequence[int]) -> None:
        rng, self._edge, self._voxel = np.random.default_rng(seed), edge, voxel_size
        self._molecules = torch.stack([self._packed_molecules(rng) for _ in range(count)])
        self._folds = torch.stack([self._folded_sheet(rng) for _ in range(max(count // 2, 1))])
        self._patches, self._regions = (self._field(size, rng) for size in (50, 200))
        self._axis = (torch.arange(edge) - (edge - 1) / 2) * voxel_size

    def move_to(self, device: torch.device) -> None:
        for name in ("_molecules", "_folds", "_patches", "_regions", "_axis"):
            setattr(self, name, getattr(self, name).to(device))

    def draw(self, rng: np.random.Generator) -> Tensor:
        """Density from 0, that of ice, to about 1."""
        density = self._posed(self._molecules[rng.integers(len(self._molecules))], rng)
        if rng.random() < 0.75:
            density = self.with_membrane(density, rng)
        if rng.random() < 0.12:
            radius = rng.uniform(25, 125)
            distance = self._distance_to_line(rng) - (radius if radius > 50 else 0)
            density = self._with_wall(
                density, distance, 0, min(radius / 1.5, rng.uniform(14, 30)), rng
            )
        if rng.random() < 0.3:
            density = density * (6 * self._posed(self._regions, rng) + rng.uniform(-2, 5)).sigmoid()
        return density

    def with_membrane(
        self, density: Tensor, rng: np.random.Generator, facing: bool = False
    ) -> Tensor:
        """If `facing`, a vesicle whose top or bottom lies near the middle of the cube."""
        if facing:
            distance = self._distance_to_cap(rng)
        elif rng.random() < 0.2:
            distance = self._posed(self._folds[rng.integers(len(self._folds))], rng)
        else:
            distance = self._distance_to_vesicle(rng)
        if rng.random() < 0.2:
            return self._with_wall(density, distance, 0, rng.uniform(7, 20), rng)
        return self._with_wall(density, distance, rng.uniform(14, 24), rng.uniform(5, 10), rng)

    def _with_wall(
        self,
        density: Tensor,
        distance: Tensor,
        spacing: float,
        width: float,
        rng: np.random.Generator,
    ) -> Tensor:
        """Layers of this `width` at ±`spacing` from a surface, which molecules keep clear of."""
        outside, blurred = distance.abs() - spacing, math.hypot(width, self._voxel / 3)
        wall = (outside / blurred).square().clamp(max=60).mul(-0.5).exp() * rng.uniform(0.4, 1.1)
        if rng.random() < 0.2:
            wall = wall * (8 * self._posed(self._patches, rng) + rng.uniform(4, 12)).sigmoid()
        return wall.addcmul(density, ((outside - width - rng.uniform(3, 28)) / 6).sigmoid())

    def _distance_to_vesicle(self, rng: np.random.Generator) -> Tensor:
        """It may be so large that it is a sheet here."""
        radius = math.exp(rng.uniform(math.log(130), math.log(600 if rng.random() < 0.8 else 4000)))
        direction = rng.normal(size=3)
        centre = self._place(rng) + direction / np.linalg.norm(direction) * max(
            radius - rng.uniform(0, 0.4) * min(radius, 400), 0
        )
        return self._distance_to_shell(centre, radius, rng)

    def _distance_to_cap(self, rng: np.random.Generator) -> Tensor:
        """Its rim, which the tilts still see, lies in the cube too."""
        radius, centre = rng.uniform(130, 600), self._place(rng) / 2
        centre[0] += rng.choice([-1, 1]) * radius * rng.uniform(0.6, 0.8)
        return self._distance_to_shell(centre, radius, rng)

    def _distance_to_shell(
        self, centre: np.ndarray, radius: float, rng: np.random.Generator
    ) -> Tensor:
        """A slightly flattened sphere."""
        stretch = np.exp(rng.normal(0, 0.08 * min(400 / radius, 1), 3))
        z, y, x = (
            ((self._axis - at) * by).square() for at, by in zip(centre, stretch, strict=True)
        )
        return (z[:, None, None] + y[:, None] + x).sqrt() - radius

    def _distance_to_line(self, rng: np.random.Generator) -> Tensor:
        across = np.linalg.qr(rng.normal(size=(3, 3)))[0]
        z, y, x = (self._axis - at for at in self._place(rng))
        first, second = (z[:, None, None] * a + y[:, None] * b + x * c for a, b, c in across[:2])
        return first.hypot(second)

    def _place(self, rng: np.random.Generator) -> np.ndarray:
        return rng.uniform(-0.26, 0.26, 3) * self._edge * self._voxel

    def _posed(self, layer: Tensor, rng: np.random.Generator) -> Tensor:
        """Layers are periodic, so any shift and any symmetry of the cube gives another."""
        mirrored = layer.flip([axis for axis in range(3) if rng.random() < 0.5])
        shifted = mirrored.roll(rng.integers(0, self._edge, 3).tolist(), (0, 1, 2))
        return shifted.permute(rng.permutation(3).tolist())

    def _field(self, length: float, rng: np.random.Generator) -> Tensor:
        """Smooth noise of deviation 1 that varies over about `length`."""
        white = torch.from_numpy(rng.standard_normal((self._edge,) * 3, np.float32))
        voxels = min(length / self._voxel, self._edge / 3)
        field = filtered(
            white - white.mean(), torch.exp(-2 * (math.pi * voxels * radii(white.shape)) ** 2)
        )
        return field / field.std()

    def _folded_sheet(self, rng: np.random.Generator) -> Tensor:
        """The distance to a level of a smooth field."""
        field = self._field(rng.uniform(150, 300), rng) + rng.uniform(-1, 1)
        slope = torch.stack([(field.roll(1, a) - field.roll(-1, a)) / 2 for a in range(3)]).norm(
            dim=0
        )
        return field / (slope + 0.1 * slope.mean()) * self._voxel

    def _packed_molecules(self, rng: np.random.Generator) -> Tensor:
        """Ellipsoids that hardly overlap, large ones first, filled with random domains."""
        depth = np.full((self._edge,) * 3, -_FAR, np.float32)
        room = rng.uniform(0.08, 0.36) * (self._edge * self._voxel) ** 3
        for low, high, share in _MOLECULE_RADII:
            low, high = max(low, self._voxel), max(high, 1.5 * self._voxel)
            for _ in range(int(2 * share * room / (4.2 * ((low + high) / 2) ** 3) + rng.random())):
                self._add_molecule(depth, rng.uniform(low, high), rng)
        domains = (4 * (self._field(rng.uniform(7, 12), rng) - rng.uniform(-0.5, 0.5))).sigmoid()
        return domains * (torch.from_numpy(depth) / 6).sigmoid()

    def _add_molecule(self, depth: np.ndarray, radius: float, rng: np.random.Generator) -> None:
        """`depth` is how far each voxel lies within a molecule."""
        centre = rng.integers(0, self._edge, 3)
        if depth[tuple(centre)] > -min(0.8 * radius, _FAR - 1):
            return
        reach = min(int((1.3 * radius + _FAR) / self._voxel) + 1, self._edge // 2 - 1)
        steps = np.arange(-reach, reach + 1)
        box = np.ix_(*((steps + at) % self._edge for at in centre))
        z, y, x = np.ix_(*((steps - rng.random()).astype("f4") * self._voxel for _ in range(3)))
        shape = (np.eye(3) + rng.normal(0, 0.16, (3, 3))).astype("f4")
        own = radius - np.sqrt(sum((a * z + b * y + c * x) ** 2 for a, b, c in shape))
        there = depth[box]
        if ((there > 0) & (own > 0)).sum() <= 0.06 * (own > 0).sum():
            depth[box] = np.maximum(there, own)
