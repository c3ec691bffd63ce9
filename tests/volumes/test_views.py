import json
import shutil
from dataclasses import replace

import mrcfile
import numpy as np
import pytest

import ddw
from ddw.formats.mrc import MrcFile, Placement, write_volume
from ddw.physics.resampling import resampling_matrix
from ddw.settings.groups import Viewing
from ddw.tomograms.blank import Blanks
from ddw.tomograms.tomogram import Tomogram
from ddw.tomograms.viewing import on_grid_of, viewed
from ddw.volumes import views
from ddw.volumes.volume import Axes, Volume, slabs
from tests.support import correlation, halves_in

PLACED = Placement((5.0,) * 3, (100.0, -40.0, 7.5))
VIEWS = [
    {"bin": 2},
    {"bin": 1.5, "region": "x=9:47"},
    {"resample_angstrom": 8.3},
    {"resample_angstrom": 4},
    {"region": "x=11:45, Z=3:30"},
]


def view_of(folder, values, placement=PLACED, blank=(), **options):
    write_volume(folder / "a.mrc", values.astype(np.float32), placement, "test")
    source = MrcFile.open(folder / "a.mrc")
    whole = Tomogram(
        ("a.mrc",), (Volume(source, Axes()),), voxel_size=source.voxel_size, blanks=Blanks(blank)
    )
    return viewed(whole, Viewing(**options), folder / "staging")


def marker(shape, zyx, width=3.0):
    grid = np.indices(shape) - np.reshape(zyx, (3, 1, 1, 1))
    return np.exp(-(grid**2).sum(0) / (2 * width**2))


def position(values, size, origin):
    """The xyz centre of the brightest blob, in ångström."""
    weights = np.clip(values - values.max() / 2, 0, None) ** 2
    centre = (np.indices(values.shape) * weights).sum((1, 2, 3)) / weights.sum()
    return np.add(origin, centre[::-1] * size)


def test_resampling_is_fourier_cropping_of_the_mirrored_line():
    line = np.random.default_rng(0).normal(size=48)
    cropped = np.fft.rfft(np.r_[line, line[::-1]])[:17]
    cropped[-1] = 0
    expected = np.fft.irfft(cropped)[:16] / 3
    np.testing.assert_allclose(resampling_matrix(48, 16, 3) @ line, expected, atol=1e-6)


@pytest.mark.parametrize("options", VIEWS)
def test_a_marker_keeps_its_place(tmp_path, options):
    tomogram = view_of(tmp_path, marker((33, 41, 50), (15, 22, 30)), **options)
    source = tomogram.volumes[0].source
    assert source.placement.voxel_size == pytest.approx([tomogram.voxel_size] * 3)
    found = position(source.read(), tomogram.voxel_size, source.placement.origin)
    np.testing.assert_allclose(found, [100 + 150, -40 + 110, 7.5 + 75], atol=0.5)


def test_start_indices_and_swapped_axes_go_into_the_origin(tmp_path):
    placement = replace(PLACED, origin=(0, 0, 0), start=(4, -2, 1), axis_map=(1, 3, 2))
    source = view_of(tmp_path, np.ones((20, 20, 20)), placement, region="y=6:16").volumes[0].source
    assert source.placement == Placement((5.0,) * 3, (20, 5, 20), (0, 0, 0), (1, 3, 2))


def test_small_blocks_give_the_same_voxels(tmp_path, monkeypatch):
    values = np.random.default_rng(0).normal(1000, 1, (21, 30, 26))
    whole = view_of(tmp_path, values, bin=1.7).volumes[0].source.read()
    shutil.rmtree(tmp_path / "staging")
    monkeypatch.setattr(views, "SLAB_VOXELS", 2000)
    monkeypatch.setattr(views, "slabs", lambda shape: slabs(shape, 2000))
    np.testing.assert_allclose(view_of(tmp_path, values, bin=1.7).volumes[0].source.read(), whole)
    assert whole.std() == pytest.approx(1.7**-1.5, rel=0.15)


