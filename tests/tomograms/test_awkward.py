"""Ordinary halves that something has happened to. They are low-passed, and stored as (y, z, x)."""

import mrcfile
import numpy as np
import pytest
import torch

import ddw
from ddw.errors import InputError
from ddw.physics.fourier import filtered, radii
from tests.specimens import written
from tests.support import correlation

QUICK = {"num_epochs": 2, "width": 4, "subtomo_size": 16, "seed": 0, "report": False}
INSIDE = np.s_[6:-6, :, 6:-6]


@pytest.fixture(scope="module")
def volumes(tmp_path_factory):
    folder, shape = tmp_path_factory.mktemp("lopsided"), (32, 48, 56)
    ddw.simulate(folder, shape=shape, tilts=[-46, 64, 2], snr=2, seed=1, verbose=False)
    stored = np.stack([mrcfile.read(folder / f"{name}.mrc") for name in ("truth", "even", "odd")])
    gain = 1 / (1 + (radii(shape) / 0.4) ** 8)
    return filtered(torch.from_numpy(stored), gain).transpose(1, 2).numpy()


@pytest.fixture(scope="module")
def halves(volumes):
    return volumes[1:]


def restored(folder, halves):
    (path,) = ddw.run(*written(folder, halves), project_dir=folder / "project", **QUICK)
    return mrcfile.read(path)


@pytest.fixture(scope="module")
def clean(halves, tmp_path_factory):
    return restored(tmp_path_factory.mktemp("clean"), halves)


@pytest.mark.slow
@pytest.mark.parametrize(("gain", "offset"), [(1, 1), (10, 0)])
def test_a_half_in_other_units_gives_the_clean_result(
    halves, clean, tmp_path, capsys, gain, offset
):
    even, odd = halves
    result = restored(tmp_path, [even, gain * odd + offset * even.std()])
    assert (result - clean).std() < 0.1 * clean.std()
    assert result.mean() == pytest.approx(clean.mean(), abs=0.05 * float(clean.std()))
    assert "odd.mrc has another mean or deviation" in "".join(capsys.readouterr())


@pytest.mark.slow
def test_a_border_of_zeros_stays_and_does_not_spoil_the_rest(halves, clean, volumes, tmp_path):
    inside, truth = np.zeros(clean.shape, bool), volumes[0]
    inside[INSIDE] = True
    result = restored(tmp_path, [(half + 20 * half.std()) * inside for half in halves])
    assert not result[~inside].any()
    own, best = (correlation(one[INSIDE], truth[INSIDE]) for one in (result, clean))
    assert own > best - 0.03


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda even, odd: (even, np.roll(odd, 2, 2)), r"shifted .* \+2 along x"),
        (lambda even, odd: (even, (even + odd) / 2), "odd.mrc seems to be the whole tomogram"),
        (lambda even, odd: (even + odd, odd), "even.mrc seems to be the whole tomogram"),
        (lambda even, odd: (0 * even, 0 * odd), "even.mrc is 0, so it is blank"),
    ],
)
def test_the_cause_is_named_before_the_fit(halves, tmp_path, change, words):
    with pytest.raises(InputError, match=words):
        restored(tmp_path, change(*halves))
    assert not list(tmp_path.rglob("*.pt"))


def test_inspect_names_a_shift_and_a_blank_volume(halves, tmp_path):
    even, odd = halves
    found = ddw.inspect(*written(tmp_path, (even, np.roll(odd, 2, 2))), verbose=False)
    assert "+2 along x" in found["judgement"]
    with pytest.raises(InputError, match="blank"):
        ddw.inspect(*written(tmp_path, (0 * even, 0 * odd)))


def test_headers_that_disagree_get_a_message_with_both_sizes(halves, tmp_path, capsys):
    paths = written(tmp_path, halves, 10)
    mrcfile.write(paths[1], halves[1], True, 5)
    assert ddw.inspect(*paths)["voxel_size"] == 10
    assert f"10 Å, but that of {paths[1]} has 5 Å" in capsys.readouterr().err


def test_oblong_voxels_get_a_message_with_their_sizes(halves, tmp_path, capsys):
    ddw.inspect(*written(tmp_path, halves, (10, 10, 20)))
    assert "10 × 10 × 20 Å" in capsys.readouterr().err
