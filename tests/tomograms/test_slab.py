import numpy as np
import pytest
import torch

import ddw
from ddw.tomograms.slab import Slab, find_slab, flaws


def cells(nm, about_y=0.0, about_x=0.0, seed=0, gain=1.0):
    """Halves in cells of 30 Å, whose signal fills a slab."""
    signal, *noises = torch.randn(3, 64, 48, 64, generator=torch.Generator().manual_seed(seed))
    z, y, x = (3.0 * (axis - axis.mean()) for axis in np.indices(signal.shape))
    along_x, along_y = np.tan(np.radians([about_y, about_x]))
    inside = abs(z - along_x * x - along_y * y) < nm / 2 * np.linalg.norm([1, along_x, along_y])
    return [gain * signal * torch.from_numpy(inside) + noise for noise in noises]


@pytest.mark.parametrize("seed", range(4))
def test_thickness_and_slope_are_found(seed):
    nm, *angles = np.random.default_rng(seed).uniform((60, -20, -8), (130, 20, 8))
    found = find_slab(cells(nm, *angles, seed), 30)
    slope = np.degrees(np.arctan(np.linalg.norm(np.tan(np.radians(angles)))))
    assert found.thickness_nm == pytest.approx(nm, rel=0.1)
    assert found.slope_degrees == pytest.approx(slope, abs=2)
    assert found.snr == pytest.approx(1, rel=0.25)


def test_gold_on_the_surface_and_a_blank_border_change_nothing():
    halves = cells(80)
    for half in halves:
        half[50:54, 10:14, 20:24] = half[49:53, 30:34, 40:44] = -30
        half[..., :8] = 0
    assert find_slab(halves, 30).thickness_nm == pytest.approx(80, rel=0.1)


def test_no_thickness_is_made_up():
    noise, everywhere = cells(80, gain=0), cells(1000)
    for halves in (noise, everywhere):
        assert find_slab(halves, 30)[:2] == (None, None)
        assert find_slab(halves, 30).snr < 0.2
    assert find_slab(cells(80)[:1], 30) == find_slab([noise[0][:2], noise[1][:2]], 30) == Slab()


def test_flaws_are_judged_against_the_good_tomograms_even_if_those_are_few():
    slabs = [Slab(70, 5, 0.8), Slab(140, 5, 0.4), Slab(300, 0, 0.5), *[Slab(snr=0.1)] * 20, Slab()]
    found = [flaw.partition(":")[0] for flaw in flaws(slabs)]
    assert found == ["", "", "Very thick", *["Weak signal"] * 20, ""]
    assert flaws([Slab(300, 0, 0.01)]) == [""]


@pytest.mark.slow
def test_the_real_cell_has_a_plausible_thickness(shared_data, tmp_path):
    """Mycoplasma pneumoniae is flattened to 100 to 200 nm in thin ice."""
    series = shared_data / "cell"
    files = series / "tilt_series.mrc", series / "angles.tlt"
    ddw.make_halves(*files, thickness=96, output_dir=tmp_path, verbose=False)
    (row,) = ddw.inspect(tmp_path / "even.mrc", tmp_path / "odd.mrc", verbose=False)["table"]
    assert 100 <= row["thickness_nm"] <= 200
