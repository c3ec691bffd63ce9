"""From scores to the verdict, without a fit."""

from types import SimpleNamespace

import pytest

from ddw.reporting.assessment import Assessment
from ddw.reporting.verdict import judge, judge_all


def evidence(support, error=0.03, recovered=0.15, noise_kept=0.05):
    return SimpleNamespace(support=support, error=error, recovered=recovered, noise_kept=noise_kept)


def tomogram(denoising=0.9, wedge=0.8, error=0.03, **more):
    given = {"unseen": True, "fitted_on": True} | more
    return Assessment(evidence(denoising), evidence(wedge, error), **given)


def fit(samples=3000, own=True, finished=True):
    return SimpleNamespace(
        version=own or None, finished=finished, samples=samples, is_general=False
    )


NOISE = Assessment(only_noise=True)


@pytest.mark.parametrize(
    ("denoising", "wedge", "error", "kind"),
    [
        (0.5, 0.5, 0.03, "fine"),
        (2.6, 0.9, 0.03, "fine"),
        (0.9, 0.49, 0.03, "denoising_only"),
        (0.9, 0.43, 0.03, "unsupported"),
        (0.9, 0.9, 0.5, "denoising_only"),
        (0.49, 0.9, 0.03, "unsupported"),
        (-1, -1, 0.03, "unsupported"),
    ],
)
def test_the_data_must_clearly_confirm_half_of_what_is_shown(denoising, wedge, error, kind):
    assert judge(tomogram(denoising, wedge, error), fit()).kind == kind


def test_a_result_that_is_nearly_blank_is_unsupported():
    """So is what a model gives that was fitted on noise."""
    verdict = judge(Assessment(evidence(10, recovered=0.02), evidence(1), unseen=True), fit())
    assert verdict.kind == "unsupported"
    assert verdict.reason.startswith("The result keeps 2% of the signal, so it shows nothing.")


@pytest.mark.parametrize(
    ("wedge", "kind"), [(evidence(0, 2), "unsupported"), (evidence(1), "fine")]
)
def test_a_clean_input_that_is_only_passed_on_is_unsupported(wedge, kind):
    """So is what an untrained model gives."""
    found = Assessment(evidence(0.9, recovered=0.9, noise_kept=1), wedge, unseen=True)
    assert judge(found, fit()).kind == kind


@pytest.mark.parametrize(("kept", "kind"), [(0.8, "denoising_only"), (0.15, "fine")])
def test_a_wedge_that_stays_nearly_empty_is_not_confirmed(kept, kind):
    """A fit of one step leaves it so. In a thick cell, little is kept anywhere."""
    found = Assessment(evidence(1, recovered=kept), evidence(1, recovered=0.015), unseen=True)
    assert judge(found, fit()).kind == kind


def test_what_falls_short_is_said_first():
    """The table has room for only the first words."""
    assert judge(tomogram(wedge=0.2), fit()).reason.split(". ")[0].endswith("take it as a guess")
    assert judge(tomogram(0.2, 0.2), fit()).reason.split(". ")[0].endswith("noisy or false")


def test_a_wedge_that_was_left_empty_is_not_judged():
    verdict = judge(tomogram(wedge=0), fit(), fills_wedge=False)
    assert (verdict.kind, "wedge" in verdict.reason) == ("fine", False)


def test_signal_that_is_left_out_is_said_apart_and_brings_no_advice():
    assert judge(tomogram(), fit()).reason == (
        "On average, unseen data confirms 90% of what the denoising shows; the result keeps 15% of "
        "the signal, and leaves the rest out with the noise. On average, unseen data confirms 80% "
        "of what is filled into the wedge; 15% of the missing signal comes back."
    )


@pytest.mark.parametrize(
    ("found", "fitted", "advice"),
    [
        (tomogram(), fit(1999), "Raise --time-limit or --num-epochs."),
        (tomogram(), fit(None), "comes back."),
        (tomogram(), fit(10, own=False), "comes back."),
        (tomogram(), fit(finished=False), "or resume it."),
        (tomogram(wedge=0.2), fit(), "--no-fill-wedge leaves the wedge empty."),
        (tomogram(0.2), fit(), "Fit on more tomograms."),
        (tomogram(0.2, fitted_on=False), fit(), "keeps what it learned."),
        (tomogram(0.2), fit(own=False), "keeps what it learned."),
    ],
)
def test_advice_comes_only_where_it_helps(found, fitted, advice):
    assert judge(found, fitted).reason.endswith(advice)


@pytest.mark.parametrize("fitted", [fit(), fit(2), fit(finished=False), fit(own=False)])
def test_noise_is_unsupported_however_the_fit_went(fitted):
    verdict = judge(NOISE, fitted)
    assert (verdict.kind, verdict.checked) == ("unsupported", True)
    assert verdict.reason.startswith("The halves share no signal")


def test_a_wedge_that_fails_can_be_left_empty_whoever_made_the_model():
    assert "--no-fill-wedge" in judge(tomogram(wedge=0.2), fit(own=False)).reason


def test_data_that_the_fit_may_have_seen_is_no_check():
    verdict = judge(tomogram(unseen=False), fit())
    assert (verdict.kind, verdict.checked) == ("fine", False)
    assert "unseen" not in verdict.reason
    assert verdict.headline.endswith("(not checked on unseen data)")


def test_a_project_gets_the_verdict_of_its_worst_tomogram():
    whole = Assessment(why_not="it has no halves")
    found = {"a": tomogram(), "whole": whole, "b": tomogram(error=1), "empty": NOISE}
    verdicts = {name: judge(one, fit()) for name, one in found.items()}
    assert sorted(verdicts, key=lambda name: verdicts[name].rank) == ["empty", "b", "whole", "a"]
    assert verdicts["whole"].headline == "Not checked against the data"
    assert (
        judge_all([*verdicts.items()]).headline
        == "Not supported by the data: 1 of 4 tomograms (empty)"
    )
