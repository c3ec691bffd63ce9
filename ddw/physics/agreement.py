"""How two halves agree: to what resolution, at what shift, and whether they share their noise."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ddw.physics.fourier import (
    filtered,
    frequencies,
    from_spectrum,
    peak_shift,
    power_of,
    spectrum,
    taper,
)
from ddw.physics.outliers import median_deviation
from ddw.threads import two_at_once

_CUTOFFS = (0.015, 0.03, 0.06, 0.12, 0.25, 0.5)  # cycles a voxel
_SHELLS = 32  # up to Nyquist
_CLEAR = 3.0  # standard errors
_NEAR_THE_AXIS = 0.1  # cycles a voxel
# From the tilt axis. Near it the noise is lowest, and halves that are split by tilt have measured
# the same frequencies. Farther out their streaks are opposite, and hide what they share.
_REACHES = (0.01, 0.02, 0.04, 0.08, 1.0)
_RAMP = 8  # voxels; a longer taper would make neighbouring phases alike
_BACKGROUND_DEGREE = 4
_SHIFT_BAND = 0.2  # cycles a voxel
_SLAB = 4  # planes


class _ShiftTest(NamedTuple):
    """The best of a block's million shifts counts only if it beats no shift by all three."""

    reach: float  # from the tilt axis
    errors: float  # of the overlap at all shifts
    share: float  # of its own overlap
    slab_errors: float  # of its gain from slab to slab, also over the opposite shift


_SHIFT_TESTS = _ShiftTest(0.05, 2.0, 0.04, 3.0), _ShiftTest(1.0, 8.0, 0.15, 4.0)


