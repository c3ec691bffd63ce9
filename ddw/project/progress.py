"""The page that shows a fit while it runs. It stands in for report.html until there is a report."""

import base64
import time
from contextlib import suppress
from pathlib import Path

from ddw.layout import Project
from ddw.project.pages import render_page
from ddw.project.reports import require_own_report
from ddw.storage.atomic import write_file

_START = b'<!doctype html>\n<html lang="en" data-ddw="progress">\n'


def progress_page(headline: str, lines: list[str], done: float, slices: bytes | None) -> bytes:
    """`slices` is a PNG picture."""
    return render_page(
        "ddw.project",
        "progress.html",
        headline=headline,
        lines=lines,
        done=done,
        picture=base64.b64encode(slices or b"").decode(),
        written=time.strftime("%d %B at %H:%M:%S %Z"),
    )


def is_progress_page(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as stream:
        return stream.read(len(_START)) == _START
    return False


def open_progress(project: Project) -> None:
    """From now on a fit keeps report.html current. An earlier report is kept as report.html~."""
    require_own_report(project)
    if not is_progress_page(project.report_page):
        page = progress_page("The fit is starting", [], 0.0, None)
        write_file(project.report_page, page, keep_old=True)
