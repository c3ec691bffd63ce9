"""What a fit reads and when its tasks come, without a fit."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddw.checkpoints.plan import Plan
from ddw.checkpoints.state import FitState
from ddw.fitting.schedule import Schedule
from ddw.models.model import ModelCard
from tests.fitting.folders import folder_of

TASKS = ("validation", "update", "checkpoint")


def schedule(fitting=10, val=2, every=None, **changes):
    values = {
        "card": ModelCard(recipe="matched", network={}, subtomo_size=24),
        "seed": 1,
        "batch_size": None,
        "global_batch": 4,
        "max_steps": 100,
        "time_limit": None,
        "every": dict.fromkeys(TASKS, every),
        "adam": {},
    }
    return Schedule(Plan(**values | changes), folder_of(fitting, val))


def draws(one, **state):
    return [draw for batch in one.batches(FitState(**state)) for draw in batch]


def numbers(subtomos):
    return [subtomo.number for subtomo in subtomos if subtomo.split == "fitting"]


def steps_with(task, one):
    """If each step ended an epoch."""
    state, steps = FitState(), []
    for state.step in range(1, one.plan.max_steps + 1):
        state.samples = state.step * one.plan.global_batch
        if one.due(task, state):
            state.last_done[task] = one.progress(state)
            steps.append(state.step)
    return steps


@given(st.integers(1, 40), st.integers(1, 9), st.data())
def test_an_epoch_reads_each_subtomo_once_whatever_the_batch_or_the_stop(count, batch, data):
    one, position = schedule(count, global_batch=batch), data.draw(st.integers(0, count))
    whole = draws(one)
    assert sorted(numbers(draw.subtomo for draw in whole)) == list(range(count))
    assert all(len(full) == batch for full in list(one.batches(FitState()))[:-1])
    assert draws(schedule(count, global_batch=3), position=position) == whole[position:]


def test_each_epoch_and_each_seed_has_its_own_order_and_rotations():
    epochs = [draws(schedule(seed=seed), epoch=epoch) for seed in (1, 2) for epoch in (0, 1)]
    assert len({tuple(draw.subtomo for draw in epoch) for epoch in epochs}) == 4
    every = [draw for epoch in epochs for draw in epoch] + schedule().fixed_draws("val")
    assert len({draw.generator().random() for draw in every}) == len(every)


def test_generations_take_turns_and_a_step_reads_only_what_is_filled():
    one = schedule(12, val=9, filled_subtomos=4, validated_subtomos=3)
    filled = [one.subtomos_to_fill(generation) for generation in (1, 2, 3, 4)]
    assert sorted(n for subtomos in filled[:3] for n in numbers(subtomos)) == list(range(12))
    assert filled[3] == filled[0]
    read = draws(one, generation=2) + one.fixed_draws("val", 3)
    assert {draw.subtomo for draw in read} == set(filled[1])


def test_the_first_limit_that_is_reached_ends_the_fit():
    one = schedule(time_limit=60)
    assert one.progress(FitState(step=50, seconds=6)) == 0.5
    assert one.progress(FitState(step=10, seconds=25, closing_seconds=10)) == 0.5
    assert one.progress(FitState(step=0, seconds=600)) == 0  # a slow start still gets a step


def test_tasks_by_epochs_count_from_one_and_the_end_is_validated_and_saved():
    one = schedule(every=3)
    for task in TASKS:
        assert [e for e in range(7) if one.due(task, FitState(epoch=e, step=1))] == [2, 5]
    assert [one.due(task, FitState(step=100)) for task in TASKS] == [True, False, True]


@pytest.mark.parametrize(("task", "count"), [("update", 10), ("validation", 19), ("checkpoint", 4)])
def test_cheap_tasks_are_spread_evenly(task, count):
    steps = steps_with(task, schedule(max_steps=1100))
    assert count <= len(steps) <= count + 4 * (task == "validation")
    assert steps[0] == pytest.approx(1100 / count, rel=0.2)


def test_costly_updates_keep_within_their_share_of_the_fit():
    steps = steps_with("update", schedule(218, max_steps=1000))
    # Of 4,000 samples, 6% pay for three updates of 220 subtomograms at 0.3 of a sample each.
    assert steps == [250, 500, 750]


def test_no_update_starts_that_the_time_limit_would_cut_short():
    one = schedule(98, every=1, max_steps=None, time_limit=100)
    due = [one.due("update", FitState(step=s, samples=4 * s, seconds=s)) for s in (80, 90)]
    assert due == [True, False]


def test_only_an_update_that_is_spaced_by_steps_interrupts_an_epoch():
    state = FitState(step=50, samples=200, position=4)
    assert schedule().update_interrupts(state)
    assert not schedule(every=1).update_interrupts(state)
    assert not schedule().update_interrupts(state.model_copy(update={"position": 10}))
