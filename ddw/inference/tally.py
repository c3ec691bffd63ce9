"""Sums over the spectra of two halves and of a model's answers, in cells of Fourier space."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from ddw.physics.fourier import filtered, frequencies, multiplicity, radii, spectrum, taper
from ddw.physics.signal import Signal, by_frequency
from ddw.tomograms.tomogram import ASSUMED_VOXEL_SIZE

SIGNIFICANT = 3.0  # standard errors

_SHELL_ANGSTROM = 320.0  # a shell is one cycle in this length wide, within these counts
_FEWEST_SHELLS, _MOST_SHELLS = 16, 32
_RAMP = 10  # voxels of a block's taper; a longer one would waste much of the little unseen data
_CONES = 6  # about the tilt axis: back-projected noise depends on that angle as well


@dataclass(frozen=True)
class Tally:
    """Sums over Fourier coefficients, by shell and cone. They are means over both signs of d."""

    match: Tensor  # <p, b>
    power: Tensor  # <p, p>
    signal: Tensor  # <a, b>
    total: Tensor  # <a, a>
    match_variance: Tensor
    power_variance: Tensor
    model_covariance: Tensor  # of `match` and `power`
    signal_variance: Tensor
    total_variance: Tensor
    covariance: Tensor  # of `signal` and `total`

    @classmethod
    def of(
        cls, predictions: Tensor, halves: Tensor, mix: float, region: Tensor, shells: int
    ) -> Self:
        """Over the frequencies where `region` is 1.

        Cutting out the region comes before the taper. The other way round, the taper would smear
        what the model was shown into the region, and copying the input would count as a match.
        """
        window = taper(halves.shape[1:], halves.device, _RAMP)
        p, both = (spectrum(filtered(cubes, region) * window) for cubes in (predictions, halves))
        a, b = mixed(both, mix), mixed(both, -1 / mix)
        terms = [(x * y.conj()).real.mean(0).double() for x, y in ((p, b), (p, p), (a, b), (a, a))]
        pairs = (0, 0), (1, 1), (0, 1), (2, 2), (3, 3), (2, 3)
        redundancy = _redundancy(window)
        terms += [redundancy * terms[i] * terms[j] for i, j in pairs]
        return cls(*_by_cell(torch.stack(terms), halves.shape[1:], shells))

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(*(own + vars(other)[name] for name, own in vars(self).items()))

    def with_halves_of(self, part: "Tally") -> "Tally":
        """Keeps only the sums that depend on the model."""
        names = "signal", "total", "signal_variance", "total_variance", "covariance"
        return replace(self, **{name: getattr(part, name) for name in names})

    @property
    def match_error(self) -> Tensor:
        """Of the whole `match`, less what only follows the answer's own power."""
        gain = self.match.sum() / self.power.sum().clamp(min=1e-30)
        scatter = (
            self.match_variance - 2 * gain * self.model_covariance + gain**2 * self.power_variance
        )
        return scatter.sum().clamp(min=0).sqrt()

    @property
    def informative(self) -> Tensor:
        """The first run of shells in which the halves share signal, if it has two or more.

        One shell may stand out by chance. What halves share past a gap can be an artefact that
        their reconstructions have in common.
        """
        # Each cone counts by the inverse of its noise, which is far lower near the tilt axis.
        weights = self.total / self.signal_variance.clamp(min=1e-60)
        errors = (weights**2 * self.signal_variance).sum(1).sqrt()
        clear = ((weights * self.signal).sum(1) > SIGNIFICANT * errors) & (self.signal.sum(1) > 0)
        begun = (clear & torch.cat([clear[1:], clear.new_zeros(1)])).cumsum(0) > 0
        return begun & ((begun & ~clear).cumsum(0) == 0)

    @property
    def filtered_signal(self) -> Tensor:
        """What the best gain for each shell and cone recovers, less what it gains by chance."""
        total = self.total.clamp(min=1e-30)
        gain = self.signal / total
        scatter = self.signal_variance - 2 * gain * self.covariance + gain**2 * self.total_variance
        return gain * self.signal - scatter / total

    @property
    def frequencies(self) -> list[float]:
        return shell_frequencies(len(self.signal) + 1)

    @property
    def shared(self) -> float:
        """The signal's power in the informative shells."""
        return float(self.signal[self.informative].sum())

    def curve(self, values: Tensor) -> list[float | None]:
        known = self.informative.tolist()
        return [v if ok else None for v, ok in zip(values.tolist(), known, strict=True)]


def shell_count(voxel_size: float) -> int:
    """Up to Nyquist. Small voxels get more, since a cell's signal lies at the same resolutions."""
    wanted = _SHELL_ANGSTROM / 2 / (voxel_size or ASSUMED_VOXEL_SIZE)
    return min(max(round(wanted), _FEWEST_SHELLS), _MOST_SHELLS)


def shell_frequencies(shells: int) -> list[float]:
    """The middle of each shell of a `Tally`, in cycles a voxel."""
    return [(shell + 0.5) / (2 * shells) for shell in range(1, shells)]


def expectation(signal: Signal, region: Tensor, shape: tuple[int, ...], shells: int) -> Tensor:
    """The `signal` in the `Tally` of a typical block, and the variance that noise gives it."""
    window = taper(shape, ramp=_RAMP)
    power, noise = (
        one.double() * window.square().mean()
        for one in (by_frequency(signal.power, shape), signal.noise_at(shape))
    )
    variance = 2 * noise * (noise + power) * _redundancy(window)
    return _by_cell(torch.stack([power, variance]) * region.cpu(), shape, shells)


def mixed(halves: Tensor, mix: float) -> Tensor:
    """m + x d and m − x d."""
    return (1 + mix) / 2 * halves + (1 - mix) / 2 * halves.flip(0)


def _redundancy(window: Tensor) -> Tensor:
    """Conjugate coefficients are one observation, and a taper makes neighbours alike."""
    return 2 * window.pow(4).mean() / window.pow(2).mean() ** 2


def _by_cell(terms: Tensor, shape: Sequence[int], shells: int) -> Tensor:
    """(terms, shells, cones), from spectra."""
    weighted = terms * multiplicity(shape[-1], terms.device)
    sums = torch.zeros(len(terms), (shells + 1) * _CONES, dtype=torch.float64)
    sums.index_add_(1, _cells(shape, shells), weighted.flatten(1).cpu())
    # The first shell holds the background's gradients, and the last the spectrum's corners.
    return sums.unflatten(1, (shells + 1, _CONES))[:, 1:shells]


def _cells(shape: Sequence[int], shells: int) -> Tensor:
    radius = radii(shape)
    along_y = frequencies(tuple(shape))[..., 1].abs() / radius.clamp(min=1e-9)
    shell = (radius * 2 * shells).long().clamp(max=shells)
    return (shell * _CONES + (along_y * _CONES).long().clamp(max=_CONES - 1)).flatten()
