import os
import pickle
import re
import shutil
import signal
from collections import defaultdict
from contextlib import nullcontext
from pathlib import Path

import mrcfile
import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import ddw
from ddw.checkpoints import checkpoint as checkpoint_module
from ddw.checkpoints.checkpoint import read_checkpoint
from ddw.errors import DdwError, InputError, Interrupted, SettingsError
from ddw.fitting import fit, wedge_update
from ddw.models.model import Model
from ddw.physics.ctf import Ctf, Remainder
from ddw.physics.wedge import Wedge
from ddw.recipes.base import Recipe
from ddw.recipes.constants import Constants
from ddw.recipes.matched import Matched
from ddw.recipes.registry import recipe_for
from ddw.subtomos.dataset import Imaging, Subtomo
from tests.support import (
    RECIPES,
    TINY_SUBTOMOS,
    assert_same_model,
    correlation,
    halves_in,
    metrics,
    rewritten,
    same_weights,
    tiny_fit,
)

pytestmark = pytest.mark.slow


@pytest.fixture
def run(subtomos, tmp_path):
    def fit_with(recipe="matched", logs="logs", **changes):
        return ddw.fit_model(
            **tiny_fit(recipe, subtomo_dir=subtomos, logdir=tmp_path / logs) | changes
        )

    return fit_with


@pytest.fixture
def in_turns(many_subtomos, monkeypatch):
    """With several wedge updates within the one epoch."""
    monkeypatch.setattr(Matched, "update_share", 0.14)
    return many_subtomos


def signal_at(monkeypatch, owner, name, call):
    real, calls = getattr(owner, name), iter(range(10**6))

    def signalling(*arguments, **named):
        if next(calls) == call:
            os.kill(os.getpid(), signal.SIGTERM)
        return real(*arguments, **named)

    monkeypatch.setattr(owner, name, signalling)


def test_the_log_folder_is_as_deepdewedges_scripts_expect(run, tmp_path):
    run(
        "paper",
        num_epochs=5,
        save_model_every_n_epochs=2,
        save_n_models_with_lowest_val_loss=2,
        logger="tensorboard",
    )
    version = tmp_path / "logs/version_0"
    kept = {
        folder.name: sorted(os.listdir(folder)) for folder in (version / "checkpoints").iterdir()
    }
    assert kept["epoch"] == ["epoch=1.ckpt", "epoch=3.ckpt", "epoch=4.ckpt"]
    assert all(
        re.fullmatch(r"epoch=\d-fitting_loss=\d\.\d{5}\.ckpt", name)
        for name in kept["fitting_loss"]
    )
    rows = metrics(version)
    best = sorted(rows[1:], key=lambda row: row["val_loss"])[:2]
    assert kept["val_loss"] == sorted(
        f"epoch={r['epoch']:.0f}-val_loss={r['val_loss']:.5f}.ckpt" for r in best
    )
    assert rows[0].keys() == {
        "epoch",
        "step",
        "val_loss",
        "normalization/loc",
        "normalization/scale",
    }
    assert (version / "hparams.yaml").exists()
    events = EventAccumulator(str(version)).Reload()
    assert len(events.Scalars("fitting_loss")) == 5
    assert events.Tags()["images"]


def test_a_short_default_fit_beats_its_input_and_is_found_by_refine(phantom, tmp_path):
    larger = {"subtomo_size": 22, "val_fraction": 0}
    ddw.prepare_data(**halves_in(phantom), **TINY_SUBTOMOS | larger, project_dir=tmp_path)
    ddw.fit_model(project_dir=tmp_path, subtomo_size=24, num_epochs=40, width=16, seed=0)
    (restored,) = ddw.refine_tomogram(**halves_in(phantom), project_dir=tmp_path, return_tomos=True)
    truth, even, odd = (mrcfile.read(phantom / f"{name}.mrc") for name in ("truth", "even", "odd"))
    assert correlation(restored, truth) > correlation(even + odd, truth) + 0.15


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize(("scale", "offset"), [(1e-6, 0), (1000, 1000)])
def test_a_fit_does_not_depend_on_scale_or_offset(
    run, models, phantom, tmp_path, recipe, scale, offset
):
    moved = rewritten(phantom, tmp_path, lambda v: v * scale + offset)
    ddw.prepare_data(**halves_in(moved), **TINY_SUBTOMOS, project_dir=tmp_path)
    checkpoint = run(recipe, subtomo_dir=tmp_path / "subtomos", num_epochs=4)
    assert_same_model(checkpoint, models[recipe])


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize(("where", "call"), [("losses", 9), ("filled", 12)])
def test_a_stopped_fit_resumes_to_the_same_bits(
    run, models, tmp_path, monkeypatch, recipe, where, call
):
    signal_at(monkeypatch, Recipe, where, call)
    with pytest.raises(Interrupted, match="resume=True"):
        run(recipe, num_epochs=4, resume=True)
    resumed = run(recipe, num_epochs=4, resume=True)
    assert same_weights(resumed, models[recipe])
    assert metrics(tmp_path / "logs/version_0") == metrics(Path(models[recipe]).parents[2])


