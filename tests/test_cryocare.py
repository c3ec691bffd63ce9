import gzip
import io
import json
import os
import subprocess
import tarfile
from pathlib import Path

import mrcfile
import pytest

import ddw
from ddw.cryocare import jobs
from ddw.cryocare.archive import pack
from ddw.errors import SettingsError
from tests.support import contents, correlation, rewritten

EVEN, ODD = (f"Tomograms/job7/tomograms/rec_TS_1_half{half}.mrc" for half in (1, 2))


@pytest.fixture
def relion(phantom, tmp_path, monkeypatch):
    project = tmp_path / "relion"
    (project / EVEN).parent.mkdir(parents=True)
    for name, half in ((EVEN, "even.mrc"), (ODD, "odd.mrc")):
        (project / name).write_bytes((phantom / half).read_bytes())
    monkeypatch.chdir(project)
    return project


def conf(folder, **keys):
    (folder / "conf.json").write_text(json.dumps(keys, default=str))
    return folder / "conf.json"


def call(executable, folder, **keys):
    """From another program's environment."""
    environ = {"PATH": os.defpath, "PYTHONHOME": "/none", "OMP_NUM_THREADS": "1"}
    command = [executable, "--conf", conf(folder, **keys)]
    return subprocess.run(command, env=environ, capture_output=True, text=True)


@pytest.mark.slow
def test_relions_training_and_scipions_prediction(relion, phantom, tmp_path):
    options = {"num_epochs": 1, "width": 4, "seed": 0, "report": False, "scratch_dir": "a 'b' `c`"}
    extract, train, predict = ddw.cryocare_executables(tmp_path / "it's $HOME", **options)
    data = "Denoise/job8/external/training"
    done = call(extract, relion, even=[EVEN], odd=[ODD], split=0.9, path=data, overwrite="True")
    assert done.returncode == 0 and "ignores these keys" in done.stderr and "split" in done.stderr
    keys = {"train_data": data, "model_name": "model", "path": "Denoise/job8", "epochs": 100}
    done = call(train, relion, **keys, overwrite="True", gpu_id=[0])
    assert done.returncode == 0, done.stderr
    assert "num_epochs: 1" in (relion / "Denoise/job8/model_ddw/config.yaml").read_text()

    keys = {"path": "Denoise/job8/model.tar.gz", "n_tiles": [1, 1, 1], "output": "extra/TS_1"}
    done = call(predict, relion, **keys, even=EVEN, odd=f"{ODD}:mrc", overwrite=False, gpu_id=0)
    assert done.returncode == 0, done.stderr
    assert [str(path) for path in contents(relion / "extra")] == ["TS_1/rec_TS_1_half1.mrc"]
    truth, result = map(mrcfile.read, (phantom / "truth.mrc", "extra/TS_1/rec_TS_1_half1.mrc"))
    assert correlation(result, truth) > correlation(mrcfile.read(EVEN), truth)


@pytest.mark.slow
def test_one_bad_pair_leaves_no_output(relion, phantom, models, capsys):
    pack(relion / models["matched"], relion / "model.tar.gz")
    bad = rewritten(phantom, relion / "bad", lambda values: values * 0)
    (relion / "out").mkdir()
    (relion / "out/even.mrc").write_text("from an earlier job")
    halves = {"even": [EVEN, bad / "even.mrc"], "odd": [ODD, bad / "odd.mrc"]}
    keys = {"path": "model.tar.gz", "output": "out", "overwrite": "True"}
    with pytest.raises(ddw.InputError, match=r"bad/even\.mrc was not restored"):
        jobs.predict(conf(relion, **halves, **keys), {})
    assert "it is blank" in capsys.readouterr().err
    assert contents(relion / "out") == {Path("even.mrc~"): b"from an earlier job"}


