"""A night's collection with bad tomograms in it: the table, the choice, and the export."""

import csv
import io
import shutil
from pathlib import Path

import mrcfile
import numpy as np
import pytest
import torch

import ddw
from ddw.layout import Project
from ddw.physics.fourier import filtered, radii
from ddw.project.results import read_results
from ddw.project.table import Row, Table, csv_text, result_key, update_table
from ddw.surveying.choice import _representatives
from tests.pipeline.projects import QUICK, TINY_FIT
from tests.specimens import recorded

GOOD, BAD = ["TS_1", "TS_4", "TS_7"], ["TS_2", "TS_3", "TS_5", "TS_6", "TS_8"]


def lamella(seed, layers):
    white = torch.randn(48, 40, 48, generator=torch.Generator().manual_seed(seed))
    inside = (torch.arange(48) - 23.5).abs() < layers / 2
    return filtered(white, torch.exp(-((radii(white.shape) / 0.4) ** 2))) * inside[:, None, None]


@pytest.fixture(scope="module")
def night(tmp_path_factory):
    folder = tmp_path_factory.mktemp("night")
    tomograms = {name: recorded(lamella(n, 14 + 2 * n), 1, False, n) for n, name in enumerate(GOOD)}
    tomograms |= {
        "TS_2": recorded(lamella(3, 16), 5, False, 3),  # a low dose
        "TS_3": recorded(lamella(4, 38), 1, False, 4),  # very thick
        "TS_5": torch.zeros(2, 48, 40, 48),
        "TS_6": tomograms["TS_1"][:1],
        "TS_8": tomograms["TS_4"].flip(2),
    }
    for name, halves in tomograms.items():
        for word, half in zip(("even", "odd"), halves, strict=False):
            mrcfile.write(folder / f"{name}_{word}.mrc", half.numpy().copy(), voxel_size=60)
    return folder


@pytest.fixture(scope="module")
def restored(night, tmp_path_factory):
    project = tmp_path_factory.mktemp("project")
    ddw.run(night, project_dir=project, leave_out="TS_8", verbose=False, **QUICK, **TINY_FIT)
    return project


@pytest.fixture
def project(restored, tmp_path):
    return Path(shutil.copytree(restored, tmp_path / "project"))


def table(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return {row["name"]: row for row in csv.DictReader(file)}


@pytest.mark.slow
def test_every_tomogram_has_a_row_and_the_bad_are_last_and_not_fitted_on(restored):
    rows = table(restored / "tomograms.csv")
    assert (sorted([*rows][:3]), sorted([*rows][3:])) == (GOOD, BAD)
    assert sorted(name for name in rows if rows[name]["fitted_on"] == "yes") == GOOD
    for name, status, words in (
        ("TS_2", "not tested", "Weak signal"),
        ("TS_3", "not tested", "Very thick"),
        ("TS_5", "skipped", "blank"),
        ("TS_6", "skipped", "No other half"),
        ("TS_8", "left out", "--leave-out"),
    ):
        assert rows[name]["status"] == status and words in rows[name]["note"]
    for name, layers in (("TS_1", 14), ("TS_4", 16), ("TS_7", 18), ("TS_3", 38)):
        assert float(rows[name]["thickness_nm"]) == pytest.approx(6 * layers, rel=0.1)
        assert Path(rows[name]["result"]).is_file()


@pytest.mark.slow
def test_inspect_gives_the_part_that_needs_no_model(night, restored, tmp_path, capsys):
    found = ddw.inspect(night, project_dir=tmp_path)
    own, later = (table(folder / "tomograms.csv") for folder in (tmp_path, restored))
    assert sorted(own) == sorted(later) and found["settings"]["fit_on"] == [*GOOD, "TS_8"]
    for column in ("snr", "thickness_nm", "slope_degrees", "shared_resolution_angstrom", "beads"):
        assert own["TS_1"][column] == later["TS_1"][column] != ""
    assert f"{own['TS_3']['thickness_nm']} nm" in capsys.readouterr().out


@pytest.mark.slow
def test_export_takes_what_is_supported_or_named(project, tmp_path, capsys):
    def exported(**options):
        files = ddw.export(
            project_dir=project, to="warp", contrast="keep", output_dir=tmp_path, **options
        )
        return [Path(file).name[:4] for file in files]

    weak = next(one for one in read_results(Project(project)) if "TS_2" in one.output)
    doubt = Row(name="TS_2", status="not supported", note="It was made up.")
    update_table(Project(project), tested={result_key(weak): doubt})
    assert exported() == exported(only="TS_*") == ["TS_1", "TS_3", "TS_4", "TS_7"]
    said = capsys.readouterr().err
    assert "TS_2 is not exported (not supported). It was made up." in said
    assert "TS_5 is not exported (skipped)" in said
    assert exported(only="TS_2,TS_4,TS_7", leave_out="TS_7,TS_5") == ["TS_2", "TS_4"]
    with pytest.raises(ddw.SettingsError, match="--only: no tomogram is named TS_9"):
        exported(only="TS_9")
    with pytest.raises(ddw.InputError, match="Nothing is left to export"):
        exported(only="TS_5")
    again = weak.model_copy(update={"made_from": weak.made_from | {"--strength": 0.5}})
    assert Table.of(Project(project)).row_of(again).status == "not tested"


@pytest.mark.slow
def test_a_rejected_result_has_a_row_and_is_not_exported(night, tmp_path, restored, monkeypatch):
    monkeypatch.setattr("ddw.refining.restoration.Restoration.fault", lambda _: "It is wrong.")
    with pytest.raises(ddw.DdwError):
        ddw.run(*sorted(night.glob("TS_1_*")), project_dir=tmp_path, model=restored, **QUICK)
    assert table(tmp_path / "tomograms.csv")["TS_1"]["status"] == "rejected"
    with pytest.raises(ddw.InputError):
        ddw.export(project_dir=tmp_path, to="warp", output_dir=tmp_path / "out")


def test_a_table_that_the_user_has_edited_stays(tmp_path):
    project = Project(tmp_path)
    for name in ("a", "b"):
        update_table(project, unrestored={"night": [Row(name=name, status="skipped")]})
    assert [*table(project.table)] == ["b"]
    project.table.write_bytes(edited := project.table.read_bytes() + b"my note")
    for name in ("c", "d"):
        update_table(project, unrestored={name: [Row(name=name, status="skipped")]})
    assert project.table.read_bytes() == edited
    assert [*table(tmp_path / "tomograms-ddw1.csv")] == ["b", "c", "d"]


def test_names_stay_text_in_a_spreadsheet():
    marked = ["=1+1", "+A1", "-A1", "@SUM(A1)", "\t=A1", "007", "1E5", "MAR1", "true"]
    plain = ["TS_01", 'a,"b"\n;=c', "Zellkern_ä", "marker_1"]
    text = csv_text([Row(name=name, status="usable", tilt_min=-60) for name in marked + plain])
    rows = list(csv.DictReader(io.StringIO(text, newline="")))
    assert [row["name"] for row in rows] == [f"'{name}" for name in marked] + plain
    assert float(rows[0]["tilt_min"]) == -60


def test_each_kind_of_tomogram_gets_a_representative():
    kinds = np.repeat([0, 1, 2], [20, 3, 2])
    traits = 5.0 * np.eye(3)[kinds] + np.random.default_rng(0).normal(0, 0.3, (25, 3))
    traits[::2, 0] = np.nan
    assert sorted(kinds[_representatives(traits, 3)]) == [0, 1, 2]