@dataclass(frozen=True)
class Agreement:
    """Sums over the spectra of blocks of one shape."""

    shape: tuple[int, ...]
    axis: Tensor  # the direction of the tilt axis
    cross: Tensor  # complex, of tapered blocks
    powers: Tensor  # of each half
    # Both are (2, ...): of the blocks as they are, and `_without_outline`.
    cosines: Tensor  # of the phase differences
    squares: Tensor  # of those cosines

    @classmethod
    def of(cls, blocks: Sequence[Tensor], axis: Tensor) -> Self:
        """From standardized (2, z, y, x) halves."""
        shape, terms = tuple(blocks[0].shape[1:]), [torch.zeros(())] * 4
        window, ramp = taper(shape), taper(shape, ramp=_RAMP)

        def terms_of(block: Tensor) -> tuple[Tensor, ...]:
            bare = _without_outline(block, int(axis.abs().argmax())).mul_(ramp)
            cosines = torch.stack([_cosines(spectrum(one)) for one in (block, bare)])
            tapered = spectrum(block * window)
            return tapered[0] * tapered[1].conj(), power_of(tapered), cosines, cosines**2

        for own in two_at_once(blocks, terms_of):
            terms = [term.add_(total) for total, term in zip(terms, own, strict=True)]
        return cls(shape, axis, *terms)

    @property
    def significance(self) -> float:
        """By how many standard errors the phases agree, at the best cut-off and reach.

        The tilt axis counts most: every tilt has measured it, so a faint specimen shows there.
        """
        z, y, x = frequencies(self.shape).sign().unbind(-1)
        weights = (z + 2 * y + 4 * x > 0) / (self._distance + _REACHES[0])  # no conjugates
        bins, scores = torch.bucketize(self._radius, torch.tensor(_CUTOFFS)), []
        for reach in _REACHES:
            sums, variances = self._sums(1, bins, weights * (self._distance < reach)).cumsum(1)
            scores.append((sums / variances.clamp(min=1).sqrt())[: len(_CUTOFFS)].max())
        return float(torch.stack(scores).max())

    @property
    def limit(self) -> float | None:
        """The frequency, in cycles a voxel, up to which the halves share signal."""
        shells = (self._radius * 2 * _SHELLS).long().clamp(max=_SHELLS)
        regions = self._off_axis, self._off_axis & (self._distance < _NEAR_THE_AXIS)
        sums, variances = torch.stack([self._sums(0, shells, region) for region in regions], 1)
        scores = (sums / variances.clamp(min=1).sqrt()).amax(0)
        last = None
        for shell in (scores[:_SHELLS] > _CLEAR).nonzero().flatten().tolist():
            if last is not None and shell > last + 2:
                break
            last = shell
        return None if last is None else (last + 1) / (2 * _SHELLS)

    def shift(self, blocks: Sequence[Tensor]) -> tuple[int, ...] | None:
        """By which the second half of these blocks is clearly moved, in whole voxels."""
        return next(filter(None, (self._shift(blocks, test) for test in _SHIFT_TESTS)), None)

    def _shift(self, blocks: Sequence[Tensor], test: _ShiftTest) -> tuple[int, ...] | None:
        """The streaks of halves that are split by tilt can match at some shift, as around a bead.

        But they do so in a few planes, or as well at the opposite shift.
        """
        within = (self._radius < _SHIFT_BAND) & (self._distance < test.reach) & self._off_axis
        gain = within / (self.powers.mean(0) + self.powers[:, within].mean().nan_to_num(1.0))
        overlap = from_spectrum(self.cross.conj() * gain, self.shape)
        error, best = median_deviation(overlap), float(overlap.max())
        if not (best - overlap[0, 0, 0] > max(test.errors * error, test.share * best)):
            return None
        shift, along, gains = peak_shift(overlap), int(self.axis.abs().argmax()), []
        for block in blocks:
            first, second = filtered(block, gain.sqrt())
            moved = (second.roll([way * n for n in shift], (0, 1, 2)) for way in (-1, 0, 1))
            planes = torch.stack([first * one for one in moved]).movedim(along + 1, 0)
            sums = planes.sum((2, 3)).unfold(0, min(_SLAB, len(planes)), _SLAB).sum(-1)
            gains.append(sums[:, :1] - sums[:, 1:])
        every = torch.cat(gains)
        scores = every.mean(0) / every.std(0) * len(every) ** 0.5
        return shift if scores.min() > test.slab_errors else None

    @property
    def whole(self) -> int | None:
        """Which volume is the mean or the sum of the other and a third, if one is.

        The whole then predicts the half with one slope at every frequency, though their
        correlation falls to that of their shared noise, which is 0.71.
        """
        bands = ((self._radius < 0.12) & self._off_axis, self._radius > 0.4)
        cross = torch.stack([self.cross.real[band].sum() for band in bands])
        powers = torch.stack([self.powers[:, band].sum(1) for band in bands], dim=1)
        coarse, fine = cross / powers.prod(0).sqrt()
        if not (0.6 < fine < 0.9 and coarse > fine + 0.02):
            return None
        drifts = (cross / powers).log().diff(dim=1).abs().flatten()
        return int(drifts.argmin()) if drifts.min() < 0.25 * drifts.max() else None

    def _sums(self, version: int, bins: Tensor, weights: Tensor) -> Tensor:
        """(2, bins): of the weighted cosines, and their variance if the halves are unrelated."""
        terms = self.cosines[version] * weights, self.squares[version] * weights * weights
        return torch.stack([bins.flatten().bincount(one.flatten(), _SHELLS + 1) for one in terms])

    @cached_property
    def _radius(self) -> Tensor:
        return frequencies(self.shape).norm(dim=-1)

    @cached_property
    def _distance(self) -> Tensor:
        """From the tilt axis."""
        return (self._radius**2 - (frequencies(self.shape) @ self.axis) ** 2).clamp(min=0).sqrt()

    @cached_property
    def _off_axis(self) -> Tensor:
        """The axes carry the slab's outline and the block's faces, which all tomograms share."""
        k = frequencies(self.shape)
        return ((k != 0).sum(-1) >= 2) & (k[..., 2] > 0)


def _cosines(spectra: Tensor) -> Tensor:
    """Of the difference in phase between two."""
    cross = spectra[0] * spectra[1].conj()
    return cross.real / power_of(cross).sqrt_().clamp_(min=1e-18)


def _without_outline(halves: Tensor, tilt_axis: int) -> Tensor:
    """Less what unrelated tomograms may share: a slab, edges, and a smooth background."""
    lines = halves.movedim(tilt_axis + 1, -1)
    places = torch.linspace(-1, 1, lines.shape[-1])[:, None]
    smooth = torch.linalg.qr(places ** torch.arange(_BACKGROUND_DEGREE + 1)).Q
    for across in (1, 2):
        lines = lines - lines.mean(across, keepdim=True) @ smooth @ smooth.T
    return lines.movedim(-1, tilt_axis + 1)
