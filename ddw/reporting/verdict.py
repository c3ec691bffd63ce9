"""From the measurements to plain words."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

from ddw.reporting.assessment import Assessment
from ddw.reporting.course import Standing
from ddw.reporting.evidence import AGREEING
from ddw.reporting.project import Fitted

Kind = Literal["fit_longer", "overfitted", "unsupported", "fine"]

HEADLINES: dict[Kind, str] = {
    "fit_longer": "Fit longer",
    "overfitted": "Overfitted",
    "unsupported": "Not supported by the data",
    "fine": "Fine",
}

_NOTICEABLE = 0.05  # a difference in a score; neighbouring checkpoints differ by less
_STILL_RISING = 0.15  # the share of a score that was gained in the last doubling of the steps
_LEARNED_BY_HEART = 3 * _NOTICEABLE  # between different places, whose specimens differ too
_FEW_EPOCHS = 10
_NO_SIGNAL = "The halves share no signal, so whatever the result shows was made up."
_LONGER = "Raise --time-limit or --num-epochs; --init-from its checkpoint keeps what it learned."


@dataclass(frozen=True)
class Verdict:
    kind: Kind
    reason: str
    better_checkpoint: str | None = None
    checked: bool = True  # False: there was nothing to measure

    @property
    def headline(self) -> str:
        return HEADLINES[self.kind] if self.checked else "Not checked against the data"


def doubt(found: Assessment) -> str | None:
    """What speaks against a tomogram's restoration."""
    denoising, filling = next(iter(found.denoising.values()), None), found.filling
    if (widest := filling or denoising) is None:
        return f"Nothing was measured: {found.why_no_filling}."
    if not widest.tally.shared:
        return _NO_SIGNAL
    if denoising and denoising.score() < denoising.score("linear_filter") / 2:
        return "The model recovers less than half of the signal that a linear filter does."
    if filling and filling.limit is None:
        return (
            f"In no shell does the filled wedge reach a correlation of {AGREEING} with the data, "
            "so do not rely on what was filled in."
        )
    return None


def judge(fitted: Fitted, tomograms: Sequence[Assessment], course: Sequence[Standing]) -> Verdict:
    """`course` is the model's own standing and then its rivals', or empty."""
    doubts = [doubt(found) for found in tomograms if found.filling or found.denoising]
    raised = [text for text in doubts if text]
    failing = max(raised, key=raised.count) if 2 * len(raised) > len(doubts) else None
    if failing == _NO_SIGNAL:
        return Verdict("unsupported", _NO_SIGNAL)
    if not fitted.checkpoint.step:
        return Verdict("unsupported", "The model has not been fitted for a single step.")
    # Cubes that were seen only a few times cannot have been learned by heart.
    if fitted.checkpoint.epoch > _FEW_EPOCHS and (verdict := _overfitted(tomograms, course)):
        return verdict
    if verdict := _cut_short(fitted, course, bool(doubts), bool(failing)):
        return verdict
    if not doubts:
        why = tomograms[0].why_no_filling if tomograms else "no tomogram has been refined yet"
        return Verdict("unsupported", f"Nothing could be measured: {why}.", checked=False)
    if failing:
        return Verdict("unsupported", failing)
    reason = "The model predicts data that was hidden from it."
    if others := len(tomograms) - len(doubts) + len(raised):
        reason += f" But {others} of the {len(tomograms)} tomograms are doubtful."
    if fitted.version and not (course and course[0].unseen):
        reason += " Overfitting was not checked, for want of unseen data or earlier checkpoints."
    return Verdict("fine", reason)


def _overfitted(tomograms: Sequence[Assessment], course: Sequence[Standing]) -> Verdict | None:
    """Either the fit got worse on unseen data, or it does far better on its own few cubes."""
    if not course or (own := course[0].unseen) is None:
        return None
    earlier = [(s.unseen.overall, s) for s in course if s.unseen and s.step <= course[0].step]
    score, best = max(earlier, key=lambda entry: entry[0])
    seen = [found.on_fitting_cubes for found in tomograms if found.on_fitting_cubes is not None]
    elsewhere = max(skill.filling for skill in (own, course[0].anywhere) if skill)
    if score > 0 and score - own.overall >= _NOTICEABLE:
        reason = (
            f"On data that the fit never saw, it did better at step {best.step} (score "
            f"{score:.2f}) than at step {course[0].step} ({own.overall:.2f})."
        )
    elif seen and fmean(seen) - elsewhere >= _LEARNED_BY_HEART:
        reason = (
            f"The model has learned its few cubes by heart: its wedge score is {fmean(seen):.2f} "
            f"on them, and {elsewhere:.2f} elsewhere."
        )
    else:
        return None
    advice = f"Fit on more cubes. Until then, the best checkpoint is {best.location}"
    return Verdict("overfitted", f"{reason} {advice}", best.location)


def _cut_short(
    fitted: Fitted, course: Sequence[Standing], measured: bool, failing: bool
) -> Verdict | None:
    checkpoint = fitted.checkpoint
    if fitted.version is None:
        return None
    if not fitted.finished:
        reason = f"The fit has not ended (step {checkpoint.step}). Let it run on, or resume it."
        return Verdict("fit_longer", reason)
    trend = sorted((s for s in course if s.anywhere), key=lambda standing: standing.step)
    brief = checkpoint.epoch <= _FEW_EPOCHS
    if len(trend) == 2 and (rising := _rising(trend, 0.0 if brief else _STILL_RISING, failing)):
        if trend[1] is course[0]:
            return Verdict("fit_longer", f"{rising} {_LONGER}")
        return Verdict("fit_longer", f"{rising} Refine with {trend[1].location}", trend[1].location)
    if measured and brief and (failing or len(trend) < 2):
        reason = f"The fit ended after {checkpoint.step} steps, too soon to level off. {_LONGER}"
        return Verdict("fit_longer", reason)
    return None


def _rising(trend: Sequence[Standing], share: float, failing: bool) -> str | None:
    """Denoising is learned long before filling, so it only counts while the model still fails."""
    first, second = trend
    assert first.anywhere and second.anywhere
    scores = {"wedge": (first.anywhere.filling, second.anywhere.filling)}
    if failing:
        scores["denoising"] = first.anywhere.denoising, second.anywhere.denoising
    doublings = min(math.log2(second.step / first.step), 1.0)
    for name, (before, after) in scores.items():
        if after - before > max(_NOTICEABLE, share * abs(after) * doublings):
            return (
                f"The {name} score was still rising: {before:.2f} at step {first.step}, "
                f"{after:.2f} at step {second.step}."
            )
    return None
