import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import ddw
from ddw.checkpoints.checkpoint import read_checkpoint, weights_of
from ddw.models.registry import new_model
from tests.support import halves_in, rewritten, tiny_fit

pytestmark = pytest.mark.slow


def report(project, **options):
    return ddw.report(project_dir=project, verbose=False, **options)


def reused(model, project, *inputs, **options):
    ddw.run(*inputs, project_dir=project, model=model, verbose=False, **options)
    return json.loads((project / "report.json").read_text())


def denoising(found):
    return found["tomograms"][0]["denoising"]


def halves(folder):
    return folder / "even.mrc", folder / "odd.mrc"


def test_a_good_fit_is_fine_and_is_measured_on_unseen_data(good, good_report):
    (tomogram,) = good_report["tomograms"]
    assert (good_report["verdict"], good_report["checked"]) == ("fine", True)
    assert (tomogram["doubt"], tomogram["fitted_on"], tomogram["adapted"]) == (None, True, [])
    for test in (tomogram["denoising"], tomogram["wedge"]):
        assert test["summary"] in good_report["reason"]
        assert 0.7 < test["support"] < 1.4
    assert good_report["fit"]["wedge_updates"]
    assert "layers of a membrane can be merged" in good_report["reason"]
    written = json.loads((good / "report.json").read_text())
    assert (written["ddw_report_format"], written["verdict"]) == (2, "fine")


def test_an_untrained_model_is_unsupported(good_report, phantom, tmp_path, capsys):
    fitted = read_checkpoint(Path(good_report["fit"]["checkpoint"]))
    torch.manual_seed(0)
    model = tmp_path / "untrained.ckpt"
    model.write_bytes(replace(fitted, weights=weights_of(new_model(fitted.card))).to_bytes())
    found = reused(model, tmp_path / "project", *halves(phantom), check_result=False)
    assert (found["verdict"], found["checked"]) == ("unsupported", True)
    assert found["reason"].startswith("The result keeps nearly all of the noise")
    assert "assume that it never saw" in found["notes"][-1]
    assert "Not supported by the data" in capsys.readouterr().err


def test_pure_noise_is_unsupported_and_listed_first(good_report, specimen, tmp_path):
    rng = np.random.default_rng(0)
    noise = rewritten(specimen, tmp_path / "z", lambda v: rng.normal(size=v.shape).astype("f4"))
    model, project = good_report["fit"]["checkpoint"], tmp_path / "project"
    with pytest.raises(ddw.DdwError, match="share no signal"):
        reused(model, tmp_path / "first", *halves(noise), allow_uncorrelated=True, mw_angle=60)
    assert [one.name for one in tmp_path.glob("first/*/*.mrc")] == ["even+odd_refined_REJECTED.mrc"]
    anyway = {"allow_uncorrelated": True, "check_result": False, "mw_angle": 60}
    alone = reused(model, project, *halves(noise), **anyway)
    assert (alone["verdict"], alone["tomograms"][0]["wedge"]["measured"]) == ("unsupported", False)
    assert "share no signal" in alone["reason"]

    ddw.refine_tomogram(
        **halves_in(specimen), project_dir=project, model_checkpoint_file=model, mw_angle=60
    )
    both = report(project, num_processes=2)
    assert [bool(tomogram["doubt"]) for tomogram in both["tomograms"]] == [True, False]
    assert both["tomograms"][0]["files"][0] == str(noise / "even.mrc")
    assert "1 of 2" in both["headline"]

    (noise / "even.mrc").unlink()
    assert "does not exist" in report(project)["tomograms"][0]["doubt"]


def test_a_moved_copy_of_the_fitted_tomogram_is_known_as_seen(good_report, specimen, tmp_path):
    copy = rewritten(specimen, tmp_path / "copy", lambda values: 1000 * values + 5)
    found = reused(good_report["fit"]["checkpoint"], tmp_path / "project", *halves(copy)[::-1])
    scores = [denoising(r)["recovered"] for r in (found, good_report)]
    assert found["tomograms"][0]["fitted_on"] is True
    assert scores[0] == pytest.approx(scores[1], abs=0.05)


@pytest.mark.parametrize("view", [{"region": "x=30:80,y=20:64"}, {"region": "x=30:80", "bin": 1.2}])
def test_a_region_of_the_fitted_tomogram_is_not_called_unseen(good, specimen, tmp_path, view):
    (tomogram,) = reused(good, tmp_path, *halves(specimen), **view)["tomograms"]
    assert (tomogram["fitted_on"], tomogram["checked"]) == (True, False)
    assert not tomogram["denoising"]["on_unseen_data"]


