import json
import os
import shutil
from pathlib import Path

import mrcfile
import numpy as np
import pytest

import ddw
from ddw.errors import DdwError, InputError
from tests.support import correlation, flags, halves_in, rewritten, run_command

pytestmark = pytest.mark.slow
QUICK = {"num_epochs": 2, "width": 4, "seed": 0, "precision": "float32", "subtomo_size": 16}


@pytest.fixture
def run(tmp_path):
    def run_on(*inputs, project="project", **changes):
        return ddw.run(
            *inputs, project_dir=tmp_path / project, **QUICK | {"report": False} | changes
        )

    return run_on


def fits(project):
    return sorted(os.listdir(project / "logs"))


def add_to_warp_folder(phantom, folder, name, change=np.copy):
    for half in ("even", "odd"):
        (folder / half).mkdir(parents=True, exist_ok=True)
        values = change(mrcfile.read(phantom / f"{half}.mrc")).astype("f2")
        mrcfile.write(folder / half / f"{name}.mrc", values, overwrite=True, voxel_size=12.5)


def test_a_run_on_two_ranks_writes_a_config_that_the_three_commands_accept(phantom, tmp_path):
    options = QUICK | {"project_dir": tmp_path, "num_processes": 2}
    code, output = run_command("run", options, words=[phantom / "even.mrc", phantom / "odd.mrc"])
    assert code == 0, output
    assert (tmp_path / "report.html").exists()
    result = tmp_path / "refined_tomograms/even+odd_refined.mrc"
    written = result.stat().st_mtime_ns
    for command in (ddw.prepare_data, ddw.fit_model, ddw.refine_tomogram):
        command(config=tmp_path / "config.yaml", num_processes=1)
    assert fits(tmp_path) == ["version_0"]
    assert result.stat().st_mtime_ns == written


def test_storage_does_not_change_the_result(run, phantom, tmp_path):
    (plain,) = run(phantom / "even.mrc", phantom / "odd.mrc")
    stored = rewritten(phantom, tmp_path / "stored", lambda v: v.transpose(1, 0, 2) * 1e-6)
    (turned,) = run(stored / "even.mrc", stored / "odd.mrc", project="other")
    assert np.allclose(
        mrcfile.read(turned).transpose(1, 0, 2) * 1e6, mrcfile.read(plain), atol=1e-3
    )


def test_a_project_skips_the_bad_and_grows_without_a_new_fit(run, phantom, tmp_path):
    folder, project = tmp_path / "reconstruction", tmp_path / "project"
    few = {"fit_on": 1, "tilt_range": "-60,60"}
    for name in ("m", "n", "unpaired", "cut"):
        add_to_warp_folder(phantom, folder, name)
    (folder / "odd/unpaired.mrc").unlink()
    (folder / "odd/cut.mrc").write_bytes(b"")
    add_to_warp_folder(phantom, folder, "mflat", np.zeros_like)
    assert len(run(folder, **few)) == 2
    (folder / "odd/mflat.mrc").unlink()
    assert os.listdir(project / "masks") == ["m.mrc"]

    for name in "abc":
        add_to_warp_folder(phantom, folder, name)
    assert len(run(folder, **few)) == 5
    assert fits(project) == ["version_0"]
    assert not list(project.glob("refined_tomograms/*~"))

    add_to_warp_folder(phantom, folder, "m", np.negative)
    with pytest.raises(DdwError, match=r"the voxels of .*m.mrc changed.*--refit"):
        run(folder, **few)
    run(folder, **few, refit=True)
    run(folder, **few, num_epochs=1)
    assert fits(project) == ["version_0", "version_1", "version_2"]
    assert len(list(project.glob("refined_tomograms/*.mrc~"))) == 5


def test_a_run_does_not_replace_subtomos_made_by_hand(run, phantom, tmp_path):
    halves = {"tomo0_files": phantom / "even.mrc", "tomo1_files": phantom / "odd.mrc"}
    ddw.prepare_data(**halves, subtomo_size=8, project_dir=tmp_path / "project")
    with pytest.raises(InputError, match="did not make"):
        run(*halves.values())


def test_a_model_only_refines(run, phantom, models, tmp_path):
    (output,) = run(phantom / "even.mrc", phantom / "odd.mrc", model=models["matched"])
    assert Path(output).exists()
    assert not (tmp_path / "project/logs").exists()


def test_a_tomogram_without_halves_runs_and_says_what_that_costs(run, phantom, capsys):
    (output,) = run(phantom / "even.mrc", num_epochs=20, width=16)
    truth = mrcfile.read(phantom / "truth.mrc")
    assert (
        correlation(mrcfile.read(output), truth)
        > correlation(mrcfile.read(phantom / "even.mrc"), truth) + 0.2
    )
    assert "Without halves" in capsys.readouterr().err


def test_a_real_tomogram_without_halves_runs(run, shared_data):
    (output,) = run(shared_data / "formats/microtubule_single.mrc", num_epochs=1)
    assert mrcfile.read(output).shape == (36, 206, 94)


