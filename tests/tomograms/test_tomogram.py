import mrcfile
import pytest
import torch

import ddw
from ddw.distributed.world import World
from ddw.settings.groups import Halves
from ddw.tomograms import scan
from ddw.tomograms.opening import open_tomogram
from tests.support import halves_in


def pair_of(tmp_path, **options):
    return open_tomogram(Halves(**options), 0, tmp_path).measured()


def test_a_box_reads_the_same_as_the_whole_with_a_ctf_and_stand_in_halves(phantom, tmp_path):
    pair = pair_of(tmp_path, tomo0_files=[phantom / "even.mrc"], single=True, defocus_um=4)
    whole = pair.halves([range(length) for length in pair.shape])
    part = pair.halves([range(3, 20), range(30, 48), range(7, 9)])
    assert torch.allclose(part, whole[:, 3:20, 30:48, 7:9], atol=1e-4 * float(whole.std()))


@pytest.mark.parametrize("sections", [1, 2, 7])
def test_a_scan_is_the_same_however_much_is_read_at_once(phantom, tmp_path, monkeypatch, sections):
    volume = pair_of(tmp_path, **halves_in(phantom)).volumes[0]
    whole = scan.scan(volume, 3, None, World())
    monkeypatch.setattr(scan, "SLAB_VOXELS", 4 * sections * 48 * 56)
    pieces = scan.scan(volume, 3, None, World())
    assert (pieces.digest, pieces.bulk_deviation) == (
        whole.digest,
        pytest.approx(whole.bulk_deviation),
    )
    assert torch.allclose(pieces.cells, whole.cells, atol=1e-5 * float(whole.cells.std()))


def test_stand_in_halves_differ_as_much_as_real_ones(phantom, tmp_path):
    even, odd = (mrcfile.read(phantom / name) for name in ("even.mrc", "odd.mrc"))
    mrcfile.write(tmp_path / "mean.mrc", (even + odd) / 2)
    pair = pair_of(tmp_path, tomo0_files=[tmp_path / "mean.mrc"], single=True)
    first, second = pair.halves([range(length) for length in pair.shape])
    assert float((first - second).std()) == pytest.approx((even - odd).std(), rel=0.08)
    assert pair.scale.deviation == pytest.approx(
        pair_of(tmp_path, **halves_in(phantom)).scale.deviation, rel=0.1
    )


def test_a_stated_wedge_that_the_data_contradicts_gets_a_warning(phantom, tmp_path, capsys):
    assert pair_of(tmp_path, **halves_in(phantom), mw_angle=90).wedge.limits == (-45, 45)
    assert "-45.0° to +45.0°, but the data shows -" in capsys.readouterr().err


def test_an_angle_file_of_the_other_sign_leans_as_the_data_does(tmp_path):
    ddw.simulate(tmp_path, shape=[32, 40, 64], tilts=[-48, 66, 3])
    (tmp_path / "negated.tlt").write_text("-66\n0\n48\n")
    pair = pair_of(tmp_path, **halves_in(tmp_path), tilt_files=tmp_path / "negated.tlt")
    assert pair.wedge.limits == (-48, 66)


def test_warp_metadata_gives_a_ctf_that_is_flipped_already(phantom, shared_data, tmp_path):
    pair = pair_of(tmp_path, **halves_in(phantom), ctf_files=shared_data / "formats" / "warp.xml")
    assert pair.ctf.phase_flipped
    assert pair.ctf.defocus_um == pytest.approx(1.84, abs=0.1)


def test_the_scale_is_that_of_the_values_after_the_ctfs_inverse(phantom, tmp_path):
    pair = pair_of(tmp_path, **halves_in(phantom), defocus_um=1.5, voxel_size_angstrom=30)
    halves = pair.halves([range(length) for length in pair.shape])
    assert pair.scale.deviation == pytest.approx(
        float(halves.abs().quantile(0.995)) / 2.807, rel=0.1
    )
    assert pair.scale.deviation > 2 * pair.statistics.moments[0].deviation
