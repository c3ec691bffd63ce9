"""Testing a model against the half that it was not shown.

The halves a and b hold one signal s and independent noise. So for any p made from a alone,
<p, b> estimates <p, s>, and <a, b> estimates <s, s>: p is compared with a truth that nobody has.

With m the halves' mean and d half their difference, a = m + x d and b = m − d / x are such a pair
for any mix x. At 1 they are the halves themselves; at a small x, a is nearly their mean.

Halves that are split by tilt hold one signal only near the tilt axis, so they are compared there.
A sector that was hidden from the model has noise of its own, so all of it counts for any halves.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from ddw import heartbeat
from ddw.physics.ctf import Ctf
from ddw.physics.fourier import filtered, frequencies, multiplicity, radii, spectrum, taper
from ddw.physics.halves import split_by_tilt
from ddw.physics.signal import Signal, measure_halves
from ddw.physics.wedge import Wedge, wedge_mask
from ddw.recipes.model import Model
from ddw.recipes.registry import recipe_for
from ddw.tomograms.tomogram import ASSUMED_VOXEL_SIZE

SIGNIFICANT = 3.0  # standard errors
AGREEING = 0.5  # the usual limit for a shell correlation against a noise-free reference

_SHELL_ANGSTROM = 320.0  # a shell is one cycle in this length wide, within these counts
_FEWEST_SHELLS, _MOST_SHELLS = 16, 32
_USUAL_REACH = 0.1  # cycles a voxel, for halves whose signal is too faint to show their own
_FAINT_REACH = 2  # of the last informative frequency; past it, noise would swamp a sum
_RAMP = 10  # voxels of a block's taper; a longer one would waste much of the little unseen data
_CONES = 6  # about the tilt axis: back-projected noise depends on that angle as well
# Quarter turns about the beam and about X, as (plane of `rot90`, R of `wedge_mask`). A turn about
# the tilt axis would hide a second whole wedge, and so set a much harder task than the real one.
_TURNS = (
    ((2, 3), ((1.0, 0.0, 0.0), (0.0, 0.0, 1.0), (0.0, -1.0, 0.0))),
    ((1, 2), ((0.0, 1.0, 0.0), (-1.0, 0.0, 0.0), (0.0, 0.0, 1.0))),
)


@dataclass(frozen=True)
class Blocks:
    """Standardized (2, z, y, x) blocks of one tomogram's halves, which share no voxel."""

    blocks: Sequence[Tensor]
    wedge: Wedge | None
    ctf: Ctf | None
    voxel_size: float = 0.0
    reach: float = math.inf  # their `shared_reach`

    def comparable(self, block: Tensor) -> Tensor:
        """True at the frequencies at which both halves have measured the signal."""
        k = frequencies(tuple(block.shape[1:]), block.device)
        near = torch.hypot(k[..., 0], k[..., 2]) <= self.reach
        return near & (self.wedge.mask(block.shape, block.device) == 1) if self.wedge else near


def shared_reach(blocks: Sequence[Tensor], wedge: Wedge) -> float:
    """As in `Signal`, from cubic (2, z, y, x) blocks of one size."""
    if not split_by_tilt(blocks):
        return math.inf
    measures = torch.stack([measure_halves(block, wedge).cpu().double() for block in blocks])
    reach = Signal.of(measures.mean(0), len(measures)).shared_reach
    return reach if reach < math.inf else _USUAL_REACH


