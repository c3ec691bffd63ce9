"""How two halves agree: to what resolution, at what shift, and whether they share their noise."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from ddw.physics.fourier import frequencies, from_spectrum, spectrum, taper

_CUTOFFS = (0.015, 0.03, 0.06, 0.12, 0.25, 0.5)  # cycles a voxel
_SHELLS = 32  # up to Nyquist
_CLEAR = 3.0  # standard errors
_NEAR_THE_AXIS = 0.1  # cycles a voxel
_SHIFT_BAND = 0.2  # cycles a voxel
_SHIFT_EVIDENCE = 8.0  # standard errors; a block has millions of shifts to choose from


@dataclass(frozen=True)
class Agreement:
    """Sums over the spectra of blocks of one shape."""

    shape: tuple[int, ...]
    cross: Tensor  # complex, of tapered blocks
    powers: Tensor  # of each half
    cosines: Tensor  # of the phase differences
    squares: Tensor  # of those cosines

    @classmethod
    def of(cls, blocks: Sequence[Tensor]) -> Self:
        """From standardized (2, z, y, x) halves."""
        shape, terms = tuple(blocks[0].shape[1:]), [torch.zeros(())] * 4
        for block in blocks:
            first, second = torch.sgn(spectrum(block))
            cosines, tapered = (first * second.conj()).real, spectrum(block * taper(shape))
            own = tapered[0] * tapered[1].conj(), tapered.abs().square(), cosines, cosines**2
            terms = [total + term for total, term in zip(terms, own, strict=True)]
        return cls(shape, *terms)

    @property
    def significance(self) -> float:
        """By how many standard errors the phases agree, at the best cut-off."""
        scores = self._scores(torch.bucketize(self._radius, torch.tensor(_CUTOFFS)), True)
        return float(scores[: len(_CUTOFFS)].max())

    def limit(self, tilt_axis: int) -> float | None:
        """The frequency, in cycles a voxel, up to which the halves share signal.

        It is also sought near the tilt axis alone. There the noise is lowest, and halves that
        are split by tilt have measured the same frequencies.
        """
        k = frequencies(self.shape)
        near = self._radius**2 - k[..., tilt_axis] ** 2 < _NEAR_THE_AXIS**2
        shells = (self._radius * 2 * _SHELLS).long().clamp(max=_SHELLS)
        scores = torch.maximum(
            self._scores(shells, False), self._scores(shells.where(near, _SHELLS), False)
        )
        last = None
        for shell in (scores[:_SHELLS] > _CLEAR).nonzero().flatten().tolist():
            if last is not None and shell > last + 2:
                break
            last = shell
        return None if last is None else (last + 1) / (2 * _SHELLS)

    @property
    def shift(self) -> tuple[int, ...] | None:
        """By which the second half is clearly moved against the first, in whole voxels."""
        within = (self._radius < _SHIFT_BAND) & self._off_axis
        level = self.powers.mean(0) + self.powers[:, within].mean().nan_to_num(1.0)
        overlap = from_spectrum(self.cross.conj() * within / level, self.shape)
        error, best = 1.48 * overlap.abs().median(), overlap.max()
        if not (best - overlap[0, 0, 0] > max(_SHIFT_EVIDENCE * error, 0.15 * best)):
            return None
        place = (overlap == best).nonzero()[0].tolist()
        return tuple((at + n // 2) % n - n // 2 for at, n in zip(place, self.shape, strict=True))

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

    def _scores(self, bins: Tensor, cumulative: bool) -> Tensor:
        sums, variances = (
            torch.bincount(bins[self._off_axis], terms[self._off_axis], _SHELLS + 1)
            for terms in (self.cosines, self.squares)
        )
        if cumulative:
            sums, variances = sums.cumsum(0), variances.cumsum(0)
        return sums / variances.clamp(min=1).sqrt()

    @cached_property
    def _radius(self) -> Tensor:
        return frequencies(self.shape).norm(dim=-1)

    @cached_property
    def _off_axis(self) -> Tensor:
        """The axes carry the slab's outline and the block's faces, which all tomograms share."""
        k = frequencies(self.shape)
        return ((k != 0).sum(-1) >= 2) & (k[..., 2] > 0)