@pytest.mark.parametrize(
    ("tilts", "kept", "others"),
    [
        ([-60, 60], [(1,), (2,), (3,), (1, 2, 3)], []),
        ([-48, 66], [(2,), (1, 3), (1, 2, 3)], [(1,), (3,)]),
    ],
)
def test_a_matched_fit_answers_alike_in_the_mirrors_that_keep_its_wedge(run, tilts, kept, others):
    model = read_checkpoint(Path(run("matched", tilt_range=tilts))).model().eval()
    volume = torch.randn(1, 16, 24, 32, generator=torch.Generator().manual_seed(0))
    model.unet.bypass.data.zero_()

    @torch.no_grad()
    def change(axes):
        return (model(volume.flip(axes)).flip(axes) - model(volume)).std() / model(volume).std()

    assert all(change(axes) < 1e-3 for axes in kept)
    assert all(change(axes) > 0.1 for axes in others)


def test_many_subtomos_are_filled_in_turns_within_an_epoch(run, in_turns, monkeypatch):
    written, write = defaultdict(set), wedge_update.write_subtomo

    def writing(path, subtomo):
        if "fitting" in path.name:
            written[path.parent].add(path.name)
        write(path, subtomo)

    monkeypatch.setattr(wedge_update, "write_subtomo", writing)
    run(**in_turns)
    assert len(written) >= 3
    assert len(set.union(*written.values())) == 16 * len(written)


def test_subtomos_are_filled_in_turns_without_validation_subtomos(run, in_turns, phantom, tmp_path):
    dense = {"subtomo_size": 8, "subtomo_extraction_strides": [4, 4, 4], "max_subtomos": 200}
    options = TINY_SUBTOMOS | dense | {"val_fraction": 0}
    ddw.prepare_data(**halves_in(phantom), **options, project_dir=tmp_path)
    last = run(**in_turns | {"subtomo_dir": tmp_path / "subtomos"})
    assert read_checkpoint(Path(last)).fit.state.generation


def test_the_scale_of_subtomos_without_a_manifest_follows_their_units(run, subtomos, tmp_path):
    def scale(gain):
        folder = shutil.copytree(subtomos, tmp_path / str(gain))
        (folder / "manifest.json").unlink()
        for path in folder.rglob("*.pt"):
            torch.save(torch.load(path) * gain, path)
        last = run(subtomo_dir=folder, mw_angle=60, num_epochs=1)
        return read_checkpoint(Path(last)).model().scale.deviation

    unit = scale(1)
    assert scale(3 / unit) == pytest.approx(3, rel=1e-4)


@pytest.mark.parametrize(("where", "call"), [("losses", 20), ("filled", 25)])
def test_a_fit_that_fills_in_turns_resumes_to_the_same_bits(
    run, in_turns, tmp_path, monkeypatch, where, call
):
    unbroken = run(logs="unbroken", **in_turns)
    signal_at(monkeypatch, Recipe, where, call)
    with pytest.raises(Interrupted):
        run(**in_turns, resume=True)
    assert same_weights(run(**in_turns, resume=True), unbroken)
    assert metrics(tmp_path / "logs/version_0") == metrics(tmp_path / "unbroken/version_0")


def test_resume_skips_a_finished_fit_and_starts_another_for_other_settings(run):
    first = run(resume=True, num_epochs=1)
    written = Path(first).read_bytes()
    assert run(resume=True, num_epochs=1) == first
    assert Path(first).read_bytes() == written
    assert "version_1" in run(resume=True, num_epochs=1, seed=6)