def test_correcting_the_ctf_comes_nearer_to_the_truth(run, tmp_path):
    ddw.simulate(tmp_path, shape=[32, 48, 56], snr=2, defocus_um=5, voxel_size_angstrom=10)
    halves, longer = (tmp_path / "even.mrc", tmp_path / "odd.mrc"), {"num_epochs": 12, "width": 16}
    plain, corrected = (
        correlation(
            mrcfile.read(run(*halves, **longer, **ctf)[0]), mrcfile.read(tmp_path / "truth.mrc")
        )
        for ctf in ({}, {"defocus_um": 5})
    )
    assert corrected > plain + 0.05
    # Either model serves for the other task too.
    for version, ctf, own in ((0, {"defocus_um": 5}, corrected), (1, {}, plain)):
        model = tmp_path / f"project/logs/version_{version}"
        (output,) = run(*halves, project=f"other{version}", model=model, **ctf)
        assert correlation(mrcfile.read(output), mrcfile.read(tmp_path / "truth.mrc")) > own - 0.05


def test_data_with_no_wedge_asks_for_the_tilts(run, phantom):
    with pytest.raises(InputError, match="--tilt-range"):
        run(phantom / "truth.mrc")


def test_inspect_prints_json(phantom, capsys):
    found = ddw.inspect(phantom / "even.mrc", phantom / "odd.mrc", json=True)
    assert json.loads(capsys.readouterr().out) == found
    assert found["settings"]["subtomo_size"] == 20
    assert min(found["disk_bytes"], found["memory_bytes"]) > 10**6


def test_wiped_subtomos_come_back_the_same_so_the_fit_is_kept(run, phantom, tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/subtomos").symlink_to(tmp_path / "scratch/subtomograms")
    for _ in range(2):
        run(phantom / "even.mrc", phantom / "odd.mrc", seed=None)
        shutil.rmtree(tmp_path / "scratch")
    assert fits(tmp_path / "project") == ["version_0"]


def test_warps_halves_are_not_flipped_twice_in_silence(run, phantom, shared_data, tmp_path):
    add_to_warp_folder(phantom, tmp_path / "reconstruction", "a")
    with pytest.raises(DdwError, match="--phase-flipped"):
        run(tmp_path / "reconstruction", defocus_um=3)
    shutil.copy(shared_data / "formats/warp.xml", tmp_path / "a.xml")
    run(tmp_path / "reconstruction", defocus_um=3)
    ctf = json.loads((tmp_path / "project/subtomos/manifest.json").read_text())["tomograms"][0][
        "ctf"
    ]
    assert (ctf["defocus_um"], ctf["phase_flipped"]) == (3, True)


def test_angle_files_go_to_their_tomograms_by_name(phantom, tmp_path):
    limits = {"TS_1": 57, "TS_10": 58, "TS_1_2": 59}
    for name in (*limits, "TS_1_3"):
        add_to_warp_folder(phantom, tmp_path / "halves", f"{name}_10.00Apx")
    for name, limit in limits.items():
        (tmp_path / f"{name}.tlt").write_text(f"{-limit}\n{limit}\n")
    found = ddw.inspect(tmp_path / "halves", tilt_files=sorted(tmp_path.glob("*.tlt")))
    assert {one["name"][:-9]: one["stated_tilts"][1] for one in found["tomograms"]} == limits
    assert [one["name"] for one in found["skipped"]] == ["TS_1_3_10.00Apx"]


def test_results_that_cannot_be_written_are_refused_before_the_fit(run, phantom, tmp_path):
    tiny = rewritten(phantom, tmp_path / "tiny", lambda values: values * 1e-6)
    for options, cause in (
        ({"output_dtype": "float16"}, "float16 cannot hold"),
        ({"output_dir": tiny / "even.mrc/results"}, "even.mrc/results"),
    ):
        with pytest.raises(DdwError, match=cause):
            run(tiny / "even.mrc", tiny / "odd.mrc", **options)
    assert not (tmp_path / "project/subtomos").exists()


def test_models_of_the_paper_recipe_can_be_reused(run, phantom, models, shared_data):
    halves = phantom / "even.mrc", phantom / "odd.mrc"
    (theirs,) = run(*halves, model=shared_data / "original/model.ckpt")
    (adapted,) = run(*halves, project="other", init_from=models["paper"], width=None)
    assert correlation(mrcfile.read(theirs), mrcfile.read(adapted)) > 0


@pytest.mark.parametrize("optics", [{"phase_flipped": True}, {"voltage_kv": 200}])
def test_optics_of_the_fit_are_not_forgotten_when_refining(run, phantom, tmp_path, optics):
    run(phantom / "even.mrc", phantom / "odd.mrc", defocus_um=3, num_epochs=1, **optics)
    refining = {**halves_in(phantom), "project_dir": tmp_path / "project", "defocus_um": 3}
    with pytest.raises(DdwError, match=f"fitted with {' '.join(flags(optics))}\\."):
        ddw.refine_tomogram(**refining)
    ddw.refine_tomogram(**refining, phase_flipped=False, voltage_kv=300)
