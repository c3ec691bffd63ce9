"""From the measurements to plain words."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from ddw.models.registry import MODELS
from ddw.reporting.assessment import COARSE_ANGSTROM, Assessment
from ddw.reporting.comparison import CheckpointScores
from ddw.reporting.fit import Fitted
from ddw.returns import VerdictKind

HEADLINES: dict[VerdictKind, str] = {
    "fit_longer": "Fit longer",
    "overfitted": "Overfitted",
    "unsupported": "Not supported by the data",
    "fine": "Fine",
}

_NOTICEABLE = 0.05  # a difference in a score; neighbouring checkpoints differ by less
_STILL_RISING = 0.15  # the share of a score that was gained in the last doubling of the steps
_LEARNED_BY_HEART = 3 * _NOTICEABLE  # between different places, whose specimens differ too
_FEW_EPOCHS = 10
_NAMED = 3  # tomograms
_NO_SIGNAL = (
    "The halves share no signal, so whatever the result shows was made up. Check the alignment of "
    "the tilt series, and that the files are halves of one tomogram."
)
_SMOOTHED = (
    f"It is about as good as the filter down to {COARSE_ANGSTROM:g} Å, so use the larger "
    "features. Finer signal went with the noise, as is usual in a thick cell; --strength 0.8 "
    "mixes some back."
)
_OWN_FIT = "Fit on this tomogram too; --init-from the model keeps what it learned."
_LONGER = "Raise --time-limit or --num-epochs; --init-from its checkpoint keeps what it learned."


@dataclass(frozen=True)
class Verdict:
    kind: VerdictKind
    reason: str
    better_checkpoint: str | None = None
    checked: bool = True  # False: there was nothing to measure

    @property
    def headline(self) -> str:
        return HEADLINES[self.kind] if self.checked else "Not checked against the data"


def doubt(found: Assessment) -> str | None:
    """What speaks against a tomogram's restoration, and its likely cause."""
    denoising, filling = found.judged, found.filling
    if not (filling or denoising):
        return f"Nothing was measured: {found.why_no_filling}."
    if not any(test and test.tally.shared for test in (denoising, filling)):
        return _NO_SIGNAL
    if denoising and found.loses_to_a_filter:
        return (
            f"The model recovers {max(denoising.score(), 0):.0%} of the signal, and a linear "
            f"filter {denoising.score('linear_filter'):.0%}. "
            f"{found.likely_cause or _SMOOTHED * found.coarse_holds}"
        ).strip()
    if filling and found.fills_poorly:
        return (
            f"The filled wedge hardly agrees with the data (score {filling.score:.2f}), so do not "
            f"rely on what was filled in. {found.likely_cause}"
        ).strip()
    return None


def judge(
    fitted: Fitted, tomograms: Mapping[str, Assessment], compared: Sequence[CheckpointScores]
) -> Verdict:
    """`tomograms` are by name. `compared` has the model's scores and the others', or is empty."""
    measured = {name: one for name, one in tomograms.items() if one.filling or one.judged}
    doubts = {name: text for name, one in tomograms.items() if (text := doubt(one))}
    failed = [name for name in measured if name in doubts]
    losing = [name for name in failed if measured[name].loses_to_a_filter]
    failing = 2 * len(failed) > len(measured) or bool(losing)
    worst = min(losing or failed, key=lambda name: _is_near(measured[name]), default=None)
    fault = f"{worst}: {doubts[worst]} " if worst else ""
    if 2 * len(empty := [name for name in failed if doubts[name] == _NO_SIGNAL]) > len(measured):
        return Verdict("unsupported", f"{empty[0]}: {_NO_SIGNAL}")
    if not fitted.checkpoint.step:
        return Verdict("unsupported", "The model has not been fitted for a single step.")
    # Subtomograms that were seen only a few times cannot have been learned by heart.
    if fitted.checkpoint.epoch > _FEW_EPOCHS and (
        verdict := _overfitted(list(tomograms.values()), compared)
    ):
        return verdict
    if failing and worst and measured[worst].likely_cause:
        return Verdict("unsupported", fault.strip())
    if verdict := _cut_short(fitted, compared, bool(measured), failing):
        return replace(verdict, reason=fault + verdict.reason)
    if not measured:
        why = next((one.why_no_filling for one in tomograms.values()), "nothing is refined yet")
        return Verdict("unsupported", f"Nothing could be measured: {why}.", checked=False)
    if failing:
        assert worst is not None
        kind: VerdictKind = "fit_longer" if _is_near(measured[worst]) else "unsupported"
        advice = _LONGER if fitted.version and measured[worst].fitted_on is not False else _OWN_FIT
        return Verdict(kind, fault + advice)
    reason = "The model predicts data that was hidden from it, at least as well as a linear filter."
    if doubts:
        names = ", ".join(list(doubts)[:_NAMED]) + ", …" * (len(doubts) > _NAMED)
        first = next(iter(doubts.values()))
        reason += (
            f" But {len(doubts)} of the {len(tomograms)} tomograms are doubtful: {names}. {first}"
        )
    if fitted.version and not (compared and compared[0].unseen):
        reason += " Overfitting was not checked, for want of unseen data or earlier checkpoints."
    return Verdict("fine", reason + _unresolved(fitted))


