from pathlib import Path

import pytest
import torch

import ddw
from ddw.checkpoints.checkpoint import read_checkpoint
from tests.support import RECIPES, assert_same_model, correlation, halves_in, metrics, tiny_fit

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device"),
]


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("gpus", [[0], [0, 1]])
def test_gpus_fit_what_the_cpu_does(subtomos, models, tmp_path, recipe, gpus):
    if len(gpus) > torch.cuda.device_count():
        pytest.skip("needs two GPUs")
    options = tiny_fit(recipe, num_epochs=4, batch_size=2 // len(gpus), gpu=gpus)
    assert_same_model(
        ddw.fit_model(**options, subtomo_dir=subtomos, logdir=tmp_path), models[recipe]
    )


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("precision", ["auto", "float16"])
def test_mixed_precision_fits_and_resumes(subtomos, tmp_path, recipe, precision):
    options = tiny_fit(recipe, gpu=0, precision=precision, subtomo_dir=subtomos, logdir=tmp_path)
    first = ddw.fit_model(**options)
    second = ddw.fit_model(**options | {"num_epochs": 12}, resume_from_checkpoint=first)
    rows = metrics(tmp_path / "version_1")
    assert read_checkpoint(Path(second)).epoch == 12
    assert rows[-1]["val_loss"] < rows[0]["val_loss"]


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_gpu_refines_what_the_cpu_does(phantom, models, recipe):
    options = halves_in(phantom) | {"model_checkpoint_file": models[recipe], "return_tomos": True}
    (cpu,) = ddw.refine_tomogram(**options, precision="float32")
    (exact,) = ddw.refine_tomogram(**options, precision="float32", gpu=0)
    (mixed,) = ddw.refine_tomogram(**options, gpu=0)
    assert (exact - cpu).abs().max() < 1e-3 * cpu.std()
    assert correlation(mixed, cpu) > 0.999
