"""The default fit, which starts from the general model."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import ddw
from ddw.checkpoints.checkpoint import read_checkpoint
from ddw.errors import SettingsError
from ddw.models.general import SHIPPED_WEIGHTS
from ddw.physics.beads import Bead
from ddw.physics.ctf import Ctf
from ddw.physics.fourier import filtered, radii, spectrum
from ddw.physics.wedge import Wedge
from ddw.recipes.adapted import Adapted
from ddw.subtomos.dataset import Imaging, Subtomo
from ddw.subtomos.folder import SubtomoFolder, SubtomoId, write_subtomo
from ddw.subtomos.ownership import half_folder
from tests.specimens import balls_and_bilayer, halves_of, written
from tests.support import correlation, halves_in

pytestmark = pytest.mark.slow

CUTTING = {"subtomo_size": 24, "subtomo_extraction_strides": [14, 14, 20], "val_fraction": 0.2}
SHORT = {"num_epochs": 1, "logger": "csv", "seed": 0, "verbose": False}


def prepared(folder, noise=12, voxel_size=10, **options):
    written(folder, halves_of(balls_and_bilayer(), noise), voxel_size)
    ddw.prepare_data(**halves_in(folder), **CUTTING, **options, project_dir=folder, seed=0)
    return folder


def fitted(folder, **options):
    return read_checkpoint(Path(ddw.fit_model(project_dir=folder, **SHORT | options)))


@pytest.fixture(scope="module")
def noisy(tmp_path_factory):
    return prepared(tmp_path_factory.mktemp("noisy"))


@pytest.fixture(scope="module")
def calibrated():
    """On one subtomogram of the specimen, and on its negative as a second tomogram."""
    general = read_checkpoint(SHIPPED_WEIGHTS).to_adapt()
    card = general.card.model_copy(update={"subtomo_size": 32, "voxel_size": 10.0})
    recipe, model, wedge = Adapted(card, Adapted.default_constants), general.model(), Wedge(-60, 60)
    halves = torch.tensor(np.stack(halves_of(balls_and_bilayer(), 12)))[..., 10:58]
    halves = (halves - halves.mean()) / halves.std()
    subtomos = [Subtomo(halves * sign, None, Imaging(wedge), n) for n, sign in enumerate((1, -1))]
    rows = [torch.cat([torch.ones(1), recipe.measure(one, model)]) for one in subtomos]
    recipe.calibrate(torch.stack(rows).double(), [Imaging(wedge)] * 2, model)
    return recipe, model, subtomos


def test_the_halves_teach_only_coarse_detail(calibrated):
    recipe, model, subtomos = calibrated
    rngs = [np.random.default_rng(seed) for seed in range(6)]
    batch = recipe.examples(subtomos[:1] * 6, rngs, False)
    errors, k = (spectrum(model(batch.inputs)) - batch.targets).abs(), radii((32,) * 3)
    assert errors[:, k > 0.2].mean() < 0.002 * errors[:, k < 0.1].mean()


def test_each_tomogram_is_fitted_and_filled_with_its_own_contrast(calibrated):
    recipe, model, subtomos = calibrated
    dark, bright = (recipe.examples([one], [np.random.default_rng(0)], False) for one in subtomos)
    assert torch.allclose(dark.inputs, bright.inputs, atol=1e-4)
    truth = balls_and_bilayer()[..., 10:58].numpy()
    for subtomo, sign in zip(subtomos, (1, -1), strict=True):
        answer = recipe.applied(model, subtomo.tomogram)(subtomo.halves.mean(0)[None])
        assert correlation(sign * answer[0].detach().numpy(), truth) > 0.55


def test_the_default_fit_is_no_worse_than_no_fit_and_keeps_the_general_weights(noisy):
    final = ddw.fit_model(project_dir=noisy, **SHORT | {"num_epochs": 4})
    checkpoint, truth = read_checkpoint(Path(final)), balls_and_bilayer()
    assert checkpoint.card.recipe == "adapted"
    kept = checkpoint.model().before_fit().unet.state_dict()
    shipped = read_checkpoint(SHIPPED_WEIGHTS).model().unet.state_dict()
    assert all(torch.equal(kept[name], shipped[name]) for name in shipped)
    halves = halves_of(truth, 12)
    with_fit, without = (
        correlation(ddw.restore(halves, voxel_size_angstrom=10, model=model), truth.numpy())
        for model in (final, None)
    )
    assert with_fit > without - 0.005


@pytest.mark.parametrize(("size", "fitted_size", "box"), [(7.5, 9, 24), (18, 14, 24)])
def test_other_voxel_sizes_are_resampled_for_the_fit(tmp_path, size, fitted_size, box):
    final = ddw.fit_model(project_dir=prepared(tmp_path, voxel_size=size), subtomo_size=24, **SHORT)
    card, truth = read_checkpoint(Path(final)).card, balls_and_bilayer()
    assert (card.recipe, card.subtomo_size) == ("adapted", box)
    assert card.voxel_size == pytest.approx(fitted_size)
    halves = halves_of(truth, 12)
    with_fit, without = (
        correlation(ddw.restore(halves, voxel_size_angstrom=size, model=model), truth.numpy())
        for model in (final, None)
    )
    assert with_fit > without - 0.005


def test_one_fit_serves_tomograms_of_two_voxel_sizes(tmp_path):
    truth = balls_and_bilayer()
    pairs = [written(tmp_path / str(size), halves_of(truth, 12), size) for size in (8, 16)]
    files = dict(zip(("tomo0_files", "tomo1_files"), zip(*pairs, strict=True), strict=True))
    ddw.prepare_data(**files, **CUTTING, project_dir=tmp_path, seed=0)
    final = ddw.fit_model(project_dir=tmp_path, **SHORT)
    assert read_checkpoint(Path(final)).card.recipe == "adapted"
    with_fit, without = (
        [
            correlation(result, truth)
            for result in ddw.refine_tomogram(**files, model_checkpoint_file=one, return_tomos=True)
        ]
        for one in (final, SHIPPED_WEIGHTS)
    )
    assert min(np.subtract(with_fit, without)) > -0.005


def test_with_a_ctf_the_fit_is_no_worse_than_no_fit_and_both_bring_back_coarse_density(tmp_path):
    truth, ctf = balls_and_bilayer(), Ctf(3, 10, phase_flipped=True)
    written(tmp_path, halves_of(filtered(truth, ctf.at(radii(truth.shape))), 5), 10)
    pair = halves_in(tmp_path) | {"defocus_um": 3, "phase_flipped": True, "project_dir": tmp_path}
    ddw.prepare_data(**pair, **CUTTING, seed=0)
    final = ddw.fit_model(project_dir=tmp_path, **SHORT | {"num_epochs": 2})
    assert read_checkpoint(Path(final)).card.recipe == "adapted"
    with_fit, without = (
        ddw.refine_tomogram(**pair, model_checkpoint_file=model, return_tomos=True)[0]
        for model in (final, SHIPPED_WEIGHTS)
    )
    assert correlation(with_fit, truth) > correlation(without, truth) - 0.01
    k, true = radii(truth.shape), spectrum(truth)
    for result in (with_fit, without):
        shared = (spectrum(result) * true.conj()).real
        coarse, middle = (
            shared[band].sum() / true[band].abs().square().sum()
            for band in ((k > 0.015) & (k < 0.04), (k > 0.08) & (k < 0.12))
        )
        assert coarse > 0.75 * middle


@pytest.mark.parametrize("size", [0, 50])
def test_a_fit_that_does_not_know_its_voxel_size_restores_its_own_tomogram(tmp_path, size):
    prepared(tmp_path, voxel_size=size)
    if size:  # as in a folder of DeepDeWedge's
        (tmp_path / "subtomos/manifest.json").unlink()
    assert fitted(tmp_path, mw_angle=60).card.recipe == "adapted"
    (result,) = ddw.refine_tomogram(**halves_in(tmp_path), project_dir=tmp_path, return_tomos=True)
    assert correlation(result, balls_and_bilayer()) > 0.6


@pytest.mark.parametrize("factor", [0.35, 0.7, 1.3])
def test_a_resampled_subtomogram_keeps_its_beads_where_their_voxels_are(tmp_path, factor):
    folder = SubtomoFolder.open(prepared(tmp_path) / "subtomos")
    _, *corner = folder.manifest.subtomos["fitting"][0]
    place = torch.tensor([20.0, 9, 23])
    grid = torch.stack(torch.meshgrid(*[torch.arange(folder.edge)] * 3, indexing="ij"), -1)
    for half in (0, 1):
        blob = (-(grid - place).square().sum(-1) / 18).exp()
        write_subtomo(half_folder(folder.root, "fitting", half) / "0.pt", blob)
    folder.manifest.tomograms[0].beads[:] = [Bead(*(place + torch.tensor(corner)).tolist(), 3)]
    seen, first = folder.resampled([factor]), SubtomoId("fitting", 0)
    cube, (bead,) = seen.halves(first)[1], seen.beads_around(first)
    assert cube.shape == (seen.edge,) * 3
    assert np.unravel_index(int(cube.argmax()), cube.shape) == pytest.approx(bead[:3], abs=0.5)
    assert (bead.radius, seen.voxel_size()) == pytest.approx((3 / factor, 10 * factor))


@pytest.mark.parametrize("factors", [[0.35], [0.7, 1.3]])
def test_a_resampled_subtomogram_shows_the_middle_of_the_stored_one(tmp_path, factors):
    folder = SubtomoFolder.open(prepared(tmp_path) / "subtomos")
    ramp = torch.linspace(-1, 1, folder.edge)
    for half in (0, 1):
        slope = ramp[:, None, None] + ramp[:, None] + ramp
        write_subtomo(half_folder(folder.root, "fitting", half) / "0.pt", slope)
    assert folder.resampled(factors).halves(SubtomoId("fitting", 0)).mean().abs() < 1e-4


def test_the_tiny_fit_that_other_tests_compare_has_changed_its_weights(models):
    assert not read_checkpoint(Path(models["adapted"])).model().is_as_before_fit


def test_a_fit_that_does_harm_is_undone_and_the_report_says_so(noisy, tmp_path, monkeypatch):
    monkeypatch.setattr(Adapted, "rates", lambda *_: [0.0, 1.0])
    options = {"project_dir": tmp_path, "subtomo_size": 16, "num_epochs": 1, "seed": 0}
    ddw.run(noisy / "even.mrc", noisy / "odd.mrc", **options)
    report = json.loads((tmp_path / "report.json").read_text())
    assert read_checkpoint(Path(report["fit"]["checkpoint"])).model().is_as_before_fit
    assert "the general model's weights were kept" in " ".join(report["notes"])


@pytest.mark.parametrize(
    ("data", "options", "reason"),
    [
        ({"noise": 0.5}, {}, "little noise"),
        ({"voxel_size": 50}, {}, "voxel size"),
        ({"voxel_size": 50}, {"init_from": SHIPPED_WEIGHTS}, "voxel size"),
        ({"voxel_size": 4}, {}, "too small"),
        ({}, {"prior": False}, "simulations"),
        ({}, {"width": 8}, "width"),
    ],
)
def test_where_the_general_model_does_not_suit_the_fit_starts_from_nothing(
    tmp_path, capfd, data, options, reason
):
    assert fitted(prepared(tmp_path, **data), **options, verbose=True).card.recipe == "matched"
    said = " ".join("".join(capfd.readouterr()).split())
    assert reason in said.partition("not from the general model")[2][:60]


@pytest.mark.parametrize(
    ("options", "fix"),
    [
        ({"recipe": "adapted", "width": 8}, "--recipe"),
        ({"init_from": SHIPPED_WEIGHTS, "prior": False}, "--init-from"),
        ({"resume_from_checkpoint": SHIPPED_WEIGHTS}, "without the checkpoint"),
    ],
)
def test_options_that_contradict_that_start_are_refused(noisy, options, fix):
    with pytest.raises(SettingsError, match=fix):
        fitted(noisy, **options)


def test_a_fit_goes_on_from_a_users_own_general_weights_or_from_another_fit(
    noisy, models, tmp_path
):
    for start in (shutil.copy(SHIPPED_WEIGHTS, tmp_path), models["adapted"]):
        assert fitted(noisy, init_from=start).card.recipe == "adapted"
