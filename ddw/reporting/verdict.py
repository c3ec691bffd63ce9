"""The one rule: a test is passed if the data confirms at least half of what the model shows."""

from collections.abc import Sequence
from dataclasses import dataclass

from ddw.inference.evidence import Evidence
from ddw.reporting.assessment import Assessment
from ddw.reporting.fit import Fitted
from ddw.returns import VerdictKind

LEAST_SUPPORT = 0.5  # with less, a blank volume is nearer to the truth
_LEAST_KEPT = 0.05  # of the signal; a result that is nearly blank shows nothing to confirm
_MOST_NOISE = 0.8  # that a result may keep, unless its filled wedge is confirmed
_CLEAR = 2.0  # standard errors
_SHORT_FIT = 2000  # examples; with fewer, a fit from scratch is known to merge close layers
_NAMED = 3  # tomograms

_HEADLINES: dict[VerdictKind, str] = {  # the worst first
    "unsupported": "Not supported by the data",
    "denoising_only": "The denoising is supported by the data; the filled wedge is not confirmed",
    "fine": "Supported by the data",
}
_NO_SIGNAL = (
    "The halves share no signal where they were tested, so the result may be made up. Check the "
    "dose, the alignment of the tilt series, and that the files are halves of one tomogram."
)


@dataclass(frozen=True)
class Verdict:
    kind: VerdictKind
    headline: str
    reason: str
    checked: bool  # on data that the fit did not see

    @property
    def rank(self) -> tuple[bool, int]:
        """Sorts what the data speaks against first, and then what could not be checked."""
        return self.kind == "fine", list(_HEADLINES).index(self.kind) + 2 * (not self.checked)


def denoises(found: Assessment) -> bool:
    return found.denoising is not None and not _shortfall(found)


def fills(found: Assessment) -> bool:
    """Texture never comes back, so the wedge is set beside what the denoising keeps."""
    wedge, kept = found.filling, found.denoising.recovered if found.denoising else 1.0
    return wedge is not None and _is_confirmed(wedge) and wedge.recovered >= _LEAST_KEPT * kept


def judge(found: Assessment, fitted: Fitted, fills_wedge: bool = True) -> Verdict:
    """Of one tomogram. A wedge that neither passes nor clearly fails is left open."""
    if found.only_noise:
        return Verdict("unsupported", _HEADLINES["unsupported"], _NO_SIGNAL, checked=True)
    if found.denoising is None:
        return _not_checked(found.why_not)
    wedge, sentences = found.filling, [denoising_sentence(found)]
    kind: VerdictKind = "fine" if denoises(found) else "unsupported"
    if fills_wedge:
        # What falls short is said first.
        sentences.insert(kind != "fine" or fills(found), wedge_sentence(found))
        if wedge and wedge.support + _CLEAR * wedge.error < LEAST_SUPPORT:
            kind = "unsupported"
        elif kind == "fine" and not fills(found):
            kind = "denoising_only"
    sentences += _advice(kind, found, fitted)
    headline = _HEADLINES[kind]
    if not found.unseen and kind != "unsupported":
        headline += " (not checked on unseen data)"
    return Verdict(kind, headline, " ".join(sentences), found.unseen or kind == "unsupported")


def judge_all(verdicts: Sequence[tuple[str, Verdict]]) -> Verdict:
    """Of tomograms with their names: that of the worst."""
    if not verdicts:
        return _not_checked("nothing is refined yet")
    name, worst = min(verdicts, key=lambda named: named[1].rank)
    if len(verdicts) == 1:
        return worst
    same = [name for name, one in verdicts if one.headline == worst.headline]
    names = ", ".join(same[:_NAMED]) + ", …" * (len(same) > _NAMED)
    headline = f"{worst.headline}: {len(same)} of {len(verdicts)} tomograms ({names})"
    return Verdict(worst.kind, headline, f"{name}: {worst.reason}", worst.checked)


def denoising_sentence(found: Assessment) -> str:
    if not (test := found.denoising):
        return f"Denoising was not tested: {found.why_not}."
    return _shortfall(found) or (
        f"{_confirms(test, found)} of what the denoising shows; the result keeps "
        f"{_percent(test.recovered)} of the signal, and leaves the rest out with the noise."
    )


def wedge_sentence(found: Assessment) -> str:
    if not (test := found.filling):
        return f"The filled wedge was not tested: {found.why_not}."
    back = f"{_percent(test.recovered)} of the missing signal comes back"
    if _is_confirmed(test) and not fills(found):
        return f"The wedge stays nearly empty: {back}."
    ending = back if fills(found) else "take it as a guess"
    return f"{_confirms(test, found)} of what is filled into the wedge; {ending}."


def _is_confirmed(test: Evidence) -> bool:
    return test.support >= max(LEAST_SUPPORT, _CLEAR * test.error)


def _shortfall(found: Assessment) -> str | None:
    """Why the denoising fails. All that a blank result shows is true, and so is a clean input."""
    test = found.denoising
    assert test
    if not _is_confirmed(test):
        return f"{_confirms(test, found)} of what the result shows, so it is noisy or false."
    if test.recovered < _LEAST_KEPT:
        return f"The result keeps {_percent(test.recovered)} of the signal, so it shows nothing."
    if test.noise_kept > _MOST_NOISE and not fills(found):
        return "The result keeps nearly all of the noise, so it is no better than its input."
    return None


def _confirms(test: Evidence, found: Assessment) -> str:
    data = "On average, " + ("unseen data" if found.unseen else "data that the fit may have seen")
    if test.support < _CLEAR * test.error:
        return f"{data} does not clearly confirm any"
    return f"{data} confirms " + ("all" if test.support >= 1 else _percent(test.support))


def _percent(share: float) -> str:
    return f"{int(100 * share + 1e-9)}%" if share >= 0.01 else "under 1%"


def _not_checked(why: str) -> Verdict:
    reason = f"Nothing could be measured: {why}."
    return Verdict("unsupported", "Not checked against the data", reason, checked=False)


def _advice(kind: VerdictKind, found: Assessment, fitted: Fitted) -> list[str]:
    """Only what is known to help. Past a short fit, more steps change little."""
    own = fitted.version is not None
    if own and not fitted.finished:
        return ["The fit has not ended. Let it run on, or resume it."]
    if own and fitted.samples is not None and fitted.samples < _SHORT_FIT:
        return [
            f"The fit saw {fitted.samples:,} examples; with under {_SHORT_FIT:,}, two close layers "
            "of a membrane can be merged into one. Raise --time-limit or --num-epochs."
        ]
    if kind == "fine" or (kind == "denoising_only" and found.filling is None):
        return []
    advice = ["--no-fill-wedge leaves the wedge empty."] if denoises(found) else []
    if fitted.is_general:
        return [*advice, "A model that is fitted on this data may do better: leave out --no-fit."]
    if not (own and found.fitted_on is not False):
        return [*advice, "Fit on this tomogram too; --init-from the model keeps what it learned."]
    return advice or ["The model may know its subtomograms by heart. Fit on more tomograms."]
