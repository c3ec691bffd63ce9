from types import SimpleNamespace

import pytest

from ddw.reporting.assessment import Assessment
from ddw.reporting.comparison import CheckpointScores, Scores
from ddw.reporting.verdict import judge


def verdict(halfway, last, epochs=50, on_fitting_subtomos=None):
    """Of a finished fit, from its wedge scores."""
    checkpoint = SimpleNamespace(step=1000, epoch=epochs)
    fitted = SimpleNamespace(checkpoint=checkpoint, version=object(), finished=True)
    filling = SimpleNamespace(tally=SimpleNamespace(shared=1.0), score=last)
    compared = [
        CheckpointScores(name, step, Scores(0.8, score), Scores(0.8, score))
        for name, step, score in (("last", 1000, last), ("halfway", 500, halfway))
    ]
    return judge(
        fitted,
        {"a": Assessment(filling=filling, on_fitting_subtomos=on_fitting_subtomos)},
        compared,
    )


@pytest.mark.parametrize(
    ("arguments", "kind", "better"),
    [
        ((0.78, 0.8), "fine", None),
        ((0.8, 0.78), "fine", None),
        ((0.72, 0.8), "fine", None),
        ((0.72, 0.8, 5), "fit_longer", None),
        ((0.5, 0.8), "fit_longer", None),
        ((0.1, 0.1), "unsupported", None),
        ((0.1, 0.1, 5), "fit_longer", None),
        ((0.8, 0.6), "overfitted", "halfway"),
        ((0.45, 0.55, 500, 0.8), "overfitted", "last"),
        ((0.72, 0.75, 500, 0.8), "fine", None),
    ],
)
def test_the_course_of_a_fit(arguments, kind, better):
    found = verdict(*arguments)
    assert (found.kind, found.better_checkpoint) == (kind, better)