def test_a_running_fit_is_reported_from_its_resume_state(good, tmp_path):
    shutil.copytree(good / "logs", tmp_path / "logs", ignore=shutil.ignore_patterns("epoch=*"))
    record = tmp_path / "logs/version_0/fit.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"final_checkpoint": None}))
    found = report(tmp_path)
    assert not found["fit"]["finished"]
    assert "The fit has not ended" in found["reason"]
    assert found["fit"]["checkpoint"].endswith("resume.ckpt")
    assert found["tomograms"][0]["output"] is None
    assert found["tomograms"][0]["denoising"]["measured"]
    assert "data:image/jpeg" in (tmp_path / "report.html").read_text()


def test_a_few_steps_of_the_papers_recipe_are_not_enough(phantom, subtomos, tmp_path):
    ddw.fit_model(project_dir=tmp_path, subtomo_dir=subtomos, verbose=False, **tiny_fit("paper"))
    ddw.refine_tomogram(**halves_in(phantom), project_dir=tmp_path, verbose=False)
    found = report(tmp_path)
    assert found["verdict"] != "fine"
    assert "--num-epochs" in found["reason"]


def test_a_project_of_deepdewedge(shared_data, tmp_path):
    original, version = shared_data / "original", tmp_path / "logs/version_0"
    shutil.copytree(original / "subtomos", tmp_path / "subtomos")
    (version / "checkpoints/epoch").mkdir(parents=True)
    shutil.copy(original / "model.ckpt", version / "checkpoints/epoch/epoch=5.ckpt")
    shutil.copy(original / "metrics.csv", version)
    assert not report(tmp_path)["checked"]
    ddw.refine_tomogram(**halves_in(original), project_dir=tmp_path, subtomo_size=16, mw_angle=60)
    found = report(tmp_path)
    assert not denoising(found)["on_unseen_data"]
    assert found["fit"]["losses"]["val_loss"][0] == [0, pytest.approx(0.3612, abs=1e-4)]
    assert found["verdict"] != "fine"


def test_nothing_is_measured_without_halves(good_report, phantom, tmp_path):
    found = reused(good_report["fit"]["checkpoint"], tmp_path, phantom / "even.mrc")
    (tomogram,) = found["tomograms"]
    assert (found["verdict"], found["checked"]) == ("unsupported", False)
    assert not (tomogram["wedge"]["measured"] or tomogram["denoising"]["measured"])


def test_bad_input_names_the_option(good, subtomos, tmp_path):
    with pytest.raises(ddw.InputError, match="--project-dir"):
        report(tmp_path / "absent")
    with pytest.raises(ddw.InputError, match="--model-checkpoint-file"):
        report(tmp_path)
    with pytest.raises(ddw.InputError, match="--subtomo-dir"):
        report(good, subtomo_dir=subtomos)


def test_a_specimen_near_one_face_of_a_thick_tomogram_is_found(good_report, specimen, tmp_path):
    rng = np.random.default_rng(0)

    def over_ice(half):
        return np.concatenate([half, rng.normal(0, half.std() / 2, (240, 64, 80)).astype("f4")])

    thick = rewritten(specimen, tmp_path / "thick", over_ice)
    stated = {"mw_angle": 60, "beam_axis": "z", "tilt_axis": "y"}
    found = reused(good_report["fit"]["checkpoint"], tmp_path, *halves(thick), **stated)
    assert found["verdict"] != "unsupported"
    assert found["tomograms"][0]["wedge"]["score"] > 0.3
    assert denoising(found)["recovered"] > 0.8


def test_a_moved_project_is_judged_by_the_checkpoint_that_made_its_results(
    good, specimen, tmp_path
):
    project = shutil.copytree(good, tmp_path / "project")
    early = min(project.glob("logs/*/checkpoints/epoch/*"), key=lambda f: int(f.stem[6:]))
    shutil.rmtree(project / ".ddw/results")
    unsized = rewritten(specimen, tmp_path / "unsized", np.copy, voxel_size=1)
    ddw.refine_tomogram(
        **halves_in(unsized),
        project_dir=project,
        model_checkpoint_file=early,
        voxel_size_angstrom=12.5,
    )
    moved = project.rename(tmp_path / "moved")
    found = report(moved)
    assert found["fit"]["checkpoint"] == str(moved / early.relative_to(project))
    assert (found["notes"], found["tomograms"][0]["voxel_size_angstrom"]) == ([], 12.5)
