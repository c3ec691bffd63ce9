import itertools

import mrcfile
import numpy as np
import pytest
import torch

import ddw
from ddw.errors import InputError
from ddw.physics.agreement import Agreement
from ddw.physics.fourier import filtered, radii
from ddw.physics.wedge import Wedge
from ddw.simulating.specimen import specimen
from ddw.tomograms.examine import SIGNIFICANT
from tests.specimens import recorded, written
from tests.support import TINY_SUBTOMOS, halves_in, rewritten


def inspected(folder):
    return ddw.inspect(folder / "even.mrc", folder / "odd.mrc", verbose=False)


@pytest.mark.parametrize(
    ("tilts", "snr"),
    [((-45, 45, 3), 0.1), ((-70, 70, 2), 0.5), ((-48, 66, 3), 0.1), ((-60, 40, 2), 10)],
)
def test_axes_and_tilts_are_found_in_every_axis_order(tmp_path, tilts, snr):
    ddw.simulate(tmp_path, shape=[48, 64, 80], tilts=tilts, snr=snr, seed=7)
    for order in itertools.permutations(range(3)):
        found = inspected(
            rewritten(tmp_path, tmp_path / "turned", lambda v, o=order: v.transpose(o))
        )
        assert (found["beam_axis"], found["tilt_axis"]) == tuple(
            "zyx"[order.index(a)] for a in (0, 1)
        )
        assert (found["tilt_min"], found["tilt_max"]) == pytest.approx(tilts[:2], abs=3)


def test_the_real_cell_is_measured_from_its_tilt_series(shared_data, tmp_path):
    cell = shared_data / "cell"
    ddw.make_halves(
        cell / "tilt_series.mrc", cell / "angles.tlt", thickness=72, output_dir=tmp_path
    )
    found = inspected(tmp_path)
    assert (found["beam_axis"], found["tilt_axis"], found["shape"]) == ("z", "y", [72, 192, 216])
    assert (found["tilt_min"], found["tilt_max"]) == pytest.approx((-60, 60), abs=3)
    assert found["halves_share_signal"]


def test_a_tomogram_without_a_wedge_is_not_guessed_at(phantom, capsys):
    assert ddw.inspect(phantom / "truth.mrc")["beam_axis"] is None
    assert "cannot tell" in capsys.readouterr().out


def test_a_real_dual_axis_tomogram_is_not_guessed_at(shared_data):
    assert ddw.inspect(shared_data / "formats" / "imod_bytes_no_map_id.rec")["tilt_min"] is None


def test_halves_of_different_tomograms_need_a_flag(phantom, tmp_path):
    ddw.simulate(tmp_path, shape=[32, 48, 56], snr=2, seed=2)
    options = TINY_SUBTOMOS | halves_in(phantom) | {"tomo1_files": [tmp_path / "odd.mrc"]}
    with pytest.raises(InputError, match=r"share no signal.*--allow-uncorrelated"):
        ddw.prepare_data(**options, project_dir=tmp_path)
    ddw.prepare_data(**options, project_dir=tmp_path, allow_uncorrelated=True)
    assert (tmp_path / "subtomos" / "manifest.json").exists()


@pytest.mark.parametrize("seed", range(3))
def test_a_faint_specimen_shows_on_the_tilt_axis_and_a_shared_outline_does_not_count(seed):
    generator = torch.Generator().manual_seed(seed)
    noise = torch.randn(2, 48, 128, 48, generator=generator)
    z, y, x = torch.meshgrid(*(torch.linspace(-1, 1, n) for n in noise.shape[1:]), indexing="ij")
    slab = (z.abs() < 0.5) * (3 + y) + 2 * y**2 + (x > 0.9)
    shared = 0.1 * torch.randn(128, 1, generator=generator), slab
    faint, outline = (Agreement.of([noise + one], torch.tensor([0.0, 1, 0])) for one in shared)
    assert outline.significance < SIGNIFICANT < faint.significance


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda even: even * 2 + 1, "same data"),
        (lambda even: even[:, :-1], "has shape"),
        (np.ones_like, "Every voxel of .*odd.mrc is 1"),
    ],
)
def test_what_cannot_be_a_second_half_is_refused_before_any_work(phantom, tmp_path, change, words):
    mrcfile.write(tmp_path / "odd.mrc", change(mrcfile.read(phantom / "even.mrc")))
    options = TINY_SUBTOMOS | halves_in(phantom) | {"tomo1_files": [tmp_path / "odd.mrc"]}
    with pytest.raises(InputError, match=words):
        ddw.prepare_data(**options, project_dir=tmp_path)
    assert not list(tmp_path.rglob("*.pt"))


@pytest.mark.parametrize("noise", [0, 0.03, 0.3, 3, 10])
def test_the_wedge_of_halves_split_by_tilt_is_found_at_any_noise(tmp_path, noise):
    halves = recorded(specimen((48, 48, 80), np.random.default_rng(4)), noise, by_tilt=True)
    found = ddw.inspect(*written(tmp_path, halves), verbose=False)
    assert (found["beam_axis"], found["tilt_axis"]) == ("z", "y")
    assert (found["tilt_min"], found["tilt_max"]) == pytest.approx((-60, 60), abs=3)


@pytest.mark.parametrize(("voxel_size", "binning"), [(4, 3), (20, 1)])
def test_inspect_says_where_the_signal_ends_and_if_binning_helps(tmp_path, voxel_size, binning):
    shape, generator = (48, 64, 64), torch.Generator().manual_seed(0)
    signal, *noise = torch.randn(3, *shape, generator=generator)
    signal = filtered(signal, (radii(shape) < 0.0625).float())
    halves = filtered(torch.stack(noise) + 3 * signal, Wedge(-60, 60).mask(shape))
    found = ddw.inspect(*written(tmp_path, halves, voxel_size), verbose=False)
    assert found["signal_down_to_angstrom"] == pytest.approx(16 * voxel_size, rel=0.25)
    assert found["suggested_binning"] == binning
    found = ddw.inspect(*written(tmp_path, noise, voxel_size), verbose=False)
    assert "share no signal" in found["judgement"]