def test_a_checkpoint_goes_on_as_if_the_fit_had_been_longer(run, models):
    longer = run("paper", resume_from_checkpoint=run("paper", num_epochs=2), num_epochs=4)
    assert same_weights(longer, models["paper"])
    with pytest.raises(SettingsError, match="Raise --num-epochs"):
        run("paper", resume_from_checkpoint=longer, num_epochs=4)


def test_a_damaged_state_falls_back_on_the_last_whole_one(
    run, models, tmp_path, monkeypatch, capsys
):
    signal_at(monkeypatch, Recipe, "losses", 15)
    with pytest.raises(Interrupted):
        run(num_epochs=4, save_model_every_n_epochs=1)
    state = tmp_path / "logs/version_0/resume.ckpt"
    state.write_bytes(state.read_bytes()[:-100])
    assert same_weights(
        run(num_epochs=4, save_model_every_n_epochs=1, resume=True), models["matched"]
    )
    assert f"{state} is damaged" in capsys.readouterr().err


def test_a_time_limit_ends_the_fit_decayed_and_counts_across_resumes(run, monkeypatch, tmp_path):
    ticks = iter(range(10**6))
    monkeypatch.setattr(fit, "time", type("Clock", (), {"monotonic": lambda: next(ticks)}))
    options = {
        "num_epochs": None,
        "time_limit": "60s",
        "resume": True,
        "update_subtomo_missing_wedges_every_n_epochs": None,
    }
    signal_at(monkeypatch, Recipe, "losses", 40)
    with pytest.raises(Interrupted):
        run(**options)
    checkpoint = read_checkpoint(Path(run(**options)))
    assert 45 < checkpoint.step < checkpoint.fit.state.seconds <= 60
    assert checkpoint.optimizers[0]["param_groups"][0]["lr"] < 0.05 * Constants.kernel_rate


def test_a_fit_from_another_model_has_the_filters_of_its_own_data(run, models, phantom, tmp_path):
    rng = np.random.default_rng(0)
    noisy = rewritten(phantom, tmp_path, lambda v: v + rng.normal(0, v.std(), v.shape).astype("f"))
    own = {"subtomo_dir": tmp_path / "subtomos"}
    ddw.prepare_data(**halves_in(noisy), **TINY_SUBTOMOS, **own)
    fits = models["matched"], run(**own, num_epochs=1), run(**own, init_from=models["matched"])
    old, fresh, adapted = (read_checkpoint(Path(one)).weights for one in fits)
    for name in ("unet.kernels", "unet.gain"):
        assert torch.equal(adapted[name], fresh[name])
        assert not torch.allclose(adapted[name], old[name], rtol=0.05)


def test_a_fit_goes_on_with_the_constants_that_its_checkpoint_holds(run, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr(Matched, "default_constants", Constants(momentum=0.5))
        first = run(num_epochs=1)
    second = read_checkpoint(Path(run(num_epochs=2, resume_from_checkpoint=first)))
    assert second.fit.plan.constants == Constants(momentum=0.5)
    assert second.optimizers[0]["param_groups"][0]["momentum"] == 0.5


@pytest.mark.parametrize("folder", [False, True])
def test_a_new_fit_starts_from_another_ones_weights(run, models, tmp_path, folder):
    start = Path(models["matched"])
    run(init_from=start.parents[2] if folder else start, num_epochs=1, width=None)
    assert (
        metrics(tmp_path / "logs/version_0")[0]["val_loss"]
        < metrics(Path(models["matched"]).parents[2])[0]["val_loss"]
    )
    with pytest.raises(SettingsError, match="paper recipe"):
        run(init_from=models["paper"])


def test_a_repeated_fit_from_its_own_project_is_kept_with_resume(run, tmp_path):
    first = run(num_epochs=1)
    again = {"init_from": tmp_path / "logs", "num_epochs": 1, "resume": True}
    second = run(**again)
    assert run(**again) == second != first
    longer = run(**again | {"num_epochs": 2})
    assert run(**again | {"num_epochs": 2}) == longer
    assert run(**again | {"num_epochs": 2, "init_from": Path(longer).parents[2]}) != longer
    assert len(list((tmp_path / "logs").glob("version_*"))) == 4


@pytest.mark.parametrize(("recipe", "warned"), [("matched", True), ("paper", False)])
def test_a_box_that_is_too_small_for_the_recipe_is_named(run, capsys, recipe, warned):
    run(recipe=recipe, num_epochs=1, subtomo_size=16)
    assert ("--subtomo-size of 24 or more" in capsys.readouterr().err) == warned


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"subtomo_size": 32}, "an edge of 24"),
        ({"subtomo_size": 18}, "a multiple of 4"),
        ({"gpu": 99}, "names GPU 99"),
        ({"subtomo_dir": "/nowhere"}, "Run prepare-data"),
        ({"adam_params_dict": {"lr": 1e30}}, "not finite"),
    ],
)
def test_what_cannot_work_is_named(run, changes, words):
    with pytest.raises(DdwError, match=words):
        run("paper", **changes)


