"""What the general model is shown, and what it is asked for."""

import math
from dataclasses import dataclass
from functools import cache
from typing import Self

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional

from ddw.physics.beads import erase_beads
from ddw.physics.fourier import filtered, frequencies, mean_power, radii, spectrum
from ddw.physics.outliers import bulk_deviation
from ddw.physics.wedge import Wedge
from ddw.physics.whitening import CUBE, Whitening, error_weights, gains
from ddw.pretraining.microscope import TiltSeries
from ddw.pretraining.specimen import USUAL_VESICLES, Vesicles, log_uniform, random_specimen
from ddw.tomograms.gold import find_beads
from ddw.tomograms.scan import cell_edge

VOXEL_SIZES = (6.0, 20.0)  # Å
_HEIGHT, _WIDTH = 64, 256
SEAM = 4  # rows at each end of Y, where the specimen's two ends meet
_BORDERED_SHARE = 0.25
_WHITE_NOISE_SHARE = 0.05  # A network that never met noise in the wedge takes it for structure.
_SPECTRUM_CUBES = 12
_COARSE_TEXTURE = 90.0  # Å. Coarser texture is shown: without it, a real cell loses signal.


@dataclass(frozen=True)
class Simulation:
    """A centred tomogram with bright density, and its specimen in the same unit."""

    tomogram: Tensor
    structure: Tensor
    texture: Tensor
    caps: Tensor
    series: TiltSeries

    @classmethod
    def random(cls, rng: Generator, vesicles: Vesicles = USUAL_VESICLES) -> Self:
        usual = 10.3 * math.exp(rng.normal(0, 0.13))
        voxel_size = log_uniform(*VOXEL_SIZES, rng) if rng.random() < 0.25 else usual
        shape = int(rng.choice([96, 128, 128, 160, 192, 216])), _HEIGHT, _WIDTH
        specimen = random_specimen(shape, voxel_size, rng, vesicles)
        series = TiltSeries.random(voxel_size, rng)
        tomogram = series.reconstruct(specimen.structure + specimen.texture + specimen.gold, rng)
        tomogram -= tomogram.mean()
        unit = bulk_deviation(tomogram[::2, ::2].numpy())
        volumes = torch.stack([tomogram, specimen.structure, specimen.texture, specimen.caps])
        volumes[:3] /= unit
        if specimen.gold.any():
            _erase_gold(volumes[0], voxel_size, series)
        volumes = _levelled(volumes, rng) if rng.random() < 0.08 else volumes
        tomogram, structure, texture, caps = volumes
        if rng.random() < _WHITE_NOISE_SHARE:
            white = torch.from_numpy(rng.standard_normal(shape, np.float32))
            tomogram = tomogram + white * log_uniform(0.1, 100, rng)
        return cls(tomogram, structure, texture, caps, series)

    def whitening(self, rng: Generator) -> Whitening:
        cubes = (random_box(self.tomogram, (CUBE,) * 3, rng) for _ in range(_SPECTRUM_CUBES))
        return Whitening.measured_in(cubes)


@dataclass(frozen=True)
class Slab:
    """A whitened tomogram with bright density and its truth."""

    volumes: Tensor  # (2, z, y, x)

    @classmethod
    def of(cls, made: Simulation, rng: Generator) -> Self:
        shape, series, whitening = made.tomogram.shape, made.series, made.whitening(rng)
        coarse = 1 / (1 + (radii(shape) * (_COARSE_TEXTURE / series.voxel_size)) ** 6)
        truth = made.structure + filtered(made.texture, coarse)
        truth = filtered(truth, series.ideal_transfer(radii(shape)) * whitening.into_answer(shape))
        shown = filtered(made.tomogram, gains(whitening.kernel, shape))
        return cls(torch.stack([shown, truth])[:, :, SEAM:-SEAM].half())

    def box(self, shape: tuple[int, ...], rng: Generator) -> Tensor:
        """Often the fuller of two. Favouring membranes makes the model draw wisps in real cells."""
        boxes = [random_box(self.volumes, shape, rng).float() for _ in range(rng.integers(1, 3))]
        box = max(boxes, key=lambda box: float(box[1].var()))
        for _ in range(rng.integers(1, 3) * (rng.random() < _BORDERED_SHARE)):
            box = box * _border(shape, rng)
        return box


def loss(answers: Tensor, truths: Tensor) -> Tensor:
    """For a batch of boxes. With more weight on faint ones, real ribosomes would fade."""
    weights = _error_weights(tuple(truths.shape[1:]), truths.device)
    return mean_power(spectrum(answers - truths), weights, truths.shape[-1]).mean()


@cache
def _error_weights(shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Twice as high in the usual wedge."""
    grid = frequencies(shape, device)
    return (1 + (grid[..., 0].abs() > 1.4 * grid[..., 2].abs())) * error_weights(shape, device)


def random_box(volumes: Tensor, shape: tuple[int, ...], rng: Generator) -> Tensor:
    corner = rng.integers(0, np.subtract(volumes.shape[-3:], shape) + 1).tolist()
    z, y, x = (slice(at, at + length) for at, length in zip(corner, shape, strict=True))
    return volumes[..., z, y, x]


def _border(shape: tuple[int, ...], rng: Generator) -> Tensor:
    """From 1 to 0 near a face, as at padding, a blank border or a taper.

    A network that never met one takes the noise beside it for molecules.
    """
    normal = np.eye(3)[rng.integers(3)] * rng.choice([-1, 1])
    edge = float(np.abs(normal) @ shape) / 2 - rng.integers(1, rng.choice([8, 24], p=[0.7, 0.3]))
    normal += rng.normal(0, 0.3, 3) * (rng.random() < 0.2)
    places = torch.meshgrid(*(torch.arange(n) - (n - 1) / 2 for n in shape), indexing="ij")
    depth = float(edge) - torch.stack(places, -1) @ torch.from_numpy(normal).float()
    width = log_uniform(1, 12, rng) if rng.random() < 0.4 else 1
    return (depth / width + 0.5).clamp(0, 1)


def _erase_gold(tomogram: Tensor, voxel_size: float, series: TiltSeries) -> None:
    """As restoring does it. The network learns to pass over what is left."""
    edge = cell_edge(tomogram.shape, voxel_size)
    beads = find_beads(functional.avg_pool3d(tomogram[None], edge)[0], edge, voxel_size)
    erase_beads(tomogram, beads, Wedge.of_tilts(series.tilts.tolist()))


def _levelled(volumes: Tensor, rng: Generator) -> Tensor:
    """Turned about X or Z, so that the tilt axis is no longer exactly Y."""
    axis, angle = int(rng.choice([1, 3])), math.radians(rng.uniform(-15, 15))
    planes = volumes.movedim(axis, 1)
    rows, columns = planes.shape[2:]
    cos, sin = math.cos(angle), math.sin(angle)
    matrix = torch.tensor([[cos, sin * rows / columns, 0], [-sin * columns / rows, cos, 0]])
    grid = functional.affine_grid(matrix.expand(len(planes), 2, 3), [*planes.shape], False)
    return functional.grid_sample(planes, grid, "bicubic", "reflection", False).movedim(1, axis)