def _unresolved(fitted: Fitted) -> str:
    """A caution for a short fit, whose scores can be good all the same."""
    checkpoint = fitted.checkpoint
    needed = MODELS[checkpoint.card.recipe].resolving_samples
    if not checkpoint.fit or checkpoint.fit.state.samples >= needed:
        return ""
    if not fitted.version or fitted.had_a_start:
        return ""
    return (
        f" The fit saw {checkpoint.fit.state.samples:,} examples; with under {needed:,}, two close "
        "layers of a membrane can be merged into one."
    )


def _is_near(found: Assessment) -> bool:
    """Whether it misses by so little that more fitting can be expected to mend it."""
    test = found.judged
    if found.coarse_holds:
        return True
    if found.loses_to_a_filter and found.fills_poorly:
        return False
    return bool(test and test.score() > test.score("linear_filter") / 2)


def _overfitted(
    tomograms: Sequence[Assessment], compared: Sequence[CheckpointScores]
) -> Verdict | None:
    """Either the fit got worse on unseen data, or it does far better on the little it saw."""
    if not compared or (own := compared[0].unseen) is None:
        return None
    earlier = [(s.unseen.overall, s) for s in compared if s.unseen and s.step <= compared[0].step]
    score, best = max(earlier, key=lambda entry: entry[0])
    seen = [
        found.on_fitting_subtomos for found in tomograms if found.on_fitting_subtomos is not None
    ]
    elsewhere = max(score.filling for score in (own, compared[0].anywhere) if score)
    # On little unseen data, the best of several checkpoints is often the best by chance.
    if score > 0 and score - own.overall >= _NOTICEABLE + own.overall_error:
        reason = (
            f"On data that the fit never saw, it did better at step {best.step} (score "
            f"{score:.2f}) than at step {compared[0].step} ({own.overall:.2f})."
        )
    elif seen and fmean(seen) - elsewhere >= _LEARNED_BY_HEART:
        reason = (
            f"The model knows its few subtomograms by heart: its wedge score is {fmean(seen):.2f} "
            f"on them, and {elsewhere:.2f} elsewhere."
        )
    else:
        return None
    advice = f"Fit on more subtomograms. Until then, the best checkpoint is {best.location}"
    return Verdict("overfitted", f"{reason} {advice}", best.location)


def _cut_short(
    fitted: Fitted, compared: Sequence[CheckpointScores], measured: bool, failing: bool
) -> Verdict | None:
    checkpoint = fitted.checkpoint
    if fitted.version is None:
        return None
    if not fitted.finished:
        reason = f"The fit has not ended (step {checkpoint.step}). Let it run on, or resume it."
        return Verdict("fit_longer", reason)
    trend = sorted((s for s in compared if s.anywhere), key=lambda scored: scored.step)
    brief = checkpoint.epoch <= _FEW_EPOCHS
    if len(trend) == 2 and (rising := _rising(trend, 0.0 if brief else _STILL_RISING, failing)):
        if trend[1] is compared[0]:
            return Verdict("fit_longer", f"{rising} {_LONGER}")
        return Verdict("fit_longer", f"{rising} Refine with {trend[1].location}", trend[1].location)
    if measured and brief and (failing or len(trend) < 2):
        reason = f"The fit ended after {checkpoint.step} steps, too soon to level off. {_LONGER}"
        return Verdict("fit_longer", reason)
    return None


def _rising(trend: Sequence[CheckpointScores], share: float, failing: bool) -> str | None:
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