def test_running_out_of_memory_names_the_option_to_lower(run, monkeypatch):
    monkeypatch.setattr(Model, "forward", lambda *_: torch.empty(2**50))
    with pytest.raises(DdwError, match=r"Lower --subtomo-size.*--batch-size"):
        run()


@pytest.mark.parametrize("damage", ["flip", "cut", "remove"])
def test_a_damaged_subtomo_is_named(run, subtomos, tmp_path, damage):
    subtomo = shutil.copytree(subtomos, tmp_path / "cubes") / "fitting_subtomos/subtomo1/3.pt"
    content = bytearray(subtomo.read_bytes())
    content[9000] ^= 1
    subtomo.write_bytes(content if damage == "flip" else content[:500])
    if damage == "remove":
        subtomo.unlink()
    with pytest.raises(InputError, match=str(subtomo)):
        run(subtomo_dir=tmp_path / "cubes")


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_checkpoint_cannot_run_code(run, tmp_path):
    torch.save(
        {"state_dict": Trap(tmp_path / "sprung")}, tmp_path / "trap.ckpt", pickle_module=pickle
    )
    with pytest.raises(InputError, match=r"trap\.ckpt"):
        run(init_from=tmp_path / "trap.ckpt")
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_step_makes_no_tensor_on_another_device(models, recipe, monkeypatch):
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # meta has none
    checkpoint, device = read_checkpoint(Path(models[recipe])), torch.device("meta")
    method = recipe_for(checkpoint.card)
    model = checkpoint.model().placed(device, "float32")
    if means := checkpoint.fit.state.calibration:
        method.calibrate(torch.tensor(means), [Imaging(Wedge(-60, 60))] * len(means), model)
    halves = torch.zeros(2, 24, 24, 24, device=device)
    sample = Subtomo(halves, halves[0], Imaging(Wedge(-50, 60), Remainder(Ctf(3, 10))))
    with OneDevice():
        method.losses(
            model, [sample] * 8, [np.random.default_rng(i) for i in range(8)]
        ).sum().backward()
        for optimizer in method.optimizers(model, checkpoint.fit.plan.adam):
            optimizer.step()
        assert method.filled(model, sample).device == device


class OneDevice(TorchDispatchMode):
    """Meta tensors forgive some mixing that CUDA does not, so every operation is checked."""

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        tensors = [t for t in tree_leaves((arguments, keywords)) if torch.is_tensor(t) and t.ndim]
        assert len({tensor.device for tensor in tensors}) <= 1, operation
        return operation(*arguments, **(keywords or {}))


def test_a_signal_while_a_checkpoint_is_read_is_not_taken_for_damage(run, models, monkeypatch):
    signal_at(monkeypatch, checkpoint_module, "unarchived", 0)
    with pytest.raises(Interrupted):
        run(init_from=models["matched"])


def test_lightnings_own_requeue_files_are_left_alone(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SLURM_NTASKS", "1")
    torch.save({"state_dict": {}}, "hpc_ckpt_1.ckpt")
    assert run(num_epochs=1).endswith("epoch=0.ckpt")


def test_a_time_limit_that_allows_no_real_fit_gets_a_warning(run, capsys):
    run(num_epochs=None, time_limit=0.001)
    assert "too few to trust" in capsys.readouterr().err


def test_a_short_matched_fit_validates_on_few_of_many_subtomos(phantom, tmp_path):
    many = {"subtomo_size": 8, "val_fraction": 0.8, "max_subtomos": 50, "mw_angle": 60}
    ddw.prepare_data(**halves_in(phantom), **many, project_dir=tmp_path)
    counts = [
        read_checkpoint(Path(last)).fit.plan.validated_subtomos
        for last in (
            ddw.fit_model(project_dir=tmp_path, **tiny_fit(recipe, num_epochs=1))
            for recipe in ("matched", "paper")
        )
    ]
    assert counts == [8, 256]
