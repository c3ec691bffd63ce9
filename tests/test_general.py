"""The shipped general model, through `ddw.restore` and `ddw run --no-fit`."""

import json
import os
from pathlib import Path

import mrcfile
import numpy as np
import pytest
import torch

import ddw
from ddw.models.general import SHIPPED_WEIGHTS
from ddw.models.weights import Weights
from ddw.pipeline import run
from tests.specimens import balls_and_bilayer, halves_of, recorded, written
from tests.support import correlation, run_command, use_thin_slabs, with_hook

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def truth():
    return balls_and_bilayer()


@pytest.fixture(scope="module")
def halves(truth):
    return halves_of(truth, 12)


@pytest.fixture(scope="module")
def restored(halves, tmp_path_factory):
    folder, before = tmp_path_factory.mktemp("empty"), Path.cwd()
    os.chdir(folder)
    try:
        volume = ddw.restore(halves, voxel_size_angstrom=10)
    finally:
        os.chdir(before)
    assert not list(folder.iterdir())
    return volume


def test_the_weights_are_small_and_say_how_they_were_made():
    assert SHIPPED_WEIGHTS.stat().st_size <= 8e6
    assert all(one["steps_done"] for one in Weights.read(SHIPPED_WEIGHTS).runs)


def test_it_restores_and_keeps_two_layers_apart(truth, halves, restored):
    assert correlation(sum(halves), truth.numpy()) < 0.25
    assert correlation(restored, truth.numpy()) > 0.6
    first, between, second = -restored[14:34, :, 73:78:2].mean((0, 1))
    assert between < 0.4 * min(first, second)


@pytest.mark.parametrize("depth", [42, 44])
def test_it_draws_nothing_in_the_noise_beside_its_padding(truth, restored, depth):
    """The network takes multiples of eight, so the last face has zeros beside it."""
    noise = [half[:depth] for half in halves_of(truth * 0, 12)]
    for half, own in zip(noise, halves_of(truth, 0), strict=True):
        half[:28] += own[:28]
    result = ddw.restore(noise, voxel_size_angstrom=10, beam_axis="z", tilt_axis="y")
    assert result[-6:].std() < 0.15 * restored.std()


def test_it_needs_no_halves_and_follows_units_and_contrast(halves, restored):
    shares = []
    other = ddw.restore(
        torch.from_numpy(5 - 1e3 * sum(halves) / 2),
        voxel_size_angstrom=10,
        on_progress=shares.append,
    )
    assert ((5 - other) / 1e3 - restored).std() < 0.1 * restored.std()
    assert shares == sorted(shares) and shares[-1] == pytest.approx(1)


@pytest.mark.parametrize("white", [False, True])
def test_noise_leaves_under_a_hundredth_of_its_deviation(white):
    noise = np.random.default_rng(0).standard_normal((96, 160, 192), np.float32)
    if not white:
        noise = np.subtract(*recorded(noise, 1, by_tilt=False).numpy())
    result = ddw.restore(noise, voxel_size_angstrom=10, check_result=False)
    assert result.std() < 0.01 * noise.std()


@pytest.mark.parametrize(
    ("volume", "options", "words"),
    [
        ("even.mrc", {}, "is a str"),
        (np.zeros((8, 8)), {}, "three axes"),
        ([np.ones((20, 20, 20)), np.full((20, 20, 20), np.nan)], {}, r"volume\[1\] holds NaN"),
        (np.ones((20, 20, 20)), {"project_dir": "x"}, "takes no project_dir"),
    ],
)
def test_bad_input_is_named(volume, options, words):
    with pytest.raises(ddw.DdwError, match=words):
        ddw.restore(volume, **options)


@pytest.mark.parametrize(
    "where", ["ddw.volumes.mrc_sink.MrcSink._write_slab", "ddw.inference.guard.Guard.add"]
)
def test_a_failure_in_mid_stream_gives_all_cores_back(halves, tmp_path, monkeypatch, where):
    def fail(*_):
        raise ddw.DdwError("staged")

    use_thin_slabs(monkeypatch)
    monkeypatch.setattr(where, fail)
    files, before = written(tmp_path, np.tile(halves, (1, 1, 3, 1)), 10), torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        with pytest.raises(ddw.DdwError, match="staged") as kept:
            ddw.run(*files, project_dir=tmp_path / "project", fit=False, report=False)
        assert kept.tb and torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(before)


def test_a_run_on_two_ranks_gives_the_same_without_lightning_and_keeps_its_weights(
    halves, restored, tmp_path, monkeypatch
):
    files, project_dir = [tmp_path / "even.mrc", tmp_path / "odd.mrc"], tmp_path / "project"
    for file, half in zip(files, halves, strict=True):
        mrcfile.write(file, half, voxel_size=10)
    options = {"project_dir": project_dir, "fit": False}
    environ = with_hook(tmp_path / "hook", "import sys; sys.modules['lightning_fabric'] = None")
    code, output = run_command("run", options | {"num_processes": 2}, words=files, environ=environ)
    assert code == 0, output
    (result,) = (project_dir / "refined_tomograms").glob("*.mrc")
    assert (mrcfile.read(result) - restored).std() < 0.02 * restored.std()
    report = json.loads((project_dir / "report.json").read_text())
    assert report["verdict"] != "unsupported" and "simulations alone" in report["methods"]
    assert "vesicles were not measured" in report["methods"]
    assert not (project_dir / "subtomos").exists()

    newer, content = tmp_path / "newer.safetensors", result.read_bytes()
    weights = Weights.read(SHIPPED_WEIGHTS)
    weights.tensors["head.weight"] *= 2
    weights.write(newer)
    monkeypatch.setattr(run, "SHIPPED_WEIGHTS", newer)
    ddw.run(*files, **options, report=False)
    assert result.read_bytes() == content


def test_options_of_a_fit_are_refused_with_no_fit(tmp_path):
    with pytest.raises(ddw.SettingsError, match="--time-limit is for a fit"):
        ddw.run("even.mrc", project_dir=tmp_path, fit=False, time_limit="1m")
