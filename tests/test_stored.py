"""Files that each release wrote must keep opening.

Once released, an archive in stored/ is never changed; a new format adds one, by stored/make.py.
Each holds a phantom's halves, the project of a `ddw run`, and for each other recipe of its release
a config with the project of its three commands. Their paths start at /data.
"""

import json
import os
import shutil
from pathlib import Path

import mrcfile
import numpy as np
import pytest

import ddw
from ddw.checkpoints.checkpoint import read_checkpoint
from ddw.layout import Project
from ddw.project.config_file import write_config_file
from tests.stored.make import RECIPES, RUN
from tests.support import assert_same_model, contents, metrics, rewritten

ARCHIVES = sorted((Path(__file__).parent / "stored").glob("*.zip"))
RESULT = "refined_tomograms/even+odd_refined.mrc"
RUN_RECORD = Path("run/.ddw/run.json")


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.stem, autouse=True)
def stored(request, tmp_path, monkeypatch):
    shutil.unpack_archive(request.param, tmp_path)
    for path in (*tmp_path.rglob("*.json"), *tmp_path.rglob("*.yaml")):
        path.write_text(path.read_text().replace("/data/", f"{tmp_path}/"))
    project = Project(tmp_path / "run")
    if (text := project.config.read_text()).startswith("# Written by `ddw run` ("):
        project.config.unlink()  # with other paths, it would count as edited by its user
        write_config_file(project, text.partition("\n")[2])
    monkeypatch.chdir(tmp_path)


def require(config):
    if not os.path.exists(config):
        pytest.skip("this release did not fit that recipe")


@pytest.mark.parametrize("config", ["paper.yaml", "tuned.yaml", "run/config.yaml"])
def test_a_stored_model_gives_the_stored_result(config):
    require(config)
    expected = mrcfile.read(Path(Path(config).parts[0]).with_suffix("") / RESULT)
    ddw.refine_tomogram(config=config, output_dir="again")
    assert np.allclose(
        mrcfile.read("again/even+odd_refined.mrc"), expected, atol=1e-3 * expected.std()
    )


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_stored_fit_resumes_on_its_stored_subtomos(recipe):
    version, subtomos = Path(recipe, "logs/version_0"), contents(f"{recipe}/subtomos")
    unbroken = (version / "checkpoints/epoch/epoch=1.ckpt").rename("unbroken.ckpt")
    shutil.copy(version / "checkpoints/epoch/epoch=0.ckpt", version / "resume.ckpt")
    rows = metrics(version)
    assert_same_model(ddw.fit_model(config=f"{recipe}.yaml", resume=True), unbroken)
    assert os.listdir(version.parent) == ["version_0"]
    assert [row["step"] for row in metrics(version)] == [row["step"] for row in rows]
    assert contents(f"{recipe}/subtomos") == subtomos


@pytest.mark.parametrize("newest", ["resume.ckpt", "checkpoints/epoch/epoch=0.ckpt"])
def test_an_unfinished_tuned_fit_restores_with_its_newest_weights(newest, capsys):
    version, config = Path("tuned/logs/version_0"), Path("tuned.yaml")
    require(config)
    config.write_text(config.read_text().replace("  recipe: tuned\n", ""))
    (version / "checkpoints/epoch/epoch=1.ckpt").unlink()
    (version / "resume.ckpt").write_bytes(b"damaged")
    (version / newest).write_bytes((version / "checkpoints/epoch/epoch=0.ckpt").read_bytes())
    record = version / "fit.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"final_checkpoint": None}))
    assert Path(ddw.fit_model(config=config, resume=True)).samefile(version / newest)
    assert "To fit anew" in capsys.readouterr().err
    options = {"config": config, "return_tomos": True, "check_result": False}
    (named,) = ddw.refine_tomogram(**options, model_checkpoint_file=version / newest)
    assert (ddw.refine_tomogram(**options)[0] == named).all()
    with pytest.raises(ddw.SettingsError, match="Start a new fit without the checkpoint"):
        ddw.fit_model(config=config, init_from=version / newest)


