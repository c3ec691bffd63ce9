"""Gold beads: finding them at real dose, and what becomes of them in a result."""

import mrcfile
import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

import ddw
from ddw.physics.outliers import MARGIN
from ddw.settings.groups import Halves
from ddw.simulating.specimen import specimen
from ddw.tomograms.opening import open_tomogram
from tests.specimens import recorded, written

SHAPE = (48, 112, 96)
CENTRES = np.array([(10, 16, 22), (36, 44, 56)])


def distances(centre):
    return np.linalg.norm(np.indices(SHAPE) - np.reshape(centre, (3, 1, 1, 1)), axis=0)


def with_and_without_gold(voxel_size):
    """Beads of 10 nm, in noise that hides the specimen in single voxels."""
    plain = recorded(specimen(SHAPE, np.random.default_rng(0)), 6, by_tilt=True)
    gold = sum(np.clip(50 / voxel_size - distances(centre) + 0.5, 0, 1) for centre in CENTRES)
    gold = recorded(gold.astype("f4"), 0, by_tilt=True)
    return plain + gold * (6 * plain.std()), plain


def statistics(first, second):
    options = Halves(tomo0_files=[first], tomo1_files=[second])
    return open_tomogram(options, 0, first.parent).measured().statistics


@pytest.mark.parametrize(("voxel_size", "sign"), [(10, -1), (20, 1)])
def test_beads_are_found_with_their_size_and_nothing_else_is(tmp_path, voxel_size, sign):
    beaded, plain = with_and_without_gold(voxel_size)
    beads = np.array(sorted(statistics(*written(tmp_path, sign * beaded, voxel_size)).beads))
    assert beads[:, :3] == pytest.approx(CENTRES, abs=15 / voxel_size)
    assert beads[:, 3] * voxel_size == pytest.approx(60, abs=15)
    assert not statistics(*written(tmp_path, sign * plain, voxel_size)).beads


@pytest.mark.parametrize("step", [(0, 0, 10), (0, 10, 0), (7, 0, 7), (4, 7, 6)])
def test_beads_that_touch_are_all_covered(tmp_path, step):
    away = np.min([distances(np.multiply(step, n) + CENTRES[0]) for n in range(3)], axis=0)
    _, plain = with_and_without_gold(10)
    gold = recorded(np.clip(5 - away, 0, 1).astype("f4"), 0, by_tilt=True)
    wide = np.concatenate([plain + gold * (6 * plain.std()), plain, plain], axis=3)
    beads = statistics(*written(tmp_path, wide, 10)).beads
    hidden = np.any([distances(bead[:3]) < bead.radius + MARGIN for bead in beads], axis=0)
    assert hidden[away < 4.5].mean() > 0.9
    assert hidden[away > 12].sum() == 0


@pytest.mark.slow
def test_the_real_cell_at_10_angstrom_has_five_beads_and_fills_its_mask(
    shared_data, tmp_path, capsys
):
    band = mrcfile.read(shared_data / "cell/tilt_series_10A.mrc")[:, 6:70]
    mrcfile.write(tmp_path / "band.mrc", band, voxel_size=10)
    angles = shared_data / "cell/angles.tlt"
    ddw.make_halves(tmp_path / "band.mrc", angles, thickness=208, output_dir=tmp_path)
    found = statistics(tmp_path / "even.mrc", tmp_path / "odd.mrc")
    darkest = np.array([(51, 74), (33, 159), (12, 199), (12, 338), (29, 337)])  # y and x
    apart = np.abs(np.array(found.beads)[:, None, 1:3] - darkest).max(axis=2)
    assert len(found.beads) == 5
    assert apart.min(axis=0).max() < 2
    assert found.mask.extent == "specimen"
    assert found.mask.read([range(50, 160), range(64), range(140, 520)]).mean() > 0.85
    assert "aligned" not in capsys.readouterr().err


@pytest.mark.slow
def test_a_bead_blends_into_the_result_or_is_erased(models, tmp_path):
    beaded, plain = with_and_without_gold(12.5)

    def refined(halves, **options):
        first, second = written(tmp_path, halves)
        (result,) = ddw.refine_tomogram(
            tomo0_files=[first],
            tomo1_files=[second],
            model_checkpoint_file=models["matched"],
            return_tomos=True,
            **options,
        )
        return result.numpy()

    def roughness(volume):
        return (volume - gaussian_filter(volume, 0.7))[rim].std()

    away = distances(CENTRES[1])
    core, rim = away < 2.5, (away > 6) & (away < 8)
    without, kept, erased = refined(plain), refined(beaded), refined(beaded, erase_beads=True)
    added = (beaded - plain).mean(0).numpy()[core].mean()
    assert (kept - without)[core].mean() == pytest.approx(added, rel=0.25)
    assert abs((erased - without)[core].mean()) < 0.1 * added
    assert roughness(kept) < 0.5 * roughness(plain.mean(0).numpy())