@dataclass(frozen=True)
class Tally:
    """Sums over Fourier coefficients, by shell and cone. They are means over both signs of d."""

    match: Tensor  # <p, b>
    power: Tensor  # <p, p>
    signal: Tensor  # <a, b>
    total: Tensor  # <a, a>
    match_variance: Tensor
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
        a, b = _mixed(both, mix), _mixed(both, -1 / mix)
        terms = [(x * y.conj()).real.mean(0).double() for x, y in ((p, b), (p, p), (a, b), (a, a))]
        # Conjugate coefficients are one observation, and a taper makes neighbours alike.
        redundancy = 2 * window.pow(4).mean() / window.pow(2).mean() ** 2
        terms += [redundancy * terms[i] * terms[j] for i, j in ((0, 0), (2, 2), (3, 3), (2, 3))]
        weighted = torch.stack(terms) * multiplicity(halves.shape[-1], halves.device)
        sums = torch.zeros(len(terms), (shells + 1) * _CONES, dtype=torch.float64)
        sums.index_add_(1, _cells(halves.shape[1:], shells), weighted.flatten(1).cpu())
        # The first shell holds the background's gradients, and the last the spectrum's corners.
        return cls(*sums.unflatten(1, (shells + 1, _CONES))[:, 1:shells])

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(*(own + vars(other)[name] for name, own in vars(self).items()))

    def with_signal_of(self, part: "Tally", ratio: Tensor) -> "Tally":
        """Takes the halves' sums from a `part` of the region, which is smaller by `ratio`."""
        return replace(
            self,
            signal=ratio * part.signal,
            total=ratio * part.total,
            signal_variance=ratio**2 * part.signal_variance,
            total_variance=ratio**2 * part.total_variance,
            covariance=ratio**2 * part.covariance,
        )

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


@dataclass(frozen=True)
class Denoising:
    """1 − |p − s|² / |s|² over the measured frequencies: 1 is perfect, 0 as good as a blank."""

    tally: Tally

    @property
    def _gains(self) -> dict[str, Tensor]:
        t = self.tally
        return {
            "model": (2 * t.match - t.power).sum(1),
            "linear_filter": t.filtered_signal.sum(1).clamp(min=0),
            "raw": (2 * t.signal - t.total).sum(1),
        }

    def score(self, predictor: str = "model") -> float:
        """Over the informative shells."""
        gain = float(self._gains[predictor][self.tally.informative].sum())
        return gain / self.tally.shared if self.tally.shared else 0.0

    def against_the_filter(self, finest: float) -> float:
        """The model's gain over the linear filter's, up to `finest` cycles a voxel."""
        shells = self.tally.informative & (torch.tensor(self.tally.frequencies) <= finest)
        model, linear = (
            float(self._gains[one][shells].sum()) for one in ("model", "linear_filter")
        )
        return model / linear if linear > 0 else 0.0

    def curves(self) -> dict[str, list[float | None]]:
        signal = self.tally.signal.sum(1)
        return {name: self.tally.curve(gain / signal) for name, gain in self._gains.items()}


@dataclass(frozen=True)
class Filling:
    """The correlation of p with s, over a sector that was hidden from the model."""

    tally: Tally

    @property
    def shells(self) -> Tensor:
        """The informative shells, and finer ones if these hold signal together.

        That is the signal which a model fills worst, so leaving it out would flatter faint data.
        """
        return self.tally.informative | (self._finer & (self.tally.signal[self._finer].sum() > 0))

    @property
    def score(self) -> float:
        return self.score_over(self.shells)

    @property
    def error(self) -> float:
        """The standard error of the score, from the halves' noise and the choice of blocks."""
        t, shells = self.tally, self.shells
        if not t.shared:
            return 0.0
        of_signal = t.signal_variance[shells | self._finer].sum().sqrt() / t.signal[shells].sum()
        of_match = self._share(t.match_variance[shells].sum().sqrt(), shells)
        return math.hypot(of_match, self.score * float(of_signal) / 2)

    def score_over(self, shells: Tensor) -> float:
        return self._share(self.tally.match[shells].sum(), shells)

    @property
    def _finer(self) -> Tensor:
        clear = self.tally.informative
        place, last = torch.arange(len(clear)), clear.cumsum(0).argmax()
        return (place > last) & (place + 2 <= _FAINT_REACH * (last + 2)) & clear.any()

    def _share(self, match: Tensor, shells: Tensor) -> float:
        t = self.tally
        norm = math.sqrt(float(t.power.sum() * t.signal[shells].sum().clamp(min=0)))
        return max(-1.0, min(float(match) / norm, 1.0)) if norm else 0.0

    def curve(self) -> list[float | None]:
        t = self.tally
        norm = (t.power.sum(1) * t.signal.sum(1)).clamp(min=1e-60).sqrt()
        return t.curve((t.match.sum(1) / norm).clamp(-1, 1))

    @property
    def limit(self) -> float | None:
        """The frequency at which the first run of agreeing shells ends, in cycles a voxel."""
        t, curve, limit = self.tally, self.curve(), None
        agreeing = torch.tensor([(value or 0) >= AGREEING for value in curve])
        if not t.match[agreeing].sum() > SIGNIFICANT * t.match_variance[agreeing].sum().sqrt():
            return None
        for shell, (frequency, value) in enumerate(zip(t.frequencies, curve, strict=True)):
            if agreeing[shell]:
                limit = frequency
            elif limit:
                last = curve[shell - 1]
                assert last is not None
                share = 0.0 if value is None else (last - AGREEING) / (last - value)
                return limit + share * (t.frequencies[1] - t.frequencies[0])
        return limit


