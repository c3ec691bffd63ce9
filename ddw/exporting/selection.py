"""Which of a project's results are exported."""

from collections.abc import Sequence

from ddw.errors import InputError, SettingsError
from ddw.events import note, warn
from ddw.formats.names import is_named
from ddw.formatting import some_of
from ddw.layout import Project
from ddw.project.results import Result
from ddw.project.table import Table
from ddw.settings.export import ExportSettings


def selected(results: Sequence[Result], project: Project, settings: ExportSettings) -> list[Result]:
    """One that the data does not support is taken only if --only gives its full name."""
    if not (rows := Table.of(project).rows(results)):
        return []
    files = {row.name: list[str]() for row in rows}
    files |= {one.tomogram.short_name: [*one.tomogram.files, one.output] for one in results}
    only = _named("--only", settings.only, files) if settings.only else set(files)
    wanted = only - _named("--leave-out", settings.leave_out, files)
    rows = [row for row in rows if row.name in wanted]
    taken = [row for row in rows if row.result]
    taken = [row for row in taken if row.status != "not supported" or row.name in settings.only]
    for row in rows:
        if row not in taken and row.status not in ("usable", "left out"):
            fix = " To export it anyway, give its full name with --only." * bool(row.result)
            warn(f"{row.name} is not exported ({row.status}). {row.note}{fix}")
    for status, caveat in (
        ("not supported", "Exported, though the data does not support them"),
        ("denoising only", "The data supports their denoising, but not their filled wedge"),
        ("not tested", "Not tested against the data (see `ddw report`)"),
    ):
        if names := [row.name for row in taken if row.status == status]:
            (note if status == "not tested" else warn)(f"{caveat}: {some_of(names)}.")
    if results and not taken:
        raise InputError(f"Nothing is left to export. See {project.table}, and choose with --only.")
    return [one for one in results if one.output in {row.result for row in taken}]


def _named(option: str, words: Sequence[str], files: dict[str, list[str]]) -> set[str]:
    names = set()
    for word in words:
        own = [word] if word in files else [one for one in files if is_named(one, files[one], word)]
        if not own:
            raise SettingsError(
                f"{option}: no tomogram is named {word}. Use one of these: {some_of([*files])}."
            )
        names.update(own)
    return names