def test_a_blank_border_stays_blank_and_does_not_ring(tmp_path):
    values = np.pad(np.random.default_rng(0).normal(1000, 1, (24, 24, 24)), 6)
    binned = view_of(tmp_path, values, blank=(0.0,), bin=2).volumes[0].source.read()
    inner = binned[3:15, 3:15, 3:15]
    assert np.abs(inner - 1000).max() < 2
    assert np.count_nonzero(binned) == inner.size


def test_a_mask_of_the_files_follows_the_view(tmp_path):
    mask = (np.random.default_rng(0).random((20, 24, 40)) > 0.5).astype(np.float32)
    tomogram = view_of(tmp_path, mask, bin=2, region="x=8:40")
    seen = on_grid_of(tomogram, MrcFile.open(tmp_path / "a.mrc"))
    np.testing.assert_array_equal(seen.read(), mask[::2, ::2, 8::2])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"region": "0:10,0:10"}, "--region is .* x=100:300"),
        ({"region": "x=20:10"}, "end after its start"),
        ({"region": "x=0:57"}, "within x=0:56"),
        ({"bin": 8}, "would become 4 × 6 × 7"),
        ({"bin": 2, "resample_angstrom": 20}, "not both"),
        ({"resample_angstrom": 1}, "at least 3.125"),
    ],
)
def test_impossible_views_are_refused(phantom, options, message):
    with pytest.raises(ddw.DdwError, match=message):
        ddw.inspect(phantom / "even.mrc", phantom / "odd.mrc", **options)


@pytest.mark.slow
def test_results_are_in_register_and_do_not_replace_each_other(phantom, models, tmp_path, capsys):
    for name in ("even.mrc", "odd.mrc"):
        values = mrcfile.read(phantom / name)
        values = values + 12 * values.std() * marker(values.shape, (16, 20, 34))
        write_volume(
            tmp_path / name, np.float32(values), replace(PLACED, voxel_size=(6.25,) * 3), ""
        )
    options = halves_in(tmp_path) | {"model_checkpoint_file": models["matched"], "mw_angle": 60}
    for view in ({}, {"bin": 2}, {"resample_angstrom": 9}, {"region": "x=18:56,y=4:40"}):
        ddw.refine_tomogram(**options, **view, project_dir=tmp_path / "p")
    assert "is resampled to 12.5 Å" in capsys.readouterr().err
    for tag in ("", "_bin2", "_9.00Apx", "_x18-56_y4-40"):
        with mrcfile.open(tmp_path / f"p/refined_tomograms/even+odd_refined{tag}.mrc") as file:
            found = position(file.data, float(file.voxel_size.x), file.header.origin.item())
        np.testing.assert_allclose(found, position(values, 6.25, PLACED.origin), atol=1.5)


@pytest.mark.slow
def test_a_binned_project_keeps_its_fit_and_reports_later(phantom, tmp_path):
    halves, project = (phantom / "even.mrc", phantom / "odd.mrc"), tmp_path / "p"
    options = {"project_dir": project, "num_epochs": 1, "width": 4, "report": False}
    (result,) = ddw.run(*halves, **options, bin=1.25, check_result=False)
    truth = view_of(tmp_path, mrcfile.read(phantom / "truth.mrc"), bin=1.25).volumes[0].source
    assert correlation(mrcfile.read(result), truth.read()) > 0.3
    for change, fact in (({}, "binning"), ({"bin": 1.25, "region": "x=0:40"}, "region")):
        with pytest.raises(ddw.SettingsError, match=f"the {fact} of .* changed.*--refit"):
            ddw.run(*halves, **options, **change)
    shutil.rmtree(project / ".ddw-staging")
    ddw.report(project_dir=project)
    (reported,) = json.loads((project / "report.json").read_text())["tomograms"]
    assert reported["shape"] == [26, 38, 45]
    ddw.run(*halves, **options, resample_angstrom=15.625)
    assert [folder.name for folder in (project / "logs").glob("version*")] == ["version_0"]