def test_a_model_that_cannot_be_used_costs_no_earlier_result(relion):
    (relion / "out").mkdir()
    (relion / "out/rec_TS_1_half1.mrc").write_text("from an earlier job")
    file = conf(relion, path=EVEN, even=EVEN, odd=ODD, output="out", overwrite=True)
    for _ in range(2):
        with pytest.raises(ddw.InputError, match="is not a model"):
            jobs.predict(file, {})
    assert contents(relion / "out") == {Path("rec_TS_1_half1.mrc~"): b"from an earlier job"}


def test_the_result_of_compressed_halves_is_not_named_like_a_compressed_file(relion, models):
    for half in (EVEN, ODD):
        Path(f"{half}.gz").write_bytes(gzip.compress(Path(half).read_bytes(), 1))
    halves = {"even": f"{EVEN}.gz", "odd": f"{ODD}.gz"}
    jobs.predict(conf(relion, **halves, path=models["matched"], output="out"), {})
    assert os.listdir(relion / "out") == ["rec_TS_1_half1.mrc"]


def test_a_failed_extraction_fails_the_training_and_leaves_no_model(relion):
    jobs.extract_train_data(conf(relion, even=[EVEN], odd=[ODD], path="data"), {})
    with pytest.raises(ddw.InputError, match=r"gone\.mrc does not exist"):
        jobs.extract_train_data(conf(relion, even=[EVEN], odd=["gone.mrc"], path="data"), {})
    (relion / "m.tar.gz").write_text("from an earlier job")
    with pytest.raises(ddw.InputError, match="no list of tomograms"):
        jobs.train(conf(relion, train_data="data", model_name="m", path=".", overwrite="True"), {})
    assert [path.name for path in relion.glob("m.*")] == ["m.tar.gz~"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({}, "cryoCARE's own models cannot be used"),
        ({"path": EVEN}, "is not a model"),
        ({"output": "Tomograms/job7/tomograms"}, "would replace the halves"),
        ({"output": "taken", "overwrite": "False"}, "exists. Remove it"),
        ({"odd": [ODD, ODD]}, "both halves of each"),
        ({"gpu_id": "first"}, "mend the key `gpu_id`"),
        ({"output": None}, "mend the key `output`"),
    ],
)
def test_a_prediction_that_cannot_work_changes_nothing(relion, changes, message):
    with tarfile.open("cryocare.tar.gz", "w:gz") as archive:
        archive.addfile(tarfile.TarInfo("model/weights_best.h5"), io.BytesIO())
    (relion / "taken").mkdir()
    (relion / "taken/rec_TS_1_half1.mrc").write_text("the user's")
    keys = {"path": "cryocare.tar.gz", "even": EVEN, "odd": ODD, "output": "out", "overwrite": True}
    file = conf(relion, **keys | changes)
    before = contents(relion)
    with pytest.raises(ddw.DdwError, match=message):
        jobs.predict(file, {})
    assert contents(relion) == before


def test_cryocares_own_executables_and_bad_options_are_refused(tmp_path):
    with pytest.raises(ddw.SettingsError, match="--beam-axis and --tilt-axis"):
        ddw.cryocare_executables(tmp_path, beam_axis="z", tilt_axis="z")
    (tmp_path / "cryoCARE_train.py").write_text("#!python")
    with pytest.raises(ddw.StorageError, match="--overwrite"):
        ddw.cryocare_executables(tmp_path)
    assert len(contents(tmp_path)) == 1
    ddw.cryocare_executables(tmp_path, overwrite=True)
    ddw.cryocare_executables(tmp_path, time_limit="30s")
    assert '"time_limit": 30.0' in (tmp_path / "cryoCARE_train.py").read_text()


def test_a_number_too_long_for_python_is_refused(tmp_path):
    (conf := tmp_path / "predict.json").write_text(f'{{"gpu_id": {"9" * 5000}}}')
    with pytest.raises(SettingsError, match="is not a JSON file"):
        jobs.predict(conf, {})
