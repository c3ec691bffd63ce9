"""A tomogram's signal and noise by frequency, read from its halves.

The halves' mean m and half difference d hold noise of one power, so the signal's is |m|² − |d|².
Back-projected noise grows with the distance from the tilt axis, so sums are kept by that too.

Halves that are split by tilt measure the same frequencies only near that axis. Farther out, each
holds its own part of the signal, which shows as opposite streaks, and d is not all noise.
"""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from ddw.physics.fourier import radii, spectrum, taper
from ddw.physics.wedge import Wedge

SHARED_REACH = 0.07  # from the tilt axis, in cycles a voxel: any halves hold one signal there

_MOST_SHELLS = 32  # up to Nyquist
RINGS = (0.035, SHARED_REACH, 0.12, 0.2, 0.3)  # distances from the tilt axis, in cycles a voxel
_INSET_DEGREES = 4.0  # the taper blurs the wedge's edges
_CLEAR = 2.0  # standard errors
_OVERLAP = 8.0  # coefficients to one observation: by symmetry, the taper, and shared voxels
_FADING = 48.0  # halvings of the signal in a cycle a voxel, past where it can be measured
_BLUR = 0.3  # of the signal: what interpolation alone takes from it, far from the axis


def measure_halves(halves: Tensor, wedge: Wedge) -> Tensor:
    """For cubic (2, z, y, x) halves: the numbers whose mean over many gives a `Signal`."""
    shape, device, shells = tuple(halves.shape[1:]), halves.device, _shell_count(halves.shape[1])
    parts = torch.stack([halves.mean(0), (halves[0] - halves[1]) / 2])
    window = taper(shape, device)
    centred = parts - parts.mean((1, 2, 3), keepdim=True)
    spectra = spectrum(centred * window) / window.square().mean().sqrt()
    inside = wedge.inset(_INSET_DEGREES).mask(shape, device)
    shell = (radii(shape, device) * 2 * shells).round().long().clamp(max=shells + 1)
    cell = shell * (len(RINGS) + 1) + _ring(wedge, shape, device)
    terms = torch.cat([inside[None], spectra.abs().square() * inside]).flatten(1)
    sums = terms.new_zeros(3, (shells + 2) * (len(RINGS) + 1)).index_add_(1, cell.flatten(), terms)
    return sums.flatten()


@dataclass(frozen=True)
class Signal:
    """Powers by shell, from 0 to just past Nyquist, in the measured region."""

    power: Tensor
    noise: Tensor  # of the halves' mean
    ring_noise: Tensor  # the same by shell and ring
    streaks: Tensor  # by ring: the share of the signal that the halves' difference holds
    wedge: Wedge

    @classmethod
    def of(cls, means: Tensor, count: float, wedge: Wedge) -> Self:
        """From the mean `measure_halves` of `count` blocks."""
        held, both, noise = means.view(3, -1, len(RINGS) + 1)
        both, noise = both / held.clamp(min=1e-9), noise / held.clamp(min=1e-9)
        # An error is judged by the whole ring's noise, or low readings would get high weights.
        level = ((noise * held).sum(0) / held.sum(0).clamp(min=1e-9)).maximum(noise / 2)
        weights = held * count / _OVERLAP / (2 * level * level.maximum(both / 2) + 1e-12)
        excess = both - noise
        near = _trusted(*_weighted(excess[:, :2], weights[:, :2]))[:, None]
        lost, error = _weighted((1 - excess / near).T, (weights * near**2).T)
        streaks = ((lost - _BLUR) / (1 - _BLUR)).clamp(max=1) * (lost - _BLUR > _CLEAR * error)
        shared = (1 - lost * (streaks > 0)).clamp(min=1e-3)
        power = _trusted(*_weighted(excess / shared, weights * shared**2))
        by_shells = (noise * held).sum(1) / held.sum(1).clamp(min=1e-9)
        return cls(
            power.float(),
            by_shells.float(),
            noise.where(held > 0, by_shells[:, None]).float(),
            streaks.float(),
            wedge,
        )

    @property
    def frequencies(self) -> Tensor:
        """Of the shells, in cycles a voxel."""
        return torch.arange(len(self.power)) / (2 * (len(self.power) - 2))

    @property
    def share(self) -> float:
        """Of the signal in the variance of the halves' mean."""
        volume = torch.arange(len(self.power)) ** 2
        return float((self.power * volume).sum() / ((self.power + self.noise) * volume).sum())

    @property
    def shared_reach(self) -> float:
        """How far from the tilt axis, in cycles a voxel, both halves hold all of the signal."""
        first = int((self.streaks > 0).int().argmax())
        return RINGS[max(first - 1, 1)] if self.streaks.any() else math.inf

    def noise_at(self, shape: tuple[int, ...]) -> Tensor:
        """The power of d at each frequency."""
        rings = torch.stack([by_frequency(curve, shape) for curve in self.ring_noise.T])
        return rings.gather(0, _ring(self.wedge, shape, None)[None])[0].clamp(min=1e-12)

    def true_noise(self, shape: tuple[int, ...]) -> Tensor:
        """At each frequency, the power of the mean's noise over that of d."""
        streaks = self.streaks[_ring(self.wedge, shape, None)] * by_frequency(self.power, shape)
        return (1 - streaks / self.noise_at(shape)).clamp(min=0)


def by_frequency(curve: Tensor, shape: tuple[int, ...]) -> Tensor:
    """A curve over the shells of a `Signal`, at each frequency of a spectrum."""
    place = (radii(shape) * 2 * (len(curve) - 2)).clamp(max=len(curve) - 1.001)
    return curve[place.long()].lerp(curve[place.long() + 1], place.frac())


def _shell_count(edge: int) -> int:
    return min(max(edge * 3 // 8, 2), _MOST_SHELLS)


def _ring(wedge: Wedge, shape: tuple[int, ...], device: torch.device | None) -> Tensor:
    distance = wedge.axis_distance(shape, device)
    return torch.stack([distance > limit for limit in RINGS]).sum(0)


def _weighted(values: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's mean and its standard error; `weights` are inverse variances."""
    total = weights.sum(1).clamp(min=1e-30)
    return (values * weights).sum(1) / total, total.rsqrt()


def _trusted(power: Tensor, error: Tensor) -> Tensor:
    """A shell in which no signal shows gets a fading share of the one before."""
    power, fade = power.clone(), 0.5 ** (_FADING / 2 / (len(power) - 2))
    clear = power > _CLEAR * error
    power[:2] = power[1:3].max().clamp(min=1e-9)
    for shell in range(2, len(power)):
        # Past a gap, signal comes back only as weak as that behind a zero of the CTF.
        if not clear[shell] or not clear[shell - 2 : shell].any():
            power[shell], clear[shell] = power[shell - 1] * fade, clear[shell] & (shell < 4)
    return power.clamp(min=1e-12)
