"""A fit is never replaced unasked."""

import json
import os
import shutil
from pathlib import Path

import mrcfile
import numpy as np
import pytest

import ddw
from ddw.checkpoints.checkpoint import read_checkpoint
from ddw.errors import DdwError, SettingsError
from ddw.layout import Project
from ddw.preparing import masks
from ddw.project.run_record import RunRecord
from ddw.storage.atomic import Draft
from tests.pipeline.projects import TINY_FIT, Lab, add_pair
from tests.support import contents, same_weights, tiny_fit

pytestmark = pytest.mark.slow
FIT = "logs/version_0"


def assert_kept(lab, finished):
    assert lab.fits() == ["version_0"]
    mine, theirs = (contents(one.project / FIT / "checkpoints") for one in (lab, finished))
    assert mine == theirs


def plan_of(lab):
    return read_checkpoint(lab.project / FIT / "resume.ckpt").fit.plan


def test_a_copied_project_keeps_its_fit_and_its_results(lab, finished):
    assert len(lab.run()) == 2
    assert_kept(lab, finished)
    assert not lab.replaced_results()


def test_a_project_that_moves_with_its_inputs_still_gets_a_report(lab, tmp_path):
    lab.run()
    moved = Lab(lab.root.rename(tmp_path / "moved"))
    for tomogram in ddw.report(project_dir=moved.project)["tomograms"]:
        assert Path(tomogram["files"][0]).parent == moved.halves
        assert tomogram["shape"] == [24, 32, 40]


def test_a_touched_input_changes_nothing(lab, finished):
    lab.run()
    os.utime(lab.halves / "TS_1_even.mrc", (0, 0))
    lab.run()
    assert_kept(lab, finished)
    assert not lab.replaced_results()


def test_restating_what_ddw_found_or_chose_changes_nothing(lab, finished):
    plan = plan_of(lab)
    facts = {"voxel_size_angstrom": 12.5, "tilt_axis": "y", "beam_axis": "z", "fit_on": 2}
    choices = {"width": plan.card.network["width"], "seed": plan.seed, "recipe": plan.card.recipe}
    lab.run(**facts, **choices, mask_files=list(lab.project.glob("masks/*")))
    assert not lab.replaced_results()
    lab.run(tilt_range="-60,60")
    ddw.fit_model(config=lab.project / "config.yaml", **choices)
    assert_kept(lab, finished)


@pytest.mark.parametrize("absent", [["TS_1"], ["TS_1", "TS_2"]])
def test_a_half_may_be_absent_for_a_while(lab, finished, small, absent, capsys):
    add_pair(small, lab.halves, 3)
    for name in absent:
        (lab.halves / f"{name}_odd.mrc").rename(lab.root / name)
    assert len(lab.run()) == 3 - len(absent)
    assert "TS_1_even.mrc, which is absent now" in capsys.readouterr().err
    for name in absent:
        (lab.root / name).rename(lab.halves / f"{name}_odd.mrc")
    assert len(lab.run()) == 3
    assert_kept(lab, finished)
    assert not lab.replaced_results()


def test_renamed_inputs_are_known_by_their_voxels(lab, finished):
    lab.halves.rename(lab.root / "old")
    (lab.root / "new").mkdir()
    for half in ("even", "odd"):
        (lab.root / f"old/TS_1_{half}.mrc").rename(lab.root / f"new/TS_2_{half}.mrc")
        (lab.root / f"old/TS_2_{half}.mrc").rename(lab.root / f"new/cell_{half}.mrc")
    ddw.run(lab.root / "new", project_dir=lab.project, report=False, check_result=False)
    assert_kept(lab, finished)
    fitted = RunRecord.of(Project(lab.project)).tomograms
    assert [Path(one.files[0]).name for one in fitted] == ["TS_2_even.mrc", "cell_even.mrc"]


@pytest.mark.parametrize("content", [None, b"", b"{}"])
def test_a_lost_fit_json_is_made_anew(lab, finished, content):
    record = lab.project / FIT / "fit.json"
    record.unlink() if content is None else record.write_bytes(content)
    other = lab.run(model=lab.project, project_dir=lab.root / "other")
    assert np.array_equal(mrcfile.read(other[0]), mrcfile.read(lab.run()[0]))
    assert_kept(lab, finished)
    before = json.loads((finished.project / FIT / "fit.json").read_text())
    assert json.loads(record.read_text()) | {"subtomo_dir": 0} == before | {"subtomo_dir": 0}


def with_values(**values):
    return lambda content: json.dumps(json.loads(content) | values).encode()


