"""From scores to the verdict, without a fit."""

from types import SimpleNamespace

import pytest

from ddw.reporting.assessment import Assessment
from ddw.reporting.comparison import CheckpointScores, Scores, pooled
from ddw.reporting.verdict import judge


def tomogram(model=0.4, linear=0.3, wedge=0.3, signal=1.0, **more):
    tally, scores = SimpleNamespace(shared=signal), {"model": model, "linear_filter": linear}
    return Assessment(
        judged=SimpleNamespace(tally=tally, score=lambda name="model": scores[name]),
        filling=SimpleNamespace(tally=tally, score=wedge, error=0.03),
        **more,
    )


GOOD, NOISE = tomogram(), tomogram(0, 0, 0, signal=0)


def fit(epochs=50, own=True, finished=True, recipe="matched", warm=False):
    checkpoint = SimpleNamespace(
        step=20 * epochs,
        epoch=epochs,
        card=SimpleNamespace(recipe=recipe),
        fit=SimpleNamespace(state=SimpleNamespace(samples=40 * epochs)),
    )
    return SimpleNamespace(
        checkpoint=checkpoint, version=own or None, finished=finished, had_a_start=warm
    )


@pytest.mark.parametrize(
    ("fitted", "cautioned"),
    [
        (fit(49), True),
        (fit(50), False),
        (fit(49, warm=True), False),
        (fit(49, own=False), False),
        (fit(49, recipe="tuned"), False),
    ],
)
def test_a_short_fit_from_scratch_is_fine_only_with_a_caution(fitted, cautioned):
    verdict = judge(fitted, {"a": GOOD}, [])
    assert (verdict.kind, "can be merged" in verdict.reason) == ("fine", cautioned)


@pytest.mark.parametrize(
    ("halfway", "last", "epochs", "on_fitting_subtomos", "kind", "better"),
    [
        (0.78, 0.8, 50, None, "fine", None),
        (0.8, 0.78, 50, None, "fine", None),
        (0.72, 0.8, 50, None, "fine", None),
        (0.72, 0.8, 5, None, "fit_longer", None),
        (0.5, 0.8, 50, None, "fit_longer", None),
        (0.05, 0.05, 50, None, "fit_longer", None),
        (0.09, 0.09, 50, None, "fine", None),
        (0.8, 0.6, 50, None, "overfitted", "halfway"),
        (0.45, 0.55, 500, 0.8, "overfitted", "last"),
        (0.72, 0.75, 500, 0.8, "fine", None),
    ],
)
def test_the_course_of_a_fit(halfway, last, epochs, on_fitting_subtomos, kind, better):
    compared = [
        CheckpointScores(name, step, Scores(0.8, score), Scores(0.8, score))
        for name, step, score in (("last", 1000, last), ("halfway", 500, halfway))
    ]
    found = tomogram(wedge=last, on_fitting_subtomos=on_fitting_subtomos)
    verdict = judge(fit(epochs), {"a": found}, compared)
    assert (verdict.kind, verdict.better_checkpoint) == (kind, better)


@pytest.mark.parametrize(
    ("error", "tomograms", "kind"),
    [(0.01, 1, "overfitted"), (0.12, 1, "fine"), (0.12, 100, "overfitted")],
)
def test_an_earlier_checkpoint_must_win_by_more_than_chance(error, tomograms, kind):
    compared = [
        CheckpointScores(name, step, Scores(0.9, 0.6), Scores(denoising, filling, error))
        for name, step, denoising, filling in (
            ("last", 352, 0.87, 0.54),
            ("early", 144, 0.89, 0.63),
        )
    ]
    assert judge(fit(), {"a": GOOD}, pooled([compared] * tomograms)).kind == kind


@pytest.mark.parametrize("own", [True, False])
@pytest.mark.parametrize(("model", "kind"), [(0.64, "fit_longer"), (0.3, "unsupported")])
def test_one_tomogram_that_loses_to_a_linear_filter_is_never_fine(own, model, kind):
    verdict = judge(fit(own=own), {"a": GOOD, "b": tomogram(model, 0.75), "c": GOOD}, [])
    assert verdict.kind == kind
    assert verdict.reason.startswith(f"b: The model recovers {model:.0%} of the signal")
    assert ("--time-limit" if own else "Fit on this tomogram") in verdict.reason


def test_the_worst_tomogram_is_the_one_that_is_named():
    verdict = judge(fit(), {"near": tomogram(0.7, 0.75), "far": tomogram(-1, 0.75)}, [])
    assert (verdict.kind, verdict.reason[:4]) == ("unsupported", "far:")


@pytest.mark.parametrize("fitted", [fit(), fit(2), fit(finished=False), fit(own=False)])
def test_noise_is_unsupported_however_the_fit_went(fitted):
    verdict = judge(fitted, {"a": NOISE}, [])
    assert (verdict.kind, verdict.checked) == ("unsupported", True)
    assert verdict.reason.startswith("a: The halves share no signal")


def test_one_empty_tomogram_among_good_ones_is_named():
    verdict = judge(fit(), {"empty": NOISE, "a": GOOD, "b": GOOD}, [])
    assert verdict.kind == "fine"
    assert "1 of the 3 tomograms are doubtful: empty." in verdict.reason


def test_a_likely_cause_comes_in_place_of_the_advice_to_fit_longer():
    inverted = tomogram(0.25, likely_cause="Invert it.")
    verdict = judge(fit(2), {"a": GOOD, "b": inverted}, [])
    assert verdict.kind == "unsupported"
    assert verdict.reason.startswith("b: ")
    assert verdict.reason.endswith("Invert it.")


def test_a_wedge_that_is_not_filled_is_said_beside_good_denoising():
    verdict = judge(fit(), {"a": tomogram(wedge=0.05)}, [])
    assert verdict.kind == "fit_longer"
    assert "do not rely on what was filled in" in verdict.reason


def test_a_fit_that_has_not_ended_is_not_yet_fine():
    assert judge(fit(finished=False), {"a": GOOD}, []).kind == "fit_longer"


def test_a_result_that_could_not_be_measured_says_so():
    verdict = judge(fit(), {"a": Assessment(why_no_filling="it has no halves")}, [])
    assert verdict.headline == "Not checked against the data"


@pytest.mark.parametrize(("holds", "kind"), [(True, "fit_longer"), (False, "unsupported")])
def test_a_model_that_keeps_only_the_coarse_signal_says_so(holds, kind):
    verdict = judge(fit(), {"a": tomogram(0.3, 0.54, 0.05, coarse_holds=holds)}, [])
    assert verdict.kind == kind
    assert ("use the larger features" in verdict.reason) == holds