def measure_denoising(model: Model, sample: Blocks, mix: float | None = None) -> Denoising:
    recipe, shells = recipe_for(model.card), shell_count(sample.voxel_size)
    mix, tallies = mix or recipe.test_mix, []
    for block in sample.blocks:
        halves = block.to(model.device)
        shown = torch.cat([recipe.shown(one[None], sample.wedge) for one in _mixed(halves, mix)])
        predictions = _as_recorded(answers(model, shown), sample.ctf)
        tallies.append(
            Tally.of(predictions, halves, mix, sample.comparable(halves).float(), shells)
        )
    return Denoising(sum(tallies[1:], tallies[0]))


def measure_filling(model: Model, sample: Blocks) -> Filling:
    """Turn each half, cut the wedge out of it anew, and let the model put that sector back."""
    assert sample.wedge is not None
    mix, shells, tallies = recipe_for(model.card).test_mix, shell_count(sample.voxel_size), []
    parts, counts = [], torch.zeros(2, shells - 1, 1)
    for block in sample.blocks:
        for plane, rotation in _TURNS:
            halves = block.to(model.device)
            tilts = halves.new_tensor(sample.wedge.limits)
            kept = wedge_mask(tilts, halves.shape, halves.new_tensor(rotation).T)
            shown = filtered(_mixed(halves, mix), kept).rot90(1, plane)
            predictions = _as_recorded(answers(model, shown).rot90(-1, plane), sample.ctf)
            hidden = ((sample.wedge.mask(halves.shape, halves.device) == 1) & (kept == 0)).float()
            tallies.append(Tally.of(predictions, halves, mix, hidden, shells))
            if sample.reach < math.inf:
                near = hidden * sample.comparable(halves)
                parts.append(Tally.of(predictions, halves, mix, near, shells))
                counts += torch.stack([_counts(one, halves, shells) for one in (hidden, near)])
    tally = sum(tallies[1:], tallies[0])
    if parts:
        tally = tally.with_signal_of(sum(parts[1:], parts[0]), counts[0] / counts[1].clamp(min=1))
    return Filling(tally)


@torch.no_grad()
def answers(model: Model, volumes: Tensor) -> Tensor:
    """One volume at a time, to bound the memory."""
    heartbeat.beat()
    return torch.cat([model.on_any_size(volume[None]) for volume in volumes])


def _mixed(halves: Tensor, mix: float) -> Tensor:
    """m + x d and m − x d."""
    return (1 + mix) / 2 * halves + (1 - mix) / 2 * halves.flip(0)


def _as_recorded(volumes: Tensor, ctf: Ctf | None) -> Tensor:
    if ctf is None:
        return volumes
    return filtered(volumes, ctf.remainder(radii(volumes.shape, volumes.device)))


def _counts(region: Tensor, block: Tensor, shells: int) -> Tensor:
    """How many coefficients each shell of a `Tally` has in the region."""
    weights = (region * multiplicity(block.shape[-1], block.device)).flatten().cpu()
    shell = _cells(block.shape[1:], shells) // _CONES
    return torch.bincount(shell, weights, shells + 1)[1:shells, None]


def _cells(shape: Sequence[int], shells: int) -> Tensor:
    radius = radii(shape)
    along_y = frequencies(tuple(shape))[..., 1].abs() / radius.clamp(min=1e-9)
    shell = (radius * 2 * shells).long().clamp(max=shells)
    return (shell * _CONES + (along_y * _CONES).long().clamp(max=_CONES - 1)).flatten()
