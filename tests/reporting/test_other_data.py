"""A fitted model on data that is unlike its own."""

import json
from pathlib import Path

import mrcfile
import numpy as np
import pytest
import torch

import ddw
from ddw.checkpoints.checkpoint import read_checkpoint
from ddw.physics.ctf import Ctf
from ddw.physics.fourier import filtered, radii
from ddw.physics.resampling import resampling_matrix
from tests.support import correlation, halves_in, rewritten

pytestmark = pytest.mark.slow


@pytest.fixture
def refine(good):
    def run(folder, **options):
        stated = {"mw_angle": 60, "beam_axis": "z", "tilt_axis": "y", "return_tomos": True}
        given = halves_in(folder) | stated | options
        return ddw.refine_tomogram(**given, model_checkpoint_file=good)[0].numpy()

    return run


def test_inverted_halves_give_the_inverted_result(good, refine, specimen, tmp_path):
    dark = rewritten(specimen, tmp_path / "dark", np.negative)
    (output,) = ddw.run(dark / "even.mrc", dark / "odd.mrc", project_dir=tmp_path, model=good)
    plain, report = refine(specimen), json.loads((tmp_path / "report.json").read_text())
    assert np.abs(mrcfile.read(output) + plain).max() < 1e-3 * plain.std()
    assert (report["verdict"], report["tomograms"][0]["adapted"]) == ("fine", ["inverted"])
    assert "input was inverted" in report["methods"]


def test_a_fit_from_weights_of_the_other_contrast_keeps_what_they_learned(good, specimen, tmp_path):
    dark = rewritten(specimen, tmp_path / "dark", np.negative)
    options = {"subtomo_size": 16, "seed": 0, "project_dir": tmp_path, "verbose": False}
    ddw.prepare_data(**halves_in(dark), mw_angle=60, **options)
    last = ddw.fit_model(init_from=good, num_epochs=1, **options)
    assert read_checkpoint(Path(last)).card.inverted


def test_the_methods_tell_of_a_start_after_a_resume_and_elsewhere(good, specimen, tmp_path):
    options = {"subtomo_size": 16, "project_dir": tmp_path, "verbose": False}
    ddw.prepare_data(**halves_in(specimen), mw_angle=60, **options)
    first = ddw.fit_model(init_from=good, num_epochs=1, **options)
    last = ddw.fit_model(resume_from_checkpoint=first, num_epochs=2, **options)
    ddw.run(specimen / "even.mrc", specimen / "odd.mrc", project_dir=tmp_path / "p", model=last)
    methods = json.loads((tmp_path / "p/report.json").read_text())["methods"]
    assert "in another project, from the weights of an earlier model" in methods


def finer(volume):
    for axis, length in enumerate(volume.shape):
        matrix = resampling_matrix(length, round(1.5 * length), 1 / 1.5)
        volume = np.moveaxis(np.tensordot(matrix, volume, (1, axis)), 0, axis)
    return volume


def test_other_voxels_give_the_same_specimen_on_their_own_grid(refine, specimen, tmp_path):
    folder = rewritten(specimen, tmp_path / "fine", finer, voxel_size=12.5 / 1.5)
    result, expected = refine(folder, output_dir=tmp_path), finer(refine(specimen))
    assert (result - expected).std() < 0.15 * expected.std()
    with mrcfile.open(tmp_path / "even+odd_refined.mrc") as file:
        assert (file.data.shape, file.voxel_size.x) == ((60, 96, 120), pytest.approx(12.5 / 1.5))


def test_filtered_halves_give_the_filtered_result(refine, specimen, tmp_path):
    def deconvolved(volume):
        return filtered(torch.tensor(volume), torch.exp(-6 * radii(volume.shape))).numpy()

    result, expected = refine(rewritten(specimen, tmp_path, deconvolved)), refine(specimen)
    assert correlation(result, deconvolved(expected)) > 0.97


def test_other_tilts_axes_and_contrast_with_a_ctf_or_other_voxels(good, tmp_path):
    shape, ctf = (40, 64, 80), Ctf(defocus_um=8, voxel_size=12.5)
    ddw.simulate(tmp_path, shape=shape, tilts=[-46, 64, 2], snr=1.5, seed=5, verbose=False)
    truth = -mrcfile.read(tmp_path / "truth.mrc").transpose(1, 0, 2)

    def recorded(volume):
        return filtered(torch.tensor(volume), -ctf.at(radii(shape))).transpose(0, 1).numpy()

    def score(folder, truth=truth, **options):
        given = halves_in(folder) | options | {"model_checkpoint_file": good, "return_tomos": True}
        return correlation(ddw.refine_tomogram(**given)[0], truth)

    plain = rewritten(tmp_path, tmp_path / "plain", lambda volume: -volume.transpose(1, 0, 2))
    mean = sum(mrcfile.read(plain / name) for name in ("even.mrc", "odd.mrc"))
    corrected = score(rewritten(tmp_path, tmp_path / "ctf", recorded), defocus_um=ctf.defocus_um)
    assert (best := score(plain)) > correlation(mean, truth) + 0.03
    assert corrected > best - 0.05
    assert score(rewritten(plain, tmp_path / "fine", finer, 12.5 / 1.5), finer(truth)) > best - 0.02
