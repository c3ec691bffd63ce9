"""A random tilt series of a specimen, and its weighted back-projection.

The specimen repeats along X. A projection is then a sum of shifted XY planes, which is a matrix
product in their Fourier transforms. So far structure leaves its true streaks, at little cost.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from ddw.physics.ctf import Ctf
from ddw.pretraining.specimen import log_uniform

_USUAL_TILTS = 41


@dataclass(frozen=True)
class TiltSeries:
    """The arrays have a value for each tilt."""

    voxel_size: float
    tilts: np.ndarray  # in degrees
    doses: np.ndarray  # before each image, in e/Å²
    ctf: Ctf
    noise: np.ndarray  # in an image with 10 Å pixels, as Å of protein
    shifts: np.ndarray  # (tilt, 2), in Å: what the alignment left
    tilt_errors: np.ndarray
    weights: np.ndarray  # that the reconstruction gives each image
    dose_weighted: bool
    low_pass: float  # in cycles a voxel

    @classmethod
    def random(cls, voxel_size: float, rng: Generator) -> "TiltSeries":
        tilts = _tilts(rng)
        count, stretch = len(tilts), 1 / np.cos(np.radians(tilts))
        from_start = tilts - np.median(tilts)
        schemes = np.abs(from_start), np.where(from_start < 0, 200 - from_start, from_start)
        order = schemes[int(rng.random() < 0.2)].argsort().argsort()
        clean = rng.random() < 0.1
        noise = log_uniform(3, 40, rng) if clean else 66 * math.exp(rng.normal(0, 0.4))
        thickness = np.exp(rng.uniform(0.05, 0.6) * (stretch - 1))
        defocus, flipped = log_uniform(1.5, 6, rng), rng.random() < 0.7
        return cls(
            voxel_size,
            tilts,
            order * rng.uniform(60, 160) / count,
            Ctf(defocus, voxel_size, 300, 2.7, rng.uniform(0.06, 0.14), flipped),
            noise * math.sqrt(count / _USUAL_TILTS) * thickness,
            rng.normal(0, log_uniform(1.5, 8, rng), (count, 2)) * stretch[:, None] ** 0.5,
            rng.normal(0, rng.uniform(0, 0.15), count),
            (stretch * thickness) ** -(rng.random() * (rng.random() < 0.4)),
            rng.random() < 0.35,
            rng.uniform(0.2, 0.5) if rng.random() < 0.1 else math.inf,
        )

    def ideal_transfer(self, frequency: Tensor) -> Tensor:
        """What a complete series with no noise, damage or misalignment would multiply by."""
        steps = torch.linspace(0, 1, 1025)
        weight = self._filters(steps[:, None]).square().mean(1).sqrt()
        return (self.ctf.at(steps) * weight)[(frequency * 1024).round().long()]

    def reconstruct(self, density: Tensor, rng: Generator) -> Tensor:
        """(z, y, x) to the same, with noise."""
        depth, height, width = density.shape
        angles, errors = (_tensor(np.radians(one)) for one in (self.tilts, self.tilt_errors))
        kx, ky = torch.fft.rfftfreq(width)[:, None, None], torch.fft.fftfreq(height)
        z, cosines = torch.arange(depth) - (depth - 1) / 2, angles.cos()[:, None]
        across = kx.clamp(min=0.25 / width) / cosines  # the frequency on the detector
        frequency = across.hypot(ky)  # (kx, tilt, ky), as the images are

        planes = torch.fft.rfft2(density, norm="ortho").permute(2, 0, 1).contiguous()
        images = _phases(-kx * (angles + errors).tan()[:, None] * z) @ planes / cosines
        shift_y, shift_x = _tensor(self.shifts / self.voxel_size).T[..., None]
        defocus_scales = _tensor(1 + rng.normal(0, 0.02, (len(angles), 1)))
        images *= self.ctf.at(frequency * defocus_scales) * self._damage(frequency)
        images *= _phases(ky * shift_y + across * shift_x)

        white = torch.from_numpy(rng.standard_normal((*images.shape, 2), np.float32))
        deviations = _tensor(self.noise * 10 / self.voxel_size**2)[:, None] / (2 * cosines).sqrt()
        uneven_light = 1 + rng.uniform(0, 2) ** 2 / (1 + (frequency * 150) ** 2)
        images += torch.view_as_complex(white) * deviations * uneven_light

        step = math.radians(np.diff(self.tilts).min())
        images *= self._filters(frequency.mT).mT * across * (across <= 0.5) * step
        planes = _phases(kx * z[:, None] * angles.tan()) @ images
        return torch.fft.irfft2(planes.permute(1, 2, 0), (height, width), norm="ortho")

    def _damage(self, frequency: Tensor) -> Tensor:
        """For (..., tilt, any) frequencies (Grant and Grigorieff, eLife 2015)."""
        critical_dose = 0.245 * (frequency.clamp(min=1e-4) / self.voxel_size) ** -1.665 + 2.81
        return torch.exp(-_tensor(self.doses)[:, None] / (2 * critical_dose))

    def _filters(self, frequency: Tensor) -> Tensor:
        """What the reconstruction applies to each image, for (..., tilt) frequencies."""
        gain = _tensor(self.weights) / (1 + (frequency / self.low_pass) ** 12)
        return gain * self._damage(frequency.mT).mT if self.dose_weighted else gain


def _tilts(rng: Generator) -> np.ndarray:
    """Sometimes off centre, as after levelling about the tilt axis, or with images left out."""
    step = rng.choice([1.5, 2, 3, 4], p=[0.04, 0.24, 0.66, 0.06])
    limit = rng.choice([60, rng.uniform(42, 66), rng.uniform(30, 45)], p=[0.38, 0.54, 0.08])
    tilts = step * np.arange(-(limit // step), limit // step + 1)
    if rng.random() < 0.3:
        tilts = tilts + rng.normal(0, 8)
    if rng.random() < 0.25:
        tilts = tilts[rng.random(len(tilts)) > rng.uniform(0, 0.2)]
    if rng.random() < 0.06:
        tilts = tilts[np.abs(tilts - rng.uniform(-40, 40)) > rng.uniform(3, 9)]
    return tilts[np.abs(tilts) < 72]


def _tensor(values: np.ndarray) -> Tensor:
    return torch.from_numpy(values).float()


def _phases(cycles: Tensor) -> Tensor:
    angles = 2 * math.pi * cycles
    return torch.complex(angles.cos(), angles.sin())
