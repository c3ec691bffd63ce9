"""Marking a project's report once a result is newer than it."""

import json
from contextlib import suppress

from ddw.events import warn
from ddw.layout import Project
from ddw.project.pages import render_page
from ddw.storage.atomic import write_file

_NOTE = "This report is older than the project's results. Run `ddw report` again."
_REPORT, _OUTDATED = ": ddw report</title>", 'data-ddw="outdated"'


def mark_outdated(project: Project) -> None:
    """The page is shown whole within another, under a notice."""
    with suppress(OSError, UnicodeDecodeError):
        if _REPORT in (report := project.report_page.read_text("utf-8")):
            page = render_page("ddw.project", "outdated.html", note=_NOTE, report=report)
            write_file(project.report_page, page)
    with suppress(OSError, ValueError, TypeError, KeyError, RecursionError):
        document = json.loads(project.report_json.read_bytes())
        if _NOTE not in document["notes"]:
            document |= {"outdated": True, "notes": [_NOTE, *document["notes"]]}
            write_file(project.report_json, json.dumps(document, indent=1).encode())


def warn_if_outdated(project: Project) -> None:
    with suppress(OSError):
        if _OUTDATED.encode() in project.report_page.read_bytes():
            warn(f"{project.report_page} is older than the results. Run `ddw report` again.")