def test_a_stored_run_gets_a_report():
    (tomogram,) = ddw.report(project_dir="run")["tomograms"]
    assert tomogram["output"] == str(Path("run", RESULT).absolute())
    assert tomogram["fitted_on"]
    assert tomogram["wedge"]["measured"]


@pytest.mark.parametrize("stored", ARCHIVES[2:3], indirect=True)
def test_a_released_fit_that_began_with_other_weights_says_so(stored):
    assert "earlier model" not in ddw.report(project_dir="run")["methods"]
    hparams = Path("run/logs/version_0/hparams.yaml")
    hparams.write_text(hparams.read_text() + "init_from: earlier\n")
    assert "from the weights of an earlier model" in ddw.report(project_dir="run")["methods"]


def run_again(**options):
    """As the stored run was given, which did not name its recipe."""
    options = RUN | {"precision": "float32", "report": False} | options
    (output,) = ddw.run("even.mrc", "odd.mrc", project_dir="run", **options)
    return mrcfile.read(output)


@pytest.mark.slow
@pytest.mark.parametrize(
    "lost", ["nothing", ".ddw", "logs/version_0/fit.json", "config.yaml", "subtomos"]
)
def test_a_stored_run_keeps_its_fit_under_todays_defaults(lost):
    expected, fit = mrcfile.read(f"run/{RESULT}"), contents("run/logs/version_0/checkpoints")
    if (path := Path("run", lost)).exists():
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    for _ in range(2):
        assert np.allclose(run_again(), expected, atol=1e-3 * expected.std())
    assert os.listdir("run/logs") == ["version_0"]
    assert contents("run/logs/version_0/checkpoints").items() >= fit.items()


@pytest.mark.slow
def test_a_stored_run_that_was_stopped_goes_on_or_restores_as_it_is(capsys):
    version = Path("run/logs/version_0")
    last = read_checkpoint((version / "checkpoints/epoch/epoch=1.ckpt").rename("last.ckpt"))
    shutil.copy(version / "checkpoints/epoch/epoch=0.ckpt", version / "resume.ckpt")
    for path, key in ((version / "fit.json", "final_checkpoint"), (RUN_RECORD, "version")):
        path.write_text(json.dumps(json.loads(path.read_text()) | {key: None}))
    retired = last.card.recipe == "tuned"
    for _ in range(2):
        run_again()
        assert ("To fit anew" in capsys.readouterr().err) == retired
    assert os.listdir("run/logs") == ["version_0"]
    assert read_checkpoint(version / "resume.ckpt").step == last.step // (1 + retired)


@pytest.mark.slow
def test_other_settings_do_not_take_a_stored_fit_for_theirs():
    for number, change in enumerate([{"num_epochs": 1}, {"adam_params_dict": {"lr": 0.01}}], 1):
        assert f"version_{number}" in ddw.fit_model(config="paper.yaml", resume=True, **change)


def test_a_stored_result_is_exported_and_stays_when_another_tomogram_has_its_name():
    before, other = Path("run", RESULT).read_bytes(), rewritten(Path(), Path("TS_2"), np.negative)
    options = {"model": "run", "report": False, "check_result": False}
    ddw.run(other / "even.mrc", other / "odd.mrc", project_dir="run", **options)
    assert Path("run", RESULT).read_bytes() == before
    assert len(ddw.export(project_dir="run", to="warp", output_dir="out", contrast="keep")) == 2


def test_a_changed_voxel_is_noticed_in_a_stored_run():
    with mrcfile.open("odd.mrc", "r+") as half:
        half.data[3, 4, 5] += 0.125
    with pytest.raises(ddw.SettingsError, match=r"the voxels of .*even.mrc changed.*--refit"):
        run_again()
