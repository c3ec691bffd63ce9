"""Marking a project's report once a result is newer than it."""

import json
from contextlib import suppress

from ddw.events import warn
from ddw.layout import Project
from ddw.storage.atomic import write_file

_NOTE = "This report is older than the project's results. Run `ddw report` again."
_BANNER = f'<body>\n<header class="verdict unsupported"><h1>Out of date</h1><p>{_NOTE}</p></header>'


def mark_outdated(project: Project) -> None:
    with suppress(OSError):
        page = project.report_page.read_bytes()
        if _BANNER.encode() not in page:
            write_file(project.report_page, page.replace(b"<body>", _BANNER.encode(), 1))
    with suppress(OSError, ValueError, TypeError, KeyError, RecursionError):
        document = json.loads(project.report_json.read_bytes())
        if _NOTE not in document["notes"]:
            document |= {"outdated": True, "notes": [_NOTE, *document["notes"]]}
            write_file(project.report_json, json.dumps(document, indent=1).encode())


def warn_if_outdated(project: Project) -> None:
    with suppress(OSError):
        if _BANNER.encode() in project.report_page.read_bytes():
            warn(f"{project.report_page} is older than the results. Run `ddw report` again.")
