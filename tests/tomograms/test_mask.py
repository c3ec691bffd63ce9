from types import SimpleNamespace

import mrcfile
import numpy as np
import pytest
import torch

import ddw
from ddw.physics.projection import detector_width, project, reconstruct
from ddw.preparing.masks import candidates_in_specimen
from ddw.preparing.selection import grid_corners, split_corners
from ddw.recipes.adapted import Adapted
from ddw.settings.groups import Halves
from ddw.settings.stages import Cutting
from ddw.simulating.specimen import specimen
from ddw.subtomos.manifest import read_manifest
from ddw.surveying.proposal import subtomo_options
from ddw.tomograms.opening import open_tomogram
from tests.specimens import recorded, written


@pytest.mark.parametrize(("sign", "halves"), [(1, 2), (-1, 2), (-1, 1)])
def test_the_mask_finds_a_specimen_in_a_mostly_empty_tomogram(tmp_path, sign, halves):
    rng, tilts = np.random.default_rng(halves), list(range(-60, 61, 3))
    truth = np.zeros((48, 192, 64), "f4")
    truth[:, 24:72] = sign * specimen((48, 48, 64), rng)
    images = project(torch.from_numpy(truth), tilts, detector_width(48, 64))
    files = [tmp_path / f"{half}.mrc" for half in range(halves)]
    for file in files:
        noise = (
            images[:, 24:72].std() * 2 * torch.from_numpy(rng.standard_normal(images.shape, "f4"))
        )
        mrcfile.write(file, reconstruct(images + noise, tilts, 48, 64).numpy().copy())
    options = Halves(tomo0_files=files[:1], tomo1_files=files[1:], single=halves == 1)
    tomogram = open_tomogram(options, 0, tmp_path).measured()
    mask = tomogram.statistics.mask.read([range(length) for length in tomogram.shape]).numpy()
    assert mask[np.abs(truth) > 0.3].mean() > 0.9
    assert mask[:, 96:].mean() < 0.1


def mask_of(folder, halves, voxel_size):
    first, second = written(folder, halves, voxel_size)
    options = Halves(
        tomo0_files=[first], tomo1_files=[second], allow_uncorrelated=True, beam_axis="z"
    )
    return open_tomogram(options, 0, folder).measured()


@pytest.mark.parametrize("voxel_size", [7, 20])
def test_a_lump_of_ice_does_not_take_the_mask_from_a_faint_crowded_specimen(tmp_path, voxel_size):
    crowded = specimen((48, 96, 96), np.random.default_rng(0))
    halves, ice = recorded(crowded, 4, by_tilt=True), np.zeros_like(crowded)
    ice[32:, 10:30, 10:30] = 5
    mask = mask_of(tmp_path, halves + recorded(ice, 0, by_tilt=True), voxel_size).statistics.mask
    assert mask.read([range(n) for n in crowded.shape])[crowded > 0.3].mean() > 0.8


def test_pure_noise_is_fitted_whole_and_not_in_silence(tmp_path, capsys):
    halves = np.random.default_rng(0).normal(size=(2, 48, 64, 64))
    tomogram, cutting = (
        mask_of(tmp_path, halves, 10),
        Cutting(subtomo_size=16, project_dir=tmp_path),
    )
    found, *_ = candidates_in_specimen(tomogram, cutting, tmp_path, ())
    assert len(found.corners) == len(grid_corners(tomogram.shape, cutting, ""))
    assert "too faint to be outlined, so the fit uses the whole volume" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("mask", [True, False])
def test_validation_lies_on_a_specimen_that_leaves_the_corners_empty(tmp_path, mask):
    truth = np.zeros((24, 48, 192), "f4")
    truth[..., 56:136] = specimen((24, 48, 80), np.random.default_rng(0))
    quick = {"subtomo_size": 16, "width": 4, "num_epochs": 1, "report": False, "verbose": False}
    halves = written(tmp_path, recorded(truth, 1, by_tilt=False), 20)
    ddw.run(*halves, project_dir=tmp_path / "p", mask=mask, **quick)
    manifest = read_manifest(tmp_path / "p/subtomos")
    middles = [x + manifest.stored_edge / 2 for *_, x in manifest.subtomos["val"]]
    assert middles
    assert all(56 <= middle <= 136 for middle in middles)


def test_a_small_tomogram_gets_subtomos_that_leave_most_of_it_to_the_fit(tmp_path):
    shape = (64, 96, 128)
    entries = [SimpleNamespace(data_box=list(map(range, shape)), voxel_size=10)]
    options = subtomo_options(entries, Adapted, "cpu", None)
    cutting, used = Cutting(project_dir=tmp_path, **options), np.zeros(shape, bool)
    split = split_corners(grid_corners(shape, cutting, ""), 256, cutting, 0)
    for corner in split["fitting"]:
        used[tuple(slice(at, at + cutting.stored_edge) for at in corner)] = True
    assert len(split["val"])
    assert used.mean() > 0.7


@pytest.mark.parametrize(
    ("voxel_sizes", "depth", "asked", "expected"),
    [
        ([10], 400, None, (56, 256)),
        ([12, 6], 400, None, (84, 76)),
        ([6], 400, 32, (32, 256)),
        ([6], 80, None, (56, 256)),
        ([28], 400, None, (40, 256)),
    ],
)
def test_subtomos_are_cut_for_the_voxels_that_the_fit_sees(voxel_sizes, depth, asked, expected):
    box = range(depth), range(900), range(900)
    entries = [SimpleNamespace(data_box=box, voxel_size=size) for size in voxel_sizes]
    options = subtomo_options(entries, Adapted, "cpu", asked)
    assert (options["subtomo_size"], options["max_subtomos"]) == expected


@pytest.mark.slow
def test_a_fit_on_a_handful_of_subtomos_gets_a_warning(phantom, tmp_path, capsys):
    halves = [mrcfile.read(phantom / name)[:24, :24] for name in ("even.mrc", "odd.mrc")]
    quick = {"mw_angle": 60, "width": 4, "num_epochs": 1, "report": False, "verbose": False}
    ddw.run(*written(tmp_path, halves), project_dir=tmp_path / "p", **quick)
    count = len(read_manifest(tmp_path / "p/subtomos").subtomos["fitting"])
    assert f"Only {count} subtomogram(s) are left for fitting" in capsys.readouterr().err
