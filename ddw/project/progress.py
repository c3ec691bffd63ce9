"""The page that shows a fit while it runs. It stands in for report.html until there is a report."""

import base64
import time
from contextlib import suppress
from html import escape
from pathlib import Path

from ddw.layout import Project
from ddw.storage.atomic import write_file

_REFRESH_SECONDS = 10
_START = b'<!doctype html>\n<html lang="en" data-ddw="progress">\n'
_STYLE = (
    ":root { color-scheme: light dark } "
    "body { max-width: 44rem; margin: auto; padding: 1rem; font: 16px/1.45 system-ui, sans-serif } "
    "progress, img { width: 100% } figure { margin: 1rem 0 }"
)


def progress_page(headline: str, lines: list[str], done: float, slices: bytes | None) -> bytes:
    """`slices` is a PNG picture."""
    picture = base64.b64encode(slices or b"").decode()
    figure = picture and (
        f'<figure><img alt="Slices" src="data:image/png;base64,{picture}">'
        "<figcaption>The central XY and XZ slices of one subtomogram. Above: as measured. "
        "Below: as the model restores it now.</figcaption></figure>"
    )
    parts = [
        '<head><meta charset="utf-8">',
        f'<meta http-equiv="refresh" content="{_REFRESH_SECONDS}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<link rel="icon" href="data:,"><title>{escape(headline)}</title>',
        f'<style>{_STYLE}</style></head><body class="progress">',
        f'<h1>{escape(headline)}</h1><progress value="{done:.3f}"></progress>',
        *(f"<p>{escape(line)}</p>" for line in lines),
        figure or "<p>The first slices come after the first validation.</p>",
        f"<p>Written on {time.strftime('%d %B at %H:%M:%S %Z')}. This page reloads by itself.</p>",
        "</body></html>\n",
    ]
    return _START + "\n".join(parts).encode("utf-8", "backslashreplace")


def is_progress_page(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as stream:
        return stream.read(len(_START)) == _START
    return False


def open_progress(project: Project) -> None:
    """From now on a fit keeps report.html current. An earlier report is kept as report.html~."""
    if not is_progress_page(project.report_page):
        page = progress_page("The fit is starting", [], 0.0, None)
        write_file(project.report_page, page, keep_old=True)
