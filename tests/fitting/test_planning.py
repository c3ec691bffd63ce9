"""From options to a plan, and which fit answers a command, without a fit."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from ddw.distributed.world import World
from ddw.errors import SettingsError
from ddw.fitting.planning import Planner
from ddw.fitting.request import changes_since, request_of
from ddw.physics.wedge import Wedge
from ddw.settings.stages import FitSettings
from tests.fitting.folders import folder_of

WEDGE = Wedge.of_width(60)


@pytest.fixture(autouse=True)
def _little_noise(monkeypatch):
    """So the default is the matched recipe, which has more to choose. No file is read."""
    monkeypatch.setattr("ddw.recipes.adapted._signal_share", lambda _: 1.0)


def request(fitting=10, val=2, ranks=1, wedges=(WEDGE,), earlier=None, **options):
    start = earlier and SimpleNamespace(
        card=earlier.card, fit=SimpleNamespace(plan=earlier), optimizers=[], digest="d"
    )
    settings = FitSettings(project_dir="p", **options)
    return Planner(settings, folder_of(fitting, val), wedges, World(size=ranks), start)


def plan(**arguments):
    return request(**arguments).plan()


def record(**arguments):
    asked = request(**arguments)
    return request_of(asked, asked.plan())


def test_the_batch_is_for_each_rank_and_a_short_last_batch_is_a_step():
    made = plan(ranks=2, batch_size=2, num_epochs=5)
    assert (made.global_batch, made.max_steps, made.time_limit) == (4, 15, None)


@pytest.mark.parametrize(
    ("options", "recipe", "prior", "every"),
    [
        ({}, "matched", False, None),
        ({"recipe": "adapted"}, "adapted", True, None),
        ({"prior": False}, "matched", False, None),
        ({"width": 8, "prior": True}, "matched", False, None),
        ({"unet_params_dict": {"chans": 2}}, "paper", False, 10),
    ],
)
def test_the_options_choose_the_recipe_and_the_recipe_its_defaults(options, recipe, prior, every):
    made = plan(**options, check_val_every_n_epochs=3)
    assert (made.card.recipe, made.card.prior) == (recipe, prior)
    assert made.every == {"validation": 3, "update": every, "checkpoint": every}


def test_a_seed_is_kept_even_if_it_is_zero_and_is_otherwise_drawn():
    assert plan(seed=0).seed == 0
    assert plan().seed != plan().seed


def test_a_card_names_a_wedge_only_if_all_tomograms_share_it():
    assert plan(wedges=[WEDGE, WEDGE]).card.wedge == WEDGE
    assert plan(wedges=[WEDGE, Wedge.of_width(80)]).card.wedge is None


def test_a_faster_device_gets_a_wider_network_for_the_same_time(monkeypatch):
    widths = []
    for seconds in (10.0, 1e-4):
        monkeypatch.setattr(Planner, "_step_seconds", lambda _, seconds=seconds: seconds)
        widths.append(plan(time_limit="1h").card.network["width"])
    assert widths[0] < widths[1]
    assert plan(time_limit="1h", width=6).card.network["width"] == 6


def test_a_short_fit_validates_and_fills_only_some_of_many_subtomos():
    short, long = (plan(fitting=400, val=100, num_epochs=n, batch_size=4) for n in (1, 5000))
    assert (short.validated_subtomos, short.filled_subtomos) == (8, 16)
    assert (long.validated_subtomos, long.filled_subtomos) == (256, None)


def test_a_checkpoint_hands_on_its_choices_but_a_new_fit_takes_only_its_network(monkeypatch):
    monkeypatch.setattr(Planner, "_inverted", False)  # it would read the subtomograms
    earlier = plan(ranks=4, batch_size=2, num_epochs=7, width=6, subtomo_size=16, seed=3)
    assert plan(earlier=earlier, resume_from_checkpoint="a.ckpt") == earlier.model_copy(
        update={"batch_size": None}
    )
    new = plan(earlier=earlier, init_from="a.ckpt", num_epochs=1, batch_size=2, seed=4)
    assert new.card.network == earlier.card.network
    assert (new.global_batch, new.max_steps, new.seed) == (2, 5, 4)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"subtomo_size": 32}, "an edge of 24"),
        ({"subtomo_size": 12, "recipe": "paper"}, "a multiple of 8, such as 8"),
        ({"init_from": "a.ckpt", "prior": False}, "trained on simulations"),
        ({"init_from": "a.ckpt", "recipe": "paper"}, "is of the matched recipe"),
        ({"init_from": "a.ckpt", "width": 8}, "holds the matched network"),
    ],
)
def test_what_cannot_be_planned_is_refused(options, cause):
    earlier = plan(width=6) if "init_from" in options else None
    if "prior" in options:
        earlier = plan(recipe="adapted")
    with pytest.raises(SettingsError, match=cause):
        plan(earlier=earlier, **options)


@pytest.mark.parametrize(
    ("change", "same"),
    [
        ({"logger": "csv", "num_workers": 3, "verbose": False}, True),
        ({"recipe": None}, True),
        ({"ranks": 4}, True),
        ({"ranks": 2, "batch_size": 2}, True),
        ({"batch_size": 2}, False),
        ({"recipe": "paper"}, False),
        ({"num_epochs": 3}, False),
        ({"seed": 1}, False),
        ({"num_epochs": None}, False),
        ({"prior": False}, True),
        ({"adam_params_dict": {"lr": 0.1}}, False),
        ({"wedges": [Wedge.of_width(80)]}, False),
    ],
)
def test_a_fit_answers_each_command_that_has_the_same_effect(change, same):
    first = {"recipe": "matched", "num_epochs": 2, "batch_size": 4}
    assert (not changes_since(record(**first), request(**first | change))) == same


def test_a_fit_on_other_subtomos_answers_no_command():
    asked = request()
    other = replace(asked, folder=replace(asked.folder, identity="b"))
    assert changes_since(record(), other) == ["subtomograms"]
