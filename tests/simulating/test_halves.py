import mrcfile
import numpy as np
import pytest
import torch

import ddw
from ddw.errors import DdwError
from ddw.physics.projection import detector_width, project
from tests.support import contents, correlation


def test_a_phantom_follows_its_seed_and_is_not_overwritten(phantom, tmp_path):
    ddw.simulate(tmp_path, shape=[32, 48, 56], snr=2, seed=1)
    assert contents(tmp_path) == contents(phantom)
    with pytest.raises(DdwError, match="--overwrite"):
        ddw.simulate(tmp_path)


def test_halves_of_a_tilt_series_show_the_specimen(phantom, tmp_path, capsys):
    truth, tilts = mrcfile.read(phantom / "truth.mrc"), np.loadtxt(phantom / "angles.tlt").tolist()
    images = project(torch.tensor(truth - truth.mean()), tilts, detector_width(32, 56)).numpy()
    margin = (images.shape[-1] - 56) // 2
    mrcfile.write(tmp_path / "stack.mrc", images[..., margin:-margin] + 100, voxel_size=7)
    ddw.make_halves(
        tmp_path / "stack.mrc", phantom / "angles.tlt", thickness=32, output_dir=tmp_path
    )
    assert "aligned" not in capsys.readouterr().err
    for half in ("even.mrc", "odd.mrc"):
        with mrcfile.open(tmp_path / half) as file:
            assert correlation(file.data, truth) > 0.65
            assert file.voxel_size.item() == (7, 7, 7)

    (tmp_path / "few.tlt").write_text("-30 0 30")
    with pytest.raises(DdwError, match=r"41 images and .* 3 angles"):
        ddw.make_halves(
            tmp_path / "stack.mrc", tmp_path / "few.tlt", thickness=32, output_dir=tmp_path
        )


def test_a_file_of_other_angles_is_neither_replaced_nor_left_beside_new_halves(tmp_path):
    (angles := tmp_path / "angles.tlt").write_text("-45\n-15.125\n15\n45\n")
    (other := tmp_path / "other.tlt").write_text("-60\n-20\n20\n60\n")
    mrcfile.write(tmp_path / "stack.mrc", np.arange(256, dtype="f4").reshape(4, 8, 8))
    options = {"thickness": 8, "output_dir": tmp_path, "check_alignment": False}
    with pytest.raises(DdwError, match=r"angles\.tlt exists"):
        ddw.simulate(tmp_path)
    with pytest.raises(DdwError, match=r"angles\.tlt exists"):
        ddw.make_halves(tmp_path / "stack.mrc", other, **options)
    for overwrite in (False, True):
        ddw.make_halves(tmp_path / "stack.mrc", angles, **options, overwrite=overwrite)
    assert angles.read_text() == "-45\n-15.125\n15\n45\n"


def shaken(images):
    shifts = np.random.default_rng(0).normal(0, 5, (len(images), 2)).round().astype(int)
    return [np.roll(image, shift, (0, 1)) for image, shift in zip(images, shifts, strict=True)]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (np.copy, None),
        (shaken, "shifted by about"),
        (lambda images: images.transpose(0, 2, 1), "90° from Y"),
        (lambda images: np.random.default_rng(0).normal(size=images.shape), "nothing in common"),
    ],
)
def test_a_real_series_that_is_not_aligned_is_refused(shared_data, tmp_path, change, words):
    images = mrcfile.read(shared_data / "cell/tilt_series.mrc")[:, 32:160, 44:172]
    mrcfile.write(tmp_path / "stack.mrc", np.ascontiguousarray(change(images), "f4"), voxel_size=30)
    given = tmp_path / "stack.mrc", shared_data / "cell/angles.tlt"
    if words:
        with pytest.raises(ddw.InputError, match=rf"stack\.mrc does not look aligned.*{words}"):
            ddw.make_halves(*given, thickness=16, output_dir=tmp_path)
    ddw.make_halves(*given, thickness=16, output_dir=tmp_path, check_alignment=not words)
    assert (tmp_path / "odd.mrc").exists()
