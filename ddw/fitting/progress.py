"""Keeping a fit's progress page current."""

import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ddw.checkpoints.plan import Plan
from ddw.checkpoints.state import FitState
from ddw.errors import StorageError
from ddw.layout import Project
from ddw.project.reports import progress_page, shows_progress
from ddw.storage.atomic import write_file

_LEAST_SECONDS_BETWEEN = 5.0


@dataclass
class ProgressPage:
    """Writes progress.html into the fit's folder, and over a report.html that stands in for it."""

    plan: Plan
    folder: Path
    drafts: Path
    project: Project | None
    _detail: str = ""
    _done: float = 0.0
    _due: float = 0.0

    def update(self, state: FitState) -> None:
        plan = self.plan
        limits = ((state.step, plan.max_steps), (state.seconds, plan.time_limit))
        done = max(spent / limit for spent, limit in limits if limit)
        self._done = 1.0 if state.finished else min(done, 0.999)
        self._detail = f"Step {state.step}, after {_duration(state.seconds)} ({plan.card.method})."
        if done and not state.finished and time.monotonic() >= self._due:
            left = state.seconds * (1 - self._done) / self._done
            end = time.strftime("%H:%M", time.localtime(time.time() + left))
            self._write(f"Fitting: about {_duration(left)} left", f"It should end at about {end}.")

    def close(self) -> None:
        if self._done == 1:
            self._write("The fit has ended", "The report comes once the tomograms are restored.")
        elif self._detail:
            self._write(f"The fit has stopped at {self._done:.0%}", "Start it again to go on.")

    def _write(self, headline: str, outlook: str) -> None:
        """A page that cannot be written does not end the fit."""
        self._due, slices = time.monotonic() + _LEAST_SECONDS_BETWEEN, b""
        with suppress(OSError):
            slices = (self.folder / "preview.png").read_bytes()
        page = progress_page(headline, self._detail, outlook, done=self._done, png=slices)
        with suppress(StorageError):
            if self.project and shows_progress(self.project):
                write_file(self.project.report_page, page)
            write_file(self.folder / "progress.html", page, folder=self.drafts)


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
