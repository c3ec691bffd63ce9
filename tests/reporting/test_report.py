import json
import shutil
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import mrcfile
import numpy as np
import pytest
import torch

import ddw
from ddw.checkpoints.checkpoint import read_checkpoint, weights_of
from ddw.models.registry import new_model
from ddw.reporting import pictures
from tests.support import correlation, halves_in, rewritten, tiny_fit

pytestmark = pytest.mark.slow


def report(project, **options):
    return ddw.report(project_dir=project, verbose=False, **options)


def reused(model, project, *inputs, **options):
    ddw.run(*inputs, project_dir=project, model=model, verbose=False, **options)
    return json.loads((project / "report.json").read_text())


def denoising(found, source):
    return found["tomograms"][0]["denoising"]["inputs"][source]["scores"]


def halves(folder):
    return folder / "even.mrc", folder / "odd.mrc"


def test_a_good_fit_is_fine_and_is_measured_on_unseen_data(good, good_report):
    (tomogram,) = good_report["tomograms"]
    scores, wedge = denoising(good_report, "one_half"), tomogram["wedge"]
    assert (good_report["verdict"], tomogram["doubt"], tomogram["fitted_on"]) == (
        "fine",
        None,
        True,
    )
    assert scores["raw"] < scores["linear_filter"] < scores["model"] + 0.2
    assert f"down to {wedge['agrees_down_to_angstrom']:.0f} Å" in wedge["summary"]
    assert good_report["fit"]["wedge_updates"]
    assert "layers of a membrane can be merged" in good_report["reason"]
    written = json.loads((good / "report.json").read_text())
    assert (written["ddw_report_format"], written["verdict"]) == (1, "fine")


def test_an_untrained_model_is_unsupported(good_report, phantom, tmp_path, capsys):
    fitted = read_checkpoint(Path(good_report["fit"]["checkpoint"]))
    torch.manual_seed(0)
    model = tmp_path / "untrained.ckpt"
    model.write_bytes(replace(fitted, weights=weights_of(new_model(fitted.card))).to_bytes())
    found = reused(model, tmp_path / "project", *halves(phantom), check_result=False)
    assert (found["verdict"], found["checked"]) == ("unsupported", True)
    assert "assume that it never saw" in found["notes"][-1]
    assert "Not supported by the data" in capsys.readouterr().err


def test_pure_noise_is_unsupported_and_listed_first(good_report, specimen, tmp_path):
    rng = np.random.default_rng(0)
    noise = rewritten(specimen, tmp_path / "z", lambda v: rng.normal(size=v.shape).astype("f4"))
    model, project = good_report["fit"]["checkpoint"], tmp_path / "project"
    alone = reused(model, project, *halves(noise), allow_uncorrelated=True, mw_angle=60)
    assert (alone["verdict"], alone["tomograms"][0]["wedge"]["measured"]) == ("unsupported", False)
    assert "share no signal" in alone["reason"]

    ddw.refine_tomogram(
        **halves_in(specimen), project_dir=project, model_checkpoint_file=model, mw_angle=60
    )
    # Both outputs had one name, so the noise is refined again under another.
    first, second = (path.rename(path.with_stem(f"z_{path.stem}")) for path in halves(noise))
    ddw.refine_tomogram(
        tomo0_files=[first],
        tomo1_files=[second],
        project_dir=project,
        model_checkpoint_file=model,
        allow_uncorrelated=True,
        mw_angle=60,
    )
    both = report(project, num_processes=2)
    assert [bool(tomogram["doubt"]) for tomogram in both["tomograms"]] == [True, False]
    assert both["tomograms"][0]["name"].startswith("z_")
    assert "1 of the 2" in both["reason"]

    first.unlink()
    assert "does not exist" in report(project)["tomograms"][0]["doubt"]


def test_a_moved_copy_of_the_fitted_tomogram_is_known_as_seen(good_report, specimen, tmp_path):
    copy = rewritten(specimen, tmp_path / "copy", lambda values: 1000 * values + 5)
    found = reused(good_report["fit"]["checkpoint"], tmp_path / "project", *halves(copy)[::-1])
    scores = [denoising(r, "both_halves")["model"] for r in (found, good_report)]
    assert found["tomograms"][0]["fitted_on"] is True
    assert scores[0] == pytest.approx(scores[1], abs=0.05)


def test_a_fit_cut_short_should_go_on(specimen, tmp_path):
    options = {"subtomo_size": 16, "width": 16, "num_epochs": 1, "seed": 0}
    ddw.run(*halves(specimen), project_dir=tmp_path, verbose=False, **options)
    assert json.loads((tmp_path / "report.json").read_text())["verdict"] == "fit_longer"


