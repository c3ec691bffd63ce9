"""A strong, smooth background is hidden from the network, and comes back in the result."""

import mrcfile
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ddw
from ddw.models.general import SHIPPED_WEIGHTS
from ddw.settings.groups import Halves
from ddw.tomograms.opening import open_tomogram
from ddw.volumes.volume import whole_box
from tests.specimens import SHAPE, balls_and_bilayer, halves_of, written
from tests.support import correlation, use_thin_slabs


@pytest.fixture(scope="module")
def specimen():
    return halves_of(balls_and_bilayer(), 12)


def uneven(shape):
    z, y, x = np.indices(shape)
    return np.float32(np.sin(x / 60) + np.cos(y / 40) + z / 200)


def measured(folder, halves, voxel_size=10):
    even, odd = written(folder, halves, voxel_size)
    stated = {"mw_angle": 60, "beam_axis": "z", "tilt_axis": "y", "allow_uncorrelated": True}
    options = Halves(tomo0_files=[even], tomo1_files=[odd], **stated)
    return open_tomogram(options, 0, folder).measured()


def noise(shape):
    return np.random.default_rng(0).standard_normal((2, *shape), np.float32)


@pytest.mark.parametrize("shape", [(32, 120, 120), (30, 121, 127), (5, 50, 203)])
@pytest.mark.parametrize("blank_corner", [False, True])
def test_nothing_of_it_is_left_in_what_is_read_or_measured(tmp_path, shape, blank_corner):
    _, y, x = np.indices(shape)
    held = x + 0.3 * y >= 40 * blank_corner
    tomogram = measured(tmp_path, (noise(shape) + 3 * uneven(shape)) * held)
    found, read = tomogram.statistics, tomogram.read(0, whole_box(shape)).numpy()
    assert (read - noise(shape)[0])[held].std() < 0.08
    assert tomogram.scale.deviation == pytest.approx(1, abs=0.1)
    assert not found.beads
    assert found.reliability < 0.2


@settings(max_examples=25)
@given(st.tuples(*(st.integers(8, length) for length in SHAPE)), st.sampled_from([3, 5, 10, 20]))
def test_no_crop_of_a_specimen_is_taken_for_one(tmp_path_factory, specimen, shape, voxel_size):
    crops = [half[tuple(slice(-length, None) for length in shape)] for half in specimen]
    assert not measured(tmp_path_factory.mktemp("crop"), crops, voxel_size).statistics.background


def test_one_dense_object_is_no_background(tmp_path):
    halves = noise((48, 48, 240))
    halves[:, 16:32, 16:32, :20] += 3
    assert not measured(tmp_path, halves).statistics.background


@pytest.mark.slow
def test_it_does_not_decide_the_contrast_of_an_export(tmp_path, specimen):
    bowl = 3 * specimen[0].std() * np.linspace(-1, 1, SHAPE[2]) ** 2
    halves = written(tmp_path, [half + bowl for half in specimen], 10)
    (result,) = ddw.run(*halves, project_dir=tmp_path / "p", fit=False)
    (export,) = ddw.export(project_dir=tmp_path / "p", to="warp", output_dir=tmp_path / "warp")
    assert correlation(mrcfile.read(export), mrcfile.read(result)) < -0.99


@pytest.mark.slow
@pytest.mark.parametrize("gain", [1, 3])
def test_each_result_is_the_plain_one_with_the_background(tmp_path, monkeypatch, specimen, gain):
    def restored(name, added):
        even, odd = written(tmp_path / name, [halves[0] + added, gain * (halves[1] + added)], 10)
        options = {"model_checkpoint_file": SHIPPED_WEIGHTS, "separate_halves": True}
        return ddw.refine_tomogram(tomo0_files=even, tomo1_files=odd, **options, return_tomos=True)

    halves = specimen
    background = uneven(SHAPE) * halves[0].std()
    use_thin_slabs(monkeypatch)
    results = zip(restored("plain", 0), restored("uneven", background), (1, 1, gain), strict=True)
    for plain, result, unit in results:
        assert correlation(result.numpy() - unit * background, plain.numpy()) > 0.95