DAMAGE = {
    "no keys": lambda _: b"{}",
    "empty": lambda _: b"",
    "cut short": lambda content: content[: len(content) // 2],
    "a list": lambda _: b"[1]",
    "nested": lambda _: b"[" * 100_000,
    "not text": lambda _: bytes(range(256)),
    "utf-16": lambda content: content.decode().encode("utf-16"),
    "version": with_values(ddw_run_format="two"),
    "options": with_values(fitting={"width": "wide"}),
    "manifest": with_values(manifest={"tomograms": 3}),
    "split": lambda content: content.replace(b'"val": [', b'"fitting": ['),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_run_record_is_made_anew(lab, finished, damage):
    record = lab.project / ".ddw/run.json"
    record.write_bytes(DAMAGE[damage](record.read_bytes()))
    lab.run()
    assert_kept(lab, finished)
    assert json.loads(record.read_text())["version"] == "version_0"


def test_the_fit_outlives_the_record_and_the_config(lab, finished):
    for name in (".ddw/run.json", "config.yaml"):
        (lab.project / name).write_text("{}")
    for _ in range(2):
        lab.run()
    assert_kept(lab, finished)


def test_wiped_subtomos_come_back_however_ddw_would_choose_them_now(lab, finished, monkeypatch):
    monkeypatch.delattr(masks, "_drafted")
    shutil.rmtree(lab.project / "subtomos")
    lab.run()
    assert_kept(lab, finished)
    mine, theirs = (contents(one.project / "subtomos/fitting_subtomos") for one in (lab, finished))
    assert mine == theirs


def test_the_mask_that_a_killed_run_began_is_cleared_away(lab):
    left = Draft.begin(lab.project / "masks/TS_1.mrc").temporary
    lab.run(**TINY_FIT)
    assert not left.exists()


def test_a_damaged_subtomo_is_cut_again_for_a_fit_that_has_not_ended(lab, finished):
    shutil.rmtree(lab.project / "logs")
    subtomo = Path("subtomos/fitting_subtomos/subtomo1/0.pt")
    (lab.project / subtomo).write_bytes(b"")
    lab.run()
    assert (lab.project / subtomo).read_bytes() == (finished.project / subtomo).read_bytes()


def test_a_damaged_last_checkpoint_is_made_anew_from_the_resume_state(lab, finished):
    last = lab.project / FIT / "checkpoints/epoch/epoch=0.ckpt"
    ddw.fit_model(config=lab.project / "config.yaml")
    last.write_bytes(last.read_bytes()[:999])
    lab.run()
    assert lab.fits() == ["version_0"]
    assert same_weights(last, finished.project / FIT / "resume.ckpt")


def test_tilts_that_are_measured_otherwise_now_are_no_change(lab, finished):
    record = json.loads((path := lab.project / ".ddw/run.json").read_text())
    for origin in record["manifest"]["tomograms"]:
        origin["wedge"] = origin["measured_wedge"] = {"tilt_min": -55, "tilt_max": 55}
    path.write_text(json.dumps(record))
    lab.run()
    assert_kept(lab, finished)


def test_one_changed_voxel_stops_the_run_until_a_new_fit_is_allowed(lab, finished):
    half = lab.halves / "TS_2_odd.mrc"
    status = half.stat()
    with mrcfile.open(half, "r+") as file:
        file.data[5, 6, 7] += 1e-3
    os.utime(half, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(SettingsError, match=r"the voxels of .*TS_2_even.mrc changed.*--refit"):
        lab.run()
    assert_kept(lab, finished)
    for _ in range(2):
        lab.run(refit=True, **TINY_FIT)
    assert lab.fits() == ["version_0", "version_1"]


def test_an_option_asks_for_a_fit_only_when_it_is_new(lab):
    angles = lab.root / "angles.tlt"
    angles.write_text("-50\n0\n50\n")
    lab.run(tilt_files=angles, **TINY_FIT)
    angles.write_text("-40\n0\n40\n")
    with pytest.raises(SettingsError, match=r"the tilts of .* changed.*--refit"):
        lab.run(tilt_files=angles)
    lab.run(tilt_range="-40,40", **TINY_FIT)
    assert lab.fits() == ["version_0", "version_1", "version_2"]


def test_other_tomograms_do_not_take_over_a_project(lab, small):
    add_pair(small, lab.root / "other", 7)
    with pytest.raises(SettingsError, match=r"made on other tomograms.*--refit.*--model"):
        ddw.run(lab.root / "other", project_dir=lab.project)


def test_a_fit_from_another_model_needs_neither_it_nor_its_logdir_again(lab, subtomos, tmp_path):
    start = ddw.fit_model(
        subtomo_dir=subtomos, logdir=tmp_path, **tiny_fit("matched", num_epochs=1)
    )
    own = {"project_dir": lab.root / "second"}
    lab.run(**own, init_from=start, num_epochs=1, logdir=lab.root / "logs")
    shutil.rmtree(tmp_path / "version_0")
    lab.run(**own, recipe="matched", width=4)
    assert os.listdir(lab.root / "logs") == ["version_0"]
    assert not (lab.root / "second/logs").exists()


@pytest.mark.parametrize(("letters", "options"), [(240, {}), (226, {"separate_halves": True})])
def test_a_name_that_is_too_long_is_refused_before_the_fit(small, tmp_path, letters, options):
    shutil.copy(small / "odd.mrc", tmp_path / "o.mrc")
    long = shutil.copy(small / "even.mrc", tmp_path / f"{'e' * letters}.mrc")
    with pytest.raises(DdwError, match=r"past the limit of 240.*shorter name"):
        ddw.run(long, tmp_path / "o.mrc", project_dir=tmp_path / "project", **options)
    assert not (tmp_path / "project").exists()


def test_the_longest_name_that_is_allowed_can_be_written(lab, small):
    shutil.copy(small / "odd.mrc", lab.root / "o.mrc")
    long = shutil.copy(small / "even.mrc", lab.root / f"{'e' * 226}.mrc")
    options = {"project_dir": lab.root / "long", "model": lab.project, "check_result": False}
    for strength in (1, 0.5):
        (output,) = ddw.run(long, lab.root / "o.mrc", **options, report=False, strength=strength)
    assert len(Path(output).name) == 240
    assert Path(f"{output}~").exists()
