"""A project's report.html: a fit's progress first, then the report, marked once it is outdated."""

import base64
import json
import time
from contextlib import suppress
from pathlib import Path

from ddw.errors import StorageError, reading
from ddw.events import warn
from ddw.layout import Project
from ddw.project.pages import render_page
from ddw.storage.atomic import write_file
from ddw.storage.migrations import REPORT

_NOTE = "This report is older than the project's results. Run `ddw report` again."
_REPORT, _OUTDATED = ": ddw report</title>", 'data-ddw="outdated"'
_PROGRESS = b'<!doctype html>\n<html lang="en" data-ddw="progress">\n'


def require_own_report(project: Project) -> None:
    """Before writing one: the project's folder may hold the user's own files of these names."""
    marks = {project.report_page: (_REPORT, 'data-ddw="'), project.report_json: (REPORT.key,)}
    for path in filter(Path.is_file, marks):
        with reading(path):
            content = path.read_bytes()
        if content and not any(mark.encode() in content for mark in marks[path]):
            raise StorageError(f"{path} was not written by ddw. Rename it, or move it away.")


def open_progress(project: Project) -> None:
    """From now on a fit keeps report.html current. An earlier report is kept as report.html~."""
    require_own_report(project)
    if not shows_progress(project):
        write_file(project.report_page, progress_page("The fit is starting"), keep_old=True)


def shows_progress(project: Project) -> bool:
    with suppress(OSError), project.report_page.open("rb") as stream:
        return stream.read(len(_PROGRESS)) == _PROGRESS
    return False


def progress_page(headline: str, *lines: str, done: float = 0.0, png: bytes = b"") -> bytes:
    picture, written = base64.b64encode(png).decode(), time.strftime("%d %B at %H:%M:%S %Z")
    values = {"headline": headline, "lines": lines, "done": done, "picture": picture}
    return render_page("ddw.project", "progress.html", **values, written=written)


def mark_outdated(project: Project) -> None:
    """The page is shown whole within another, under a notice."""
    with suppress(OSError, UnicodeDecodeError):
        if _REPORT in (report := project.report_page.read_text("utf-8")):
            page = render_page("ddw.project", "outdated.html", note=_NOTE, report=report)
            write_file(project.report_page, page)
    with suppress(OSError, ValueError, TypeError, KeyError, RecursionError):
        document = json.loads(project.report_json.read_bytes())
        if REPORT.key in document and _NOTE not in document["notes"]:
            document |= {"outdated": True, "notes": [_NOTE, *document["notes"]]}
            write_file(project.report_json, json.dumps(document, indent=1).encode())


def warn_if_outdated(project: Project) -> None:
    with suppress(OSError):
        if _OUTDATED.encode() in project.report_page.read_bytes():
            warn(f"{project.report_page} is older than the results. Run `ddw report` again.")
