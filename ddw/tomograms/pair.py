"""A checked pair of halves, and reading it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ddw.errors import InputError
from ddw.formats.mrc import Moments, MrcFile
from ddw.parallel.team import Team
from ddw.physics.ctf import Ctf
from ddw.physics.fourier import convolved
from ddw.physics.wedge import Wedge
from ddw.settings.groups import Halves
from ddw.storage.remote import fetched
from ddw.tomograms.acquisition import (
    choose_axes,
    choose_ctf,
    stated_wedge,
    voxel_size_of,
    warn_if_contradicted,
)
from ddw.tomograms.examine import Findings, examine
from ddw.tomograms.noise import NoiseModel
from ddw.tomograms.volume import SLAB_VOXELS, Volume, cut, sample_boxes

_SAMPLED_VOXELS = 2**21


@dataclass(frozen=True)
class Pair:
    """Two halves, or one whole tomogram. Its statistics are there once `measured` has run."""

    name: str
    volumes: tuple[Volume, ...]
    stated_wedge: Wedge | None
    measured_wedge: Wedge | None
    ctf: Ctf | None
    findings: Findings
    voxel_size: float = 0.0  # in Å; 0 if it is not known
    moments: tuple[Moments, ...] = ()
    half_scales: tuple[tuple[float, float], ...] = ()  # each half's mean and `_bulk_deviation`
    plain_scales: tuple[tuple[float, float], ...] = ()  # each half's mean and deviation

    @property
    def shape(self) -> tuple[int, ...]:
        return self.volumes[0].shape

    @property
    def wedge(self) -> Wedge | None:
        return self.stated_wedge or self.measured_wedge

    @property
    def single(self) -> bool:
        return len(self.volumes) == 1

    @property
    def mean(self) -> float:
        return sum(half.mean for half in self.moments) / len(self.moments)

    @property
    def deviation(self) -> float:
        """Of the bulk of a half, about its own mean."""
        return math.hypot(*(deviation for _, deviation in self.half_scales)) / math.sqrt(2)

    def measured(self, team: Team | None = None) -> "Pair":
        """With its statistics, streamed by the whole team. Every voxel is checked on the way."""
        team = team or Team()
        moments, bulks = zip(
            *(_statistics(volume.file, team) for volume in self.volumes), strict=True
        )
        pair = replace(self, moments=moments)
        gain = team.lead(pair._ctf_gain) if self.ctf else 1.0
        noise = team.lead(lambda: pair._noise.deviation) if self.single else 0.0

        def scales(deviations: Sequence[float]) -> tuple[tuple[float, float], ...]:
            return tuple(
                (moments[i].mean, gain * math.hypot(deviations[i], noise)) for i in (0, -1)
            )

        plain = scales([half.deviation for half in moments])
        return replace(pair, half_scales=scales(bulks), plain_scales=plain)

    def read(self, index: int, box: Sequence[range]) -> Tensor:
        """A zyx box of one of `volumes`, with the CTF's inverse applied if there is one."""
        if self.ctf is None:
            return self.volumes[index].read(box)
        return self._corrected(index, self.volumes[index].read(self._widened(box)))

    def halves(self, box: Sequence[range]) -> Tensor:
        """(2, z, y, x): both halves, or stand-ins for them."""
        if not self.single:
            return torch.stack([self.read(0, box), self.read(1, box)])
        whole, noise = self.read(0, box), self._noise.read(self._widened(box))
        if self.ctf:
            noise = convolved(noise, self._kernel)
        return torch.stack([whole + noise, whole - noise])

    def _ctf_gain(self) -> float:
        """How much the CTF's inverse widens the bulk of the values."""
        boxes = [[range(s.start, s.stop) for s in box] for box in sample_boxes(self.shape, 96)]
        before, after = (
            _bulk_deviation(np.stack([read(box) for box in boxes]) - self.moments[0].mean, 0.0)
            for read in (self.volumes[0].read, partial(self.read, 0))
        )
        return after / before if before else 1.0

    def _widened(self, box: Sequence[range]) -> tuple[range, ...]:
        reach = self.ctf.reach if self.ctf else 0
        return tuple(range(span.start - reach, span.stop + reach) for span in box)

    def _corrected(self, index: int, block: Tensor) -> Tensor:
        mean = self.moments[index].mean
        return convolved(block.sub_(mean), self._kernel).add_(mean)

    @cached_property
    def _kernel(self) -> Tensor:
        assert self.ctf is not None
        return self.ctf.kernel()

    @cached_property
    def _noise(self) -> NoiseModel:
        return NoiseModel.of(self.volumes[0])


def open_files(settings: Halves, index: int, staging: Path) -> list[MrcFile]:
    return [MrcFile.open(fetched(location, staging)) for location in settings.files_of(index)]


def open_pair(settings: Halves, index: int, staging: Path) -> Pair:
    """The checks and measurements that take seconds, whatever the size."""
    name, files = settings.tomo0_files[index], open_files(settings, index, staging)
    findings = examine(files)
    if not (findings.shares_signal or settings.allow_uncorrelated):
        raise InputError(
            f"{name} and {settings.tomo1_files[index]} share no signal, even at the lowest "
            "frequencies. Check that they are halves of one tomogram, or give --allow-uncorrelated."
        )
    coverage = findings.coverage
    axes = choose_axes(settings, coverage, files[0])
    agrees = coverage and (coverage.beam_axis, coverage.tilt_axis) == (axes.beam, axes.tilt)
    measured = coverage.wedge if coverage and agrees else None
    if stated := stated_wedge(settings, index, name, measured, staging):
        warn_if_contradicted(stated, measured, name)
    volumes = tuple(Volume(file, axes) for file in files)
    ctf, voxel_size = (
        choose_ctf(settings, index, files[0], staging),
        voxel_size_of(settings, files[0]),
    )
    return Pair(name, volumes, stated, measured, ctf, findings, voxel_size)


def _statistics(file: MrcFile, team: Team) -> tuple[Moments, float]:
    voxels = SLAB_VOXELS * 4 if file.compressed else SLAB_VOXELS // 4
    blocks = cut(file.shape[0], max(1, voxels // (file.shape[1] * file.shape[2])))
    step = math.prod(file.shape) // _SAMPLED_VOXELS | 1

    def measure(sections: range) -> tuple[Moments, np.ndarray]:
        block = file.read((slice(sections.start, sections.stop), slice(None), slice(None)))
        return Moments.of(block), block.ravel()[::step].astype(np.float64)

    moments, samples = zip(*team.spread(blocks, measure), strict=True)
    total = sum(moments, Moments())
    if total.low == total.high:
        raise InputError(f"Every voxel of {file.path} is {total.low:g}. Reconstruct it again.")
    return total, _bulk_deviation(np.concatenate(samples) - total.mean, total.deviation)


def _bulk_deviation(centred: np.ndarray, deviation: float) -> float:
    """The deviation of a Gaussian with the same 99.5th percentile, which beads do not move."""
    return max(float(np.quantile(np.abs(centred), 0.995)) / 2.807, deviation / 20)
