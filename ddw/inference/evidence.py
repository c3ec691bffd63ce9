"""Testing a model against the half that it was not shown.

The halves a and b hold one signal s and independent noise. So for any p made from a alone,
<p, b> estimates <p, s>, and <a, b> estimates <s, s>: p is compared with a truth that nobody has.

With m the halves' mean and d half their difference, a = m + x d and b = m − d / x are such a pair
for any mix x. At 1 they are the halves themselves; at a small x, a is nearly their mean.

Halves that are split by tilt hold one signal only near the tilt axis, so they are compared there.
A sector that was hidden from the model has noise of its own, so all of it counts for any halves.

At real dose <a, b> is far noisier than <p, b>. It does not depend on the model, so the wedge score
steadies it with the spectrum of the whole tomogram.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from ddw import heartbeat
from ddw.inference.tally import SIGNIFICANT, Tally, expectation, mixed, shell_count
from ddw.models.model import Model
from ddw.physics.ctf import Ctf
from ddw.physics.fourier import filtered, radii
from ddw.physics.halves import split_by_tilt
from ddw.physics.signal import SHARED_REACH, Signal, measure_halves
from ddw.physics.wedge import Wedge

AGREEING = 0.5  # the usual limit for a shell correlation against a noise-free reference

_USUAL_REACH = 0.1  # cycles a voxel, for halves whose signal is too faint to show their own
_OWN_SPREAD = 0.3  # by which the signal in a cell of a few blocks departs from their tomogram's
# Quarter turns about the beam and about X, as (plane of `rot90`, R of `Wedge.mask`). A turn about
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
    signal: Signal | None = None  # of the tomogram; None: it is read from these blocks

    def comparable(self, block: Tensor) -> Tensor:
        """True at the frequencies at which both halves have measured the signal."""
        wedge = self.wedge or Wedge(-90, 90)
        near = wedge.axis_distance(block.shape, block.device) <= self.reach
        return near & (wedge.mask(block.shape, block.device) == 1) if self.wedge else near


def signal_of(blocks: Sequence[Tensor], wedge: Wedge) -> Signal:
    """From a cube in each (2, z, y, x) block."""
    edge = min(min(block.shape[1:]) for block in blocks)
    cubes = (block[:, :edge, :edge, :edge] for block in blocks)
    measures = torch.stack([measure_halves(cube, wedge).cpu().double() for cube in cubes])
    return Signal.of(measures.mean(0), len(measures), wedge)


def shared_reach(blocks: Sequence[Tensor], wedge: Wedge) -> float:
    """As in `Signal`, from cubic (2, z, y, x) blocks of one size."""
    if not split_by_tilt(blocks):
        return math.inf
    reach = signal_of(blocks, wedge).shared_reach
    return reach if reach < math.inf else _USUAL_REACH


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

    tally: Tally  # the halves' own sums are from where they can be compared
    signal: Tensor  # <s, s> over the whole sector, by shell
    signal_error: float  # as a share of its sum

    @classmethod
    def of(cls, tally: Tally, expected: Tensor, compared: Tensor, variance: Tensor) -> Self:
        """From the `expectation` of the sector's signal, and of its compared part.

        The blocks set the level. Each cell then departs from it as far as its noise allows.
        The tally's own variances would favour the cells that read low.
        """
        level, variance = torch.ones(()), variance + 1e-60
        for _ in range(3):
            spread = (_OWN_SPREAD * level * compared) ** 2
            weights = compared / (variance + spread)
            level = ((weights * tally.signal).sum() / (weights * compared).sum()).clamp(min=0)
        own = spread / (variance + spread) * (tally.signal - level * compared)
        signal = (level * expected + own).sum(1).nan_to_num().clamp(min=0)
        errors = variance.sum(1).sqrt() * expected.sum(1) / compared.sum(1).clamp(min=1e-30)
        error = errors.minimum(signal).norm() / signal.sum().clamp(min=1e-30)
        return cls(tally, signal, float(error))

    @property
    def score(self) -> float:
        return self._share(self.tally.match.sum())

    @property
    def error(self) -> float:
        """The standard error of the score in these blocks. Other places can differ by more."""
        return math.hypot(self._share(self.tally.match_error), self.score * self.signal_error / 2)

    def _share(self, match: Tensor) -> float:
        norm = math.sqrt(float(self.tally.power.sum() * self.signal.sum()))
        return max(-1.0, min(float(match) / norm, 1.0)) if norm and self.tally.shared else 0.0

    def curve(self) -> list[float | None]:
        t = self.tally
        norm = (t.power.sum(1) * self.signal).clamp(min=1e-60).sqrt()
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
    shells = shell_count(sample.voxel_size)
    mix, tallies = mix or model.test_mix, []
    for block in sample.blocks:
        halves = block.to(model.device)
        shown = torch.cat([model.shown(one[None], sample.wedge) for one in mixed(halves, mix)])
        predictions = _as_recorded(answers(model, shown), sample.ctf)
        tallies.append(
            Tally.of(predictions, halves, mix, sample.comparable(halves).float(), shells)
        )
    return Denoising(sum(tallies[1:], tallies[0]))


def measure_filling(model: Model, sample: Blocks) -> Filling:
    """Turn each half, cut the wedge out of it anew, and let the model put that sector back."""
    assert sample.wedge is not None
    mix, shells = model.test_mix, shell_count(sample.voxel_size)
    signal = sample.signal or signal_of(sample.blocks, sample.wedge)
    # Up to their `reach` the halves share most of the signal, which would set its level too low.
    near_axis = replace(sample, reach=SHARED_REACH) if sample.reach < math.inf else None
    tallies, expected = [], []
    for block in sample.blocks:
        for plane, rotation in _TURNS:
            halves = block.to(model.device)
            kept = sample.wedge.mask(halves.shape, rotation=halves.new_tensor(rotation).T)
            shown = filtered(mixed(halves, mix), kept).rot90(1, plane)
            predictions = _as_recorded(answers(model, shown).rot90(-1, plane), sample.ctf)
            hidden = ((sample.wedge.mask(halves.shape, halves.device) == 1) & (kept == 0)).float()
            tally = Tally.of(predictions, halves, mix, hidden, shells)
            whole = part = expectation(signal, hidden, halves.shape[1:], shells)
            if near_axis:
                near = hidden * near_axis.comparable(halves)
                tally = tally.with_halves_of(Tally.of(predictions, halves, mix, near, shells))
                part = expectation(signal, near, halves.shape[1:], shells)
            tallies.append(tally)
            expected.append(torch.cat([whole[:1], part]))
    return Filling.of(sum(tallies[1:], tallies[0]), *torch.stack(expected).sum(0))


@torch.no_grad()
def answers(model: Model, volumes: Tensor) -> Tensor:
    """One volume at a time, to bound the memory."""
    heartbeat.beat()
    return torch.cat([model.on_any_size(volume[None]) for volume in volumes])


def _as_recorded(volumes: Tensor, ctf: Ctf | None) -> Tensor:
    if ctf is None:
        return volumes
    return filtered(volumes, ctf.remainder(radii(volumes.shape, volumes.device)))
