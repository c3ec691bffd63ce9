"""A run goes on, or stops cleanly, and can be followed meanwhile."""

import signal
import sys
import time
from types import SimpleNamespace

import pytest

from ddw.checkpoints.checkpoint import read_checkpoint
from ddw.checkpoints.versions import Version
from ddw.fitting import logger
from ddw.settings.stages import FitSettings
from ddw.storage.lease import Lease
from ddw.storage.remote import Destination
from tests.pipeline.projects import QUICK, TINY_FIT, Lab, add_pair
from tests.support import finish, started, wait_until

ENDLESS = {"num_epochs": 100_000, "report": True}


@pytest.fixture
def fresh(small, tmp_path):
    add_pair(small, tmp_path / "halves", 1)
    return Lab(tmp_path)


def running(lab, options=(), **arguments):
    given = QUICK | TINY_FIT | {"project_dir": lab.project} | dict(options)
    switches = [f"--no-{name.replace('_', '-')}" for name in given if given[name] is False]
    given = {name: value for name, value in given.items() if value is not False}
    return started("run", given, words=[lab.halves, *switches], **arguments)


def saved_step(lab):
    state = lab.project / "logs/version_0/resume.ckpt"
    wait_until(state.exists)
    return read_checkpoint(state).step


@pytest.mark.slow
def test_a_dropped_login_saves_and_stops_and_the_report_shows_it(fresh, cold_start):
    page = fresh.project / "report.html"
    with running(fresh, ENDLESS, preexec_fn=lambda: signal.signal(1, signal.SIG_DFL)) as process:
        wait_until(lambda: page.exists() and " left</h1>" in page.read_text())
        assert 'http-equiv="refresh"' in page.read_text()
        process.send_signal(signal.SIGHUP)
        code, output = finish(process)
    assert code == 75, output
    assert f"step {saved_step(fresh)}. To go on, run:" in output
    assert "The fit has stopped" in page.read_text()


@pytest.mark.slow
def test_under_nohup_and_with_a_closed_pipe_the_run_ends_well(fresh):
    with running(fresh, launcher=["nohup", sys.executable]) as process:
        assert process.stdout.readline()
        process.stdout.close()
        wait_until((fresh.project / "config.yaml").exists)
        while process.poll() is None:
            process.send_signal(signal.SIGHUP)
            time.sleep(0.02)
    assert process.returncode == 0
    assert len(list(fresh.project.glob("refined_tomograms/*.mrc"))) == 1


@pytest.mark.slow
def test_the_report_takes_the_place_of_the_progress_page(fresh):
    fresh.run(**TINY_FIT, report=True, strength=0.75)
    progress = (fresh.project / "logs/version_0/progress.html").read_text()
    assert "The fit has ended" in progress and "data:image/png;base64,iVBOR" in progress
    page = (fresh.project / "report.html").read_text()
    assert 'http-equiv="refresh"' not in page
    fit = read_checkpoint(fresh.project / "logs/version_0/resume.ckpt")
    facts = fit.card.method, f"for {fit.step} steps", "12.5 Å", "denoising strength 0.75"
    assert all(fact in page.partition("<h2>Methods")[2] for fact in (*facts, "Wiedemann"))


def test_one_slow_save_leaves_no_more_than_five_minutes_unsaved(tmp_path, monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(logger, "time", SimpleNamespace(monotonic=lambda: clock.now))
    settings = FitSettings(project_dir=tmp_path, logger="csv")
    log = logger.FitLogger(Version(Destination(tmp_path)), Lease(tmp_path), settings, None, None, 0)
    log.save_seconds, due = 600.0, []
    for clock.now in (200.0, 301.0):
        due.append(log.save_is_due)
    assert due == [False, True]
