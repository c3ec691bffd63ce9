"""The benchmarks, on volumes whose answers are known."""

import shlex
import subprocess
import sys
from pathlib import Path

import mrcfile
import numpy as np
import pytest
import torch
from scipy import ndimage

from benchmarks import restoring, scores, tasks
from benchmarks.samples import Sample
from benchmarks.withheld import withhold
from ddw.physics.projection import project

KZ, KY, KX = np.ix_(*[np.fft.fftfreq(40)] * 3)
RADIUS = np.sqrt(KZ**2 + KY**2 + KX**2)


def noise(seed, shape=(40, 40, 40)):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def mixed(where, inside, outside):
    """One volume's frequencies in a region, and another's elsewhere."""
    return np.fft.ifftn(np.where(where, np.fft.fftn(inside), np.fft.fftn(outside))).real


def test_correlations_tell_the_wedge_from_the_measured_region_at_any_scale():
    volume = mixed(abs(KZ) <= abs(KX) * np.tan(np.radians(60)), noise(0), noise(1))
    found = scores.scores(noise(0), volume, -60, 60)
    expected = {"cc": 0.7, "cc_measured": 1, "cc_wedge": 0, "fsc": 2 / 3}
    assert found == pytest.approx(expected, abs=0.05)
    assert scores.scores(noise(0), 1e-12 * (volume + 50), -60, 60) == pytest.approx(found, abs=1e-4)


def test_the_resolution_is_where_the_truth_ends():
    volume = mixed(RADIUS < 0.25, noise(0), noise(1))
    assert scores.resolution(noise(0), volume, 10) == pytest.approx(40, abs=0.5)


def test_cap_contrast_is_a_ratio_of_slopes():
    caps = noise(1) > 0
    volume = noise(0) * np.where(caps, 1, 4) + 7
    assert scores.cap_contrast(noise(0), volume, caps, ~caps) == pytest.approx(0.25)


def test_the_wiener_filter_beats_the_best_blur_which_beats_other_blurs():
    truth = ndimage.gaussian_filter(noise(0), 1.5, mode="wrap")
    volume = truth + 4 * truth.std() * noise(1)
    others = [ndimage.gaussian_filter(volume, sigma, mode="wrap") for sigma in (0, 0.8, 2.5)]
    filtered = scores.wiener_filtered(truth, volume, -60, 60)
    wiener, *blurs = (scores.scores(truth, v, -60, 60)["cc"] for v in (filtered, *others))
    assert wiener > scores.best_blur(truth, volume, -60, 60)["cc"] > max(blurs)


def test_only_a_filled_wedge_agrees_with_withheld_tilts(tmp_path):
    truth, tilts = np.pad(noise(0, (24, 32, 24)), [(4,), (0,), (4,)]), np.arange(-70, 71, 2)
    images = project(torch.tensor(truth), tilts.tolist(), 52)[..., 10:-10].contiguous().numpy()
    mrcfile.write(tmp_path / "series.mrc", images, voxel_size=30)
    np.savetxt(tmp_path / "series.tlt", tilts)
    cell = Sample(withhold(tmp_path / "series.mrc", tmp_path / "series.tlt", tmp_path, 40, 32))
    assert cell.tilts == (-40, 40)
    assert min(cell.score(truth).values()) > 0.7
    assert max(cell.score(cell.baselines()["mean of the halves"]).values()) < 0.45


def test_picking_counts_missed_and_false_ribosomes():
    centres = 8 + 16 * np.argwhere(np.ones((2, 2, 2)))
    points = np.zeros((32, 32, 32))
    points[tuple(centres[:6].T)] = -np.arange(6, 0, -1)
    volume = ndimage.gaussian_filter(points, 2)
    assert tasks.picking_f1(volume, centres[:6], 20) == 1
    assert tasks.picking_f1(volume, centres[1:6], 20) == pytest.approx(10 / 11)
    assert tasks.picking_f1(volume, np.r_[centres[:6], [(16, 16, 16)]], 20) == pytest.approx(
        12 / 13
    )
    assert tasks.picking_f1(volume, centres[:6] + 2, 20) == 1
    assert tasks.picking_f1(volume, centres[:6] + 2, 20, tasks.CENTRED) == 0


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize("is_shown", [True, False])
def test_a_ribosome_that_a_face_cuts_is_neither_missed_nor_false(axis, is_shown):
    centres = np.roll([(16, 8, 8), (16, 24, 24), (1, 8, 24)], axis, 1)
    points = np.zeros((32, 32, 32))
    points[tuple(centres[:2].T)] = -1
    points[tuple(np.roll((30, 8, 24), axis))] = -2 * is_shown
    assert tasks.picking_f1(ndimage.gaussian_filter(points, 2, mode="wrap"), centres, 20) == 1


def test_picking_counts_molecules_of_the_right_size_alone():
    def balls(*places_and_radii):
        grid = np.moveaxis(np.indices((48, 48, 48)), 0, -1)
        return -1.0 * sum(np.linalg.norm(grid - at, axis=-1) < r for at, r in places_and_radii)

    molecules = [((10, 10, 10), 4), ((10, 34, 10), 4), ((10, 10, 34), 4)]
    large, tiny, invented = ((34, 34, 34), 8), ((34, 10, 10), 2), ((34, 10, 34), 5)
    specimen = balls(*molecules, large, tiny)
    assert tasks.molecules_f1(specimen, specimen, 10) == 1
    with_fewer = balls(*molecules[:2], large) + 0.1 * noise(0, specimen.shape)
    assert tasks.molecules_f1(with_fewer, specimen, 10) == pytest.approx(4 / 5)
    with_more = specimen + 3 * balls(invented)
    assert tasks.molecules_f1(with_more, specimen, 10) == pytest.approx(6 / 7)


def test_segmenting_finds_the_membrane_that_is_there():
    z, _, x = 20 * abs(np.indices((80, 8, 80)) - 40)
    volume = 0.2 * noise(0, z.shape) - (x <= 20)
    found = tasks.membranes_found(volume, {"sides": x < 60, "caps": z < 60}, 20)
    assert found["sides"] > 0.9
    assert found["caps"] < 0.1


@pytest.mark.slow
def test_the_table_lists_ddw_a_peer_and_a_finished_volume(phantom, tmp_path):
    copy = [sys.executable, "-c", "import shutil, sys; shutil.copy(*sys.argv[1:])"]
    words = [phantom, "--time-limit", "1s", "--out", tmp_path]
    words += ["--peer", f"copy={shlex.join(copy)} {{even}} {{out}}"]
    words += ["--result", f"perfect={phantom.parent}/{{name}}/truth.mrc"]
    command = [sys.executable, "-m", "benchmarks.quality", *words]
    subprocess.run(command, cwd=Path(__file__).parents[1], check=True)
    lines = (tmp_path / "quality.md").read_text().splitlines()[4:]
    cc = {line.split("|")[1].strip(): float(line.split("|")[2]) for line in lines}
    assert cc["perfect"] == 1
    assert cc["copy"] < cc["mean of the halves"] < cc["best Gaussian blur"]
    assert 0 < cc["`ddw run`"] < 1


@pytest.mark.slow
def test_measuring_and_restoring_each_read_the_halves_once(capsys):
    restoring.reads((32, 64, 64))
    said = capsys.readouterr().out
    assert "ddw.tomograms.scan: 1.00 times" in said
    assert "ddw.inference.inputs: 1.00 times" in said