def test_a_fit_that_got_worse_on_unseen_data_names_a_better_checkpoint(good, good_report, tmp_path):
    """A real overfit takes minutes, and is in benchmarks/trust.py. Here the last step is spoilt."""
    shutil.copytree(good / "logs", tmp_path / "logs")
    last = tmp_path / Path(good_report["fit"]["checkpoint"]).relative_to(good)
    fitted, generator = read_checkpoint(last), torch.Generator().manual_seed(0)
    spoilt = {
        name: value + 0.7 * value.std() * torch.randn(value.shape, generator=generator)
        for name, value in fitted.weights.items()
        if value.ndim > 1
    }
    last.write_bytes(replace(fitted, weights=fitted.weights | spoilt).to_bytes())
    found = report(tmp_path)
    assert found["verdict"] == "overfitted"
    assert found["better_checkpoint"] in found["reason"]
    better = report(tmp_path, model_checkpoint_file=found["better_checkpoint"])
    assert denoising(better, "both_halves")["model"] > denoising(found, "both_halves")["model"]
    assert better["verdict"] != "overfitted"


def test_a_running_fit_is_reported_from_its_resume_state(good, tmp_path):
    shutil.copytree(good / "logs", tmp_path / "logs")
    record = tmp_path / "logs/version_0/fit.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"final_checkpoint": None}))
    found = report(tmp_path)
    assert (found["verdict"], found["fit"]["finished"]) == ("fit_longer", False)
    assert found["fit"]["checkpoint"].endswith("resume.ckpt")
    assert found["tomograms"][0]["output"] is None
    assert found["tomograms"][0]["denoising"]["measured"]
    assert "data:image/jpeg" in (tmp_path / "report.html").read_text()


@pytest.fixture(scope="module")
def paper(phantom, subtomos, tmp_path_factory):
    """The three commands, with the paper's recipe and the random split."""
    project = tmp_path_factory.mktemp("paper")
    ddw.fit_model(project_dir=project, subtomo_dir=subtomos, verbose=False, **tiny_fit("paper"))
    ddw.refine_tomogram(**halves_in(phantom), project_dir=project, verbose=False)
    return project


def test_denoising_is_not_measured_after_a_random_split(paper):
    found = report(paper, disagreement_map=True)
    (tomogram,) = found["tomograms"]
    assert found["verdict"] == "fit_longer"
    assert tomogram["denoising"].keys() == {"measured", "summary"}
    assert "--val-split region" in tomogram["denoising"]["summary"]
    assert mrcfile.read(tomogram["disagreement_map"]).shape == tuple(tomogram["shape"])


def test_a_project_of_deepdewedge(shared_data, tmp_path):
    original, version = shared_data / "original", tmp_path / "logs/version_0"
    shutil.copytree(original / "subtomos", tmp_path / "subtomos")
    (version / "checkpoints/epoch").mkdir(parents=True)
    shutil.copy(original / "model.ckpt", version / "checkpoints/epoch/epoch=5.ckpt")
    shutil.copy(original / "metrics.csv", version)
    assert not report(tmp_path)["checked"]
    ddw.refine_tomogram(**halves_in(original), project_dir=tmp_path, subtomo_size=16, mw_angle=60)
    found = report(tmp_path)
    assert "no manifest" in found["tomograms"][0]["denoising"]["summary"]
    assert found["fit"]["losses"]["val_loss"][0] == [0, pytest.approx(0.3612, abs=1e-4)]
    assert found["verdict"] != "fine"


def test_nothing_is_measured_without_halves(good_report, phantom, tmp_path):
    reused(good_report["fit"]["checkpoint"], tmp_path, phantom / "even.mrc")
    found = report(tmp_path, disagreement_map=True)
    (tomogram,) = found["tomograms"]
    assert (found["verdict"], found["checked"]) == ("unsupported", False)
    assert not (tomogram["wedge"]["measured"] or tomogram["denoising"]["measured"])
    assert not (tmp_path / "disagreement").exists()


def test_the_disagreement_map_is_half_the_difference_in_the_files_axes(
    good_report, phantom, tmp_path
):
    turned = rewritten(phantom, tmp_path / "turned", lambda values: values.transpose(1, 0, 2))
    model, axes = good_report["fit"]["checkpoint"], {"beam_axis": "y", "tilt_axis": "z"}
    reused(model, tmp_path, *halves(turned), **axes)
    path = Path(report(tmp_path, disagreement_map=True)["tomograms"][0]["disagreement_map"])
    first, second = ddw.refine_tomogram(
        tomo0_files=halves(turned),
        single=True,
        model_checkpoint_file=model,
        return_tomos=True,
        **axes,
    )
    assert path.parent == tmp_path / "disagreement"
    assert mrcfile.read(path).shape == first.shape
    assert correlation(mrcfile.read(path), (first - second).abs()) > 0.9
    assert mrcfile.read(path).mean() == pytest.approx((first - second).abs().mean() / 2, rel=0.25)


def test_the_pictures_cost_no_pass_over_the_halves(good, good_report, phantom, tmp_path):
    with patch.object(pictures, "_slices", wraps=pictures._slices) as sliced:
        reused(good_report["fit"]["checkpoint"], tmp_path, *halves(phantom))
        report(tmp_path)
    read = [type(call.args[0].__self__).__name__ for call in sliced.call_args_list]
    assert read == ["Volume", "SpecimenMask"] * 2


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
    assert denoising(found, "both_halves")["model"] > 0.8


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
