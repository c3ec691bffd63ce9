"""The paths that ddw takes on a GPU, on the stand-in device."""

import json
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import pytest

import ddw
from ddw.recipes.registry import NAMES
from tests.launchers import srun_tasks
from tests.support import assert_same_model, finish, started, tiny_fit, with_hook

pytestmark = pytest.mark.slow
# In a step of four examples, which take up to 80 each. A GPU needs some 10 µs of the host for each.
MOST_OPERATIONS = 450


@pytest.fixture(scope="module")
def outcome(phantom, tmp_path_factory):
    folder = tmp_path_factory.mktemp("standin")
    command = [sys.executable, "-m", "tests.gpu.on_standin", folder, phantom]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2])
    results = json.loads((folder / "results.json").read_text())

    def of(scenario):
        assert not isinstance(results[scenario], str), results[scenario]
        return results[scenario]

    return of


def test_the_standin_counts_uploads_and_waits_and_refuses_to_mix(outcome):
    found = dict(outcome("rules"))
    assert "same device" in found.pop("mixing")
    assert found == {
        "adding": [0, 0],
        "item": [0, 1],
        "cpu": [0, 1],
        "mask": [0, 1],
        "new_tensor": [1, 1],
        "pageable": [1, 1],
        "pinned": [1, 0],
    }


@pytest.mark.parametrize("recipe", NAMES[:2])
def test_an_ordinary_step_has_no_wait_no_read_and_no_upload(outcome, recipe):
    """Three steps fill caches and make graphs. After the last two, nothing ends or is read."""
    fit = outcome("steps")[recipe]
    for step in fit["within"][3:]:
        assert step["wait"] == step["read"] == {}
    for step in fit["between"][-2:]:
        assert step["wait"] == step["read"] == step["read ahead"] == step["upload"] == {}
    replayed = [sum(one["operation"].values()) for one in fit["within"] if len(one["replay"])]
    assert 50 < median(replayed) <= MOST_OPERATIONS
    assert fit["shapes"] == 1


def test_a_step_does_not_read_even_the_subtomos_that_it_is_the_first_to_use(outcome):
    first = outcome("steps")[NAMES[0]]["between"][:2]
    assert [step["read"] for step in first] == [{}, {}]


def test_graphs_change_no_weight(outcome):
    found = outcome("graphs")
    assert found["off"] == 0
    assert found["on"]["replays"] >= 8
    assert found["on"]["error"] == 0
    assert "graph" not in found["on"]["said"].replace("/graphs", "")


@pytest.mark.parametrize(("fault", "reason"), [("refused", "capturing"), ("stale", "differs")])
def test_a_fit_goes_on_unharmed_without_a_graph_that_fails(outcome, fault, reason):
    found = outcome("graphs")[fault]
    assert found["error"] == 0
    assert reason in found["said"]
    assert found["replays"] <= 2


def test_a_recipes_own_loss_is_used_on_a_gpu_too(outcome):
    assert outcome("graphs")["another loss"]["error"] > 0


def test_the_thread_that_feeds_the_device_writes_and_syncs_no_file(outcome):
    found = outcome("writes")
    assert found["updates"] == 2
    assert found["written"].keys() == found["synced"].keys() == {"other"}
    assert found["synced"]["other"] >= 2 * 9


def test_a_fit_lets_cudnn_choose_and_leaves_nothing_on_the_device(outcome):
    assert outcome("writes")["benchmark"]
    assert outcome("writes")["freed"]


def test_convolutions_get_16_bits_with_the_channels_last(outcome):
    """For other layouts, torch avoids some versions of cuDNN."""
    assert outcome("layouts") == ["torch.bfloat16, channels last"]


def test_slabs_are_prepared_on_the_device_unless_it_has_no_room(outcome):
    found = outcome("slabs")
    preparing = {"ddw.physics.streaks", "ddw.tomograms.tomogram", "ddw.volumes.volume"}
    preparing |= {"ddw.physics.fans", "ddw.tomograms.background"}
    assert preparing <= set(found["device"]["modules"])
    assert not preparing & set(found["host"]["modules"])
    assert all(one["error"] < 1e-3 for one in found.values())


def test_run_finds_the_device_and_restores_what_the_cpu_does(outcome):
    assert outcome("run")["operations"] > 1000
    assert outcome("run")["correlation"] > 0.99999


def test_the_general_model_restores_in_16_bits_what_the_cpu_does(outcome):
    assert outcome("general") > 0.999


def test_the_paper_recipe_fits_and_resumes_in_float16(outcome):
    assert outcome("paper")["epochs"] == 2


def test_the_paper_network_holds_half_as_much_in_16_bits(outcome):
    held = outcome("paper")["held"]
    assert held["bfloat16"] < 0.55 * held["float32"]


@pytest.mark.usefixtures("cold_start")
def test_tasks_that_each_see_only_their_own_gpu_fit_over_gloo(subtomos, tmp_path):
    hook = with_hook(tmp_path / "hook", "import tests.gpu.standin")
    options = tiny_fit("matched", batch_size=1, subtomo_dir=subtomos, logdir=tmp_path)
    with ExitStack() as stack:
        tasks = [
            stack.enter_context(started("fit-model", options | {"gpu": 0}, environ=hook | task))
            for task in srun_tasks(2, gpus_per_task=True)
        ]
        (code, output), (other_code, _) = map(finish, tasks)
    assert (code, other_code) == (0, 0), output
    assert "gradients go through gloo" in output
    assert "2 × standin" in output
    on_the_cpu = ddw.fit_model(**options | {"batch_size": 2})
    assert_same_model(tmp_path / "version_0/checkpoints/epoch/epoch=2.ckpt", on_the_cpu)
