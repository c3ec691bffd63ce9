"""Agreement with files that DeepDeWedge itself wrote."""

import shutil

import mrcfile
import numpy as np
import pytest
import torch

import ddw
from ddw.checkpoints.checkpoint import read_checkpoint
from ddw.physics.fourier import filtered, mean_power, spectrum
from ddw.physics.rotation import rotated
from ddw.physics.wedge import Wedge
from ddw.recipes.paper import WEDGE_WEIGHT, Paper, loss_weights
from ddw.subtomos.dataset import Imaging, Subtomo
from tests.support import contents, correlation, metrics

CHECKPOINTS = ["model.ckpt", "model_with_path.ckpt"]


@pytest.fixture
def original(shared_data, tmp_path, monkeypatch):
    for name in ("even.mrc", "odd.mrc", "config.yaml"):
        shutil.copy(shared_data / "original" / name, tmp_path)
    monkeypatch.chdir(tmp_path)
    return shared_data / "original"


@pytest.fixture
def values(original):
    return {
        name: torch.tensor(array).float()
        for name, array in np.load(original / "values.npz").items()
    }


def hermitian(centred_mask):
    mask = torch.fft.ifftshift(centred_mask)
    mirrored = mask.flip(0, 1, 2).roll((1, 1, 1), (0, 1, 2))
    return ((mask + mirrored) / 2)[..., : mask.shape[-1] // 2 + 1]


def first_subtomo(original):
    folder = original / "subtomos" / "fitting_subtomos"
    return torch.stack([torch.load(folder / f"subtomo{half}" / "0.pt") for half in (0, 1)])


def test_the_subtomos_are_the_same(original, tmp_path):
    ddw.prepare_data(config="config.yaml")
    theirs = sorted(path.relative_to(original) for path in original.glob("subtomos/*/*/*"))
    project = tmp_path / "project"
    assert sorted(path.relative_to(project) for path in project.glob("subtomos/*/*/*")) == theirs
    assert all(torch.equal(torch.load(original / p), torch.load(project / p)) for p in theirs)


def test_masks_and_rotation_agree(original, values):
    assert torch.equal(Wedge.of_width(60).mask((16,) * 3), hermitian(values["mask"]))
    assert torch.equal(Wedge.of_width(50).mask((12, 10, 20)), hermitian(values["mask_12x10x20"]))
    matrix = values["rotation_matrix"]
    turned = Wedge(-60, 60).mask((16,) * 3, rotation=matrix)
    assert (turned - hermitian(values["rotated_mask"])).abs().mean() < 0.04
    inner = (slice(2, -2),) * 3  # the corners come from outside the stored subtomogram
    ours = rotated(first_subtomo(original)[None], matrix[None], 16)[0, 0]
    assert (
        correlation(ours[inner], values["rotated0"][inner]) > 0.95
    )  # splines damp the finest noise
    masked = filtered(values["rotated0"], Wedge.of_width(60).mask((16,) * 3))
    assert torch.allclose(masked, values["model_input"], atol=1e-5)


@torch.no_grad()
def test_the_network_the_loss_and_the_filled_subtomo_agree(original, values):
    model = read_checkpoint(original / "model.ckpt").model().eval()
    loc, scale = model.scale
    output = model((values["model_input"][None] - loc) / scale)[0] * scale + loc
    assert torch.allclose(output, values["model_output"], atol=1e-4)

    mask, turned = values["mask"], values["rotated_mask"]
    masks = hermitian(mask * turned), hermitian((1 - mask) * turned)
    loss = mean_power(spectrum(output - values["rotated1"]), loss_weights(*masks, WEDGE_WEIGHT), 16)
    assert float(loss) == pytest.approx(float(values["loss"]), abs=1e-4)

    sample = Subtomo((first_subtomo(original) - loc) / scale, None, Imaging(Wedge.of_width(60)))
    filled = Paper(model.card).filled(model, sample) * scale + loc
    assert torch.allclose(filled, values["filled"], atol=1e-4)


@pytest.mark.parametrize("name", CHECKPOINTS)
@pytest.mark.parametrize("recompute", [False, True])
def test_its_checkpoints_refine(original, name, recompute):
    (ours,) = ddw.refine_tomogram(
        config="config.yaml",
        model_checkpoint_file=original / name,
        recompute_normalization=recompute,
        return_tomos=True,
    )
    assert correlation(ours, mrcfile.read(original / "refined.mrc")) >= 0.99


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_its_checkpoints_resume_on_its_subtomos(original, name, tmp_path):
    shutil.copytree(original / "subtomos", "project/subtomos")
    last = ddw.fit_model(config="config.yaml", resume_from_checkpoint=original / name, num_epochs=8)
    assert last.endswith("version_0/checkpoints/epoch/epoch=7.ckpt")
    assert contents("project/subtomos") == contents(original / "subtomos")
    rows = metrics("project/logs/version_0")
    assert [row["epoch"] for row in rows] == [6, 7]
    assert rows[0]["fitting_loss"] == pytest.approx(0.16 / 0.265**2, rel=0.25)
    before, after = (
        read_checkpoint(p).optimizers[0]["state"][0] for p in (original / name, tmp_path / last)
    )
    assert after["step"] == 24
    assert 1 < after["exp_avg_sq"].mean() / before["exp_avg_sq"].mean() < 3
