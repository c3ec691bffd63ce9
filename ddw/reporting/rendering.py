"""report.html: one file, with its style, script and pictures inside."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import yaml

from ddw.project.pages import render_page
from ddw.project.table import STATUSES, Row, tally
from ddw.reporting import charts
from ddw.reporting.document import Json
from ddw.returns import Report


def render(
    document: Report,
    rows: Sequence[Row],
    pictures: Sequence[Json | None],
    project: Path,
    config: str,
) -> bytes:
    """`pictures` go with the document's tomograms. One that is not restored yet has no output."""
    shown = {
        one["output"] or one["name"]: (one, own)
        for one, own in zip(document["tomograms"], pictures, strict=True)
    }
    return render_page(
        "ddw.reporting",
        "report.html",
        report=document,
        rows=[(row, *shown.get(row.result or row.name, (None, None))) for row in rows],
        statuses=STATUSES,
        tally=tally(rows),
        without_folders=partial(re.sub, r"\S*/", ""),
        project=project.resolve().name,
        config=config,
        settings=yaml.safe_dump(document["fit"]["settings"], sort_keys=False),
        charts=charts,
    )
