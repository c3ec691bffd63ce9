"""Whether a fit stopped too early or too late, from its other checkpoints on the same blocks.

The logged losses cannot tell: they are mostly noise that no model removes, and each wedge update
changes their targets.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from statistics import fmean

from ddw.errors import InputError
from ddw.inference.checkpoint import Checkpoint
from ddw.inference.model import Model
from ddw.inference.versions import epochs_behind, loss_of
from ddw.reporting.evidence import Sample, measure_denoising, measure_filling
from ddw.reporting.project import Fitted, load


@dataclass(frozen=True)
class Rival:
    """Another checkpoint of the fit. The one that `sets_trend` is the last, or from halfway."""

    location: str
    checkpoint: Checkpoint
    sets_trend: bool


@dataclass(frozen=True)
class Skill:
    denoising: float
    filling: float

    @classmethod
    def of(cls, model: Model, sample: Sample) -> "Skill | None":
        """None if the blocks hold no signal."""
        denoising = measure_denoising(model, sample)
        if not denoising.tally.shared:
            return None
        return cls(denoising.score(), measure_filling(model, sample).score)

    @property
    def overall(self) -> float:
        """The mean of the signal's shares that are recovered outside and inside the wedge."""
        return (self.denoising + max(self.filling, 0) ** 2) / 2


@dataclass(frozen=True)
class Standing:
    """How a checkpoint does on blocks from anywhere, and on those that the fit never saw."""

    location: str
    step: int
    anywhere: Skill | None
    unseen: Skill | None


def find_rivals(fitted: Fitted) -> list[Rival]:
    """At most four. A running fit may remove one at any time, so each is read at once."""
    own = fitted.checkpoint
    if fitted.version is None or not own.step:
        return []
    periodic, by_loss = (fitted.version.checkpoints(kind) for kind in ("epoch", "val_loss"))
    files = {epochs_behind(file): file for file in by_loss + periodic}
    earlier = sorted(epoch for epoch in files if epoch < own.epoch)
    halfway = min(earlier, key=lambda e: abs(math.log2(2 * e / own.epoch)), default=None)
    last = max(files, default=0)
    lowest = min(by_loss, key=loss_of, default=None)
    trend = last if last > own.epoch else halfway
    wanted = {trend, halfway, *earlier[:1]}
    if lowest and epochs_behind(lowest) in earlier:
        wanted.add(epochs_behind(lowest))
    rivals = []
    for epoch in sorted(filter(None, wanted)):
        with suppress(InputError):
            if files[epoch].retrieve():
                rivals.append(Rival(str(files[epoch]), load(files[epoch].local), epoch == trend))
    return [rival for rival in rivals if rival.checkpoint.step not in (0, own.step)]


def pooled(tomograms: Sequence[Sequence[Standing]]) -> list[Standing]:
    """Each checkpoint's mean over the tomograms on which all were tested."""
    return [
        Standing(
            same[0].location,
            same[0].step,
            _mean([standing.anywhere for standing in same]),
            _mean([standing.unseen for standing in same]),
        )
        for same in zip(*filter(None, tomograms), strict=True)
    ]


def _mean(skills: Sequence[Skill | None]) -> Skill | None:
    known = [skill for skill in skills if skill]
    if not known:
        return None
    return Skill(fmean(s.denoising for s in known), fmean(s.filling for s in known))
