import re
import shutil
import signal
import threading
import time
from types import SimpleNamespace

import mrcfile
import numpy as np
import pytest

import ddw
from ddw.errors import DdwError
from ddw.pipeline.arrivals import Arrivals
from ddw.pipeline.selection import are_enough
from ddw.settings.workflows import RunSettings
from tests.pipeline.projects import TINY_FIT, Lab, add_pair
from tests.support import finish, started, wait_until


def copy_slowly(source, target, sized_first):
    """With pauses that are longer than the settle time."""
    content = source.read_bytes()
    with target.open("wb", buffering=0) as stream:
        if sized_first:
            stream.truncate(len(content))
        stream.write(content[: len(content) // 2])
        time.sleep(0.6 if target.stem.endswith("odd") else 0.05)
        stream.write(content[len(content) // 2 :])


@pytest.mark.slow
def test_ten_slow_pairs_and_a_kill_give_each_result_once(small, tmp_path):
    lab, whole = Lab(tmp_path), tmp_path / "whole"
    lab.halves.mkdir()
    options = {"project_dir": lab.project, "subtomo_size": 12, "precision": "float32", "fit_on": 3}
    options |= TINY_FIT | {"watch": True, "settle_time": 0.4}
    words = [lab.halves, "--no-report", "--no-check-result"]

    def collect(numbers):
        for number in numbers:
            add_pair(small, whole, number)
            for name in (f"TS_{number}_even.mrc", f"TS_{number}_odd.mrc"):
                copy_slowly(whole / name, lab.halves / name, sized_first=number % 2)

    def results():
        return sorted(lab.project.glob("refined_tomograms/TS*"))

    with started("run", options, words=words) as process:
        wait_until((lab.project / ".ddw/run").exists)
        collect(range(4))
        copying = threading.Thread(target=collect, args=(range(4, 7),))
        copying.start()
        wait_until(lambda: len(results()) >= 4 or process.poll() is not None)
        process.kill()
        first = finish(process)[1]
    before = {file: file.stat().st_mtime_ns for file in results()}
    assert len(before) >= 4, first
    with started("run", options, words=words) as process:
        copying.join()
        wait_until(lambda: len(results()) == 7 or process.poll() is not None)
        collect(range(7, 10))
        wait_until(lambda: len(results()) == 10 or process.poll() is not None)
        process.send_signal(signal.SIGTERM)
        code, second = finish(process)
    assert code == 75, second
    assert not re.search("failed|Skipping|Traceback", first + second)
    assert lab.fits() == ["version_0"]
    assert before.items() <= {file: file.stat().st_mtime_ns for file in results()}.items()
    plain = {"precision": "float32", "report": False, "check_result": False}
    expected = ddw.run(whole, project_dir=tmp_path / "plain", model=lab.project, **plain)
    for result, other in zip(results(), expected, strict=True):
        assert np.array_equal(mrcfile.read(result), mrcfile.read(other))


@pytest.mark.slow
def test_after_the_idle_time_it_fits_on_what_has_come(small, tmp_path, capsys):
    lab = Lab(tmp_path)
    for number in (1, 2, 3):
        add_pair(small, lab.halves, number)
    cut = lab.halves / "TS_2_odd.mrc"
    cut.write_bytes(cut.read_bytes()[:5000])
    watching = {"watch": True, "settle_time": 0.05, "idle_time": 0.2, "leave_out": "TS_3"}
    (output,) = lab.run(**TINY_FIT, **watching, report=True)
    assert "TS_1" in output
    assert re.search(r"TS_2 +skipped .*cut short", capsys.readouterr().err)
    assert "<h2>Methods" in (lab.project / "report.html").read_text()


def test_a_tomogram_that_is_written_again_is_taken_again(small, tmp_path):
    add_pair(small, tmp_path, 1)
    watching = {"watch": True, "settle_time": 0.01, "idle_time": 0.1}
    arrivals = Arrivals(RunSettings(even=tmp_path, project_dir=tmp_path / "p", **watching))
    assert [arrivals.wait(), arrivals.wait(until=0), arrivals.wait()] == [["TS_1"], [], None]
    shutil.copy(small / "odd.mrc", tmp_path / "TS_1_odd.mrc")
    assert arrivals.written_again(["TS_1"]) == ["TS_1"]
    assert arrivals.wait() == ["TS_1"]


@pytest.mark.parametrize(("ends_in_zeros", "seconds"), [(False, 30), (True, 300)])
def test_a_pair_is_taken_once_it_has_rested(small, tmp_path, monkeypatch, ends_in_zeros, seconds):
    add_pair(small, tmp_path, 1)
    with mrcfile.open(tmp_path / "TS_1_odd.mrc", "r+") as half:
        half.data[12:] *= not ends_in_zeros
    pauses = []
    clock = SimpleNamespace(monotonic=lambda: sum(pauses), sleep=pauses.append)
    monkeypatch.setattr("ddw.pipeline.arrivals.time", clock)
    arrivals = Arrivals(RunSettings(even=tmp_path, project_dir=tmp_path / "p", watch=True))
    assert (arrivals.wait(), sum(pauses)) == (["TS_1"], seconds)


@pytest.mark.parametrize(
    ("options", "needed"),
    [
        ({"fit_on": 3}, 3),
        ({"fit_only": "TS_2"}, 2),
        ({"fit_only": "TS_*", "fit_on": 3}, 3),
        ({"mask_files": ["TS_1_mask.mrc", "TS_4_mask.mrc"]}, 4),
    ],
)
def test_the_fit_waits_for_the_tomograms_that_it_is_to_use(options, needed):
    settings = RunSettings(even="halves", project_dir="p", watch=True, **options)
    entries = [SimpleNamespace(short_name=f"TS_{n}", wedge=True, files=[]) for n in range(1, 6)]
    assert [are_enough(entries[:count], settings) for count in range(6)].index(True) == needed


def test_what_cannot_be_watched_is_refused(tmp_path):
    lab = Lab(tmp_path)
    with pytest.raises(DdwError, match="halves does not exist"):
        lab.run(watch=True)
    lab.halves.mkdir()
    for options, cause in (
        ({"idle_time": 1}, "need --watch"),
        ({"watch": True, "settle_time": 0.01, "idle_time": 0.01}, "No tomogram to restore came"),
    ):
        with pytest.raises(DdwError, match=cause):
            lab.run(**options)
