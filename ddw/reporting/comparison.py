"""Whether a fit stopped too early or too late, from its other checkpoints on the same blocks.

The logged losses cannot tell: they are mostly noise that no model removes, and each wedge update
changes their targets.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from statistics import fmean

from ddw.checkpoints.checkpoint import Checkpoint
from ddw.checkpoints.versions import epochs_behind, loss_of
from ddw.errors import InputError
from ddw.inference.evidence import Blocks, measure_denoising, measure_filling
from ddw.models.model import Model
from ddw.reporting.fit import Fitted, load


@dataclass(frozen=True)
class OtherCheckpoint:
    """Another checkpoint of the fit. The one that `sets_trend` is the last, or from halfway."""

    location: str
    checkpoint: Checkpoint
    sets_trend: bool


@dataclass(frozen=True)
class Scores:
    denoising: float
    filling: float
    filling_error: float = 0.0

    @classmethod
    def of(cls, model: Model, sample: Blocks) -> "Scores | None":
        """None if the blocks hold no signal."""
        denoising = measure_denoising(model, sample)
        if not denoising.tally.shared:
            return None
        filling = measure_filling(model, sample)
        return cls(denoising.score(), filling.score, filling.error)

    @property
    def overall(self) -> float:
        """The mean of the signal's shares that are recovered outside and inside the wedge."""
        return (self.denoising + max(self.filling, 0) ** 2) / 2

    @property
    def overall_error(self) -> float:
        """The part of the standard error of `overall` that comes from the wedge score."""
        return max(self.filling, 0) * self.filling_error


@dataclass(frozen=True)
class CheckpointScores:
    """How a checkpoint does on blocks from anywhere, and on those that the fit never saw."""

    location: str
    step: int
    anywhere: Scores | None
    unseen: Scores | None


def find_other_checkpoints(fitted: Fitted) -> list[OtherCheckpoint]:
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
    others = []
    for epoch in sorted(filter(None, wanted)):
        with suppress(InputError):
            if files[epoch].retrieve():
                others.append(
                    OtherCheckpoint(str(files[epoch]), load(files[epoch].local), epoch == trend)
                )
    return [other for other in others if other.checkpoint.step not in (0, own.step)]


def pooled(tomograms: Sequence[Sequence[CheckpointScores]]) -> list[CheckpointScores]:
    """Each checkpoint's mean over the tomograms on which all were tested."""
    return [
        CheckpointScores(
            same[0].location,
            same[0].step,
            _mean([scored.anywhere for scored in same]),
            _mean([scored.unseen for scored in same]),
        )
        for same in zip(*filter(None, tomograms), strict=True)
    ]


def _mean(scores: Sequence[Scores | None]) -> Scores | None:
    known = [score for score in scores if score]
    if not known:
        return None
    return Scores(
        fmean(s.denoising for s in known),
        fmean(s.filling for s in known),
        math.hypot(*(s.filling_error for s in known)) / len(known),
    )
