import mrcfile
import numpy as np
import pytest
import torch

from ddw.physics.projection import detector_width, project, reconstruct
from ddw.preparing.masks import write_mask
from ddw.settings.groups import Halves
from ddw.simulating.specimen import specimen
from ddw.tomograms.opening import open_tomogram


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
    write_mask(tomogram, tomogram.statistics.mask, tmp_path / "mask.mrc")
    mask = mrcfile.read(tmp_path / "mask.mrc")
    assert mask[np.abs(truth) > 0.3].mean() > 0.9
    assert mask[:, 96:].mean() < 0.1
