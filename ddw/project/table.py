"""tomograms.csv: one row for every tomogram that a project was given, the best first."""

import csv
import io
import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, Self, get_args

from pydantic import Field

from ddw.events import warn
from ddw.formats.names import is_volume, tomogram_of
from ddw.layout import Project
from ddw.project.config_file import text_of
from ddw.project.results import Result, read_results
from ddw.project.stamps import hashed
from ddw.storage.atomic import first_free, write_file
from ddw.storage.versioned import DamagedFile, Record, Stored
from ddw.tomograms.record import TomogramRecord
from ddw.tomograms.slab import Slab, flaws
from ddw.tomograms.tomogram import Tomogram

Status = Literal[
    "supported",
    "denoising only",
    "not tested",
    "usable",  # and not restored yet
    "not supported",
    "rejected",
    "failed",
    "left out",
    "skipped",
]
STATUSES: tuple[Status, ...] = get_args(Status)  # the best first

# A spreadsheet would make a formula of =A1, a number of 007, and a date of MAR1.
_NOT_TEXT = re.compile(
    r"[^\w/]|\d|(true|false)$|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[ -]?\d+$",
    re.I,
)


class Row(Stored):
    """The columns, in their order. None stands for what is not known."""

    name: str
    status: Status
    snr: float | None = None
    thickness_nm: int | None = None
    slope_degrees: int | None = None
    shared_resolution_angstrom: float | None = None
    tilt_min: float | None = None
    tilt_max: float | None = None
    beads: int | None = None
    denoising_score: float | None = None
    wedge_score: float | None = None
    fitted_on: bool | None = None
    result: str = ""
    note: str = ""

    @classmethod
    def of(cls, tomogram: Tomogram | TomogramRecord, status: Status, **others: Any) -> Self:
        if isinstance(tomogram, Tomogram):
            beads = len(tomogram.statistics.beads) if tomogram.is_measured else None
        else:
            beads = len(tomogram.beads) if tomogram.scale else None
        low, high = (round(at) for at in tomogram.wedge.limits) if tomogram.wedge else (None, None)
        return cls(
            name=tomogram.short_name,
            status=status,
            **tomogram.slab._asdict(),
            shared_resolution_angstrom=tomogram.shared_resolution,
            tilt_min=low,
            tilt_max=high,
            beads=beads,
            **others,
        )

    @classmethod
    def without_facts(cls, what: str, status: Status, reason: str) -> Self:
        """`what` is a name or a file."""
        if is_volume(file := Path(what).name) and os.sep in what:
            what, reason = tomogram_of(file) or what, f"{what}: {reason}"
        return cls(name=what, status=status, note=reason)

    def noting(self, *sentences: str) -> Self:
        return self.model_copy(update={"note": " ".join(filter(None, (*sentences, self.note)))})


class Table(Record):
    """What the records of the results cannot tell."""

    format_key = "ddw_table_format"
    remedy = "`ddw run` makes it anew."

    tested: dict[str, Row] = Field(default_factory=dict)  # by `result_key`
    unrestored: dict[str, list[Row]] = Field(default_factory=dict)  # by the input, the latest last
    fitted: dict[str, list[str]] = Field(default_factory=dict)  # names, by the model's digest
    written: list[str] = Field(default_factory=list)  # hashes of the last CSV files

    @classmethod
    def of(cls, project: Project) -> Self:
        try:
            return cls.read(project.table_record) or cls()
        except DamagedFile as error:
            warn(str(error))
            return cls()

    def row_of(self, result: Result) -> Row:
        """A test holds only for the very result that it was made of."""
        names = self.fitted.get(result.checkpoint_digest)
        fitted_on = None if names is None else result.tomogram.short_name in names
        row = self.tested.get(result_key(result))
        row = row or Row.of(result.tomogram, "not tested", fitted_on=fitted_on)
        return row.model_copy(update={"name": result.tomogram.short_name, "result": result.output})

    def rows(self, results: Iterable[Result]) -> list[Row]:
        others = {row.name: row for rows in self.unrestored.values() for row in rows}
        rows = list(map(self.row_of, results))
        for index, row in enumerate(rows):
            if (later := others.get(row.name)) and later.status != "usable":
                rows[index] = row.noting(f"From an earlier run; now {later.status}.", later.note)
        restored = {row.name for row in rows}
        return ranked(rows + [row for name, row in others.items() if name not in restored])


def result_key(result: Result) -> str:
    return hashed([Path(result.output).name, result.checkpoint_digest, result.made_from])


def ranked(rows: Sequence[Row]) -> list[Row]:
    """With their flaws noted. Those that can be used come first, by their signal."""
    found = flaws([Slab(row.thickness_nm, row.slope_degrees, row.snr) for row in rows])

    def rank(pair: tuple[Row, str]) -> tuple[Any, ...]:
        (row, flaw), usable = pair, STATUSES.index("usable")
        status = STATUSES.index(row.status)
        return max(status, usable), bool(flaw), status, -(row.snr or 0), row.name

    return [row.noting(flaw) for row, flaw in sorted(zip(rows, found, strict=True), key=rank)]


def tally(rows: Sequence[Row]) -> str:
    """Such as "17 supported, 3 skipped"."""
    counts = Counter(row.status for row in rows)
    return ", ".join(f"{counts[status]} {status}" for status in STATUSES if counts[status])


def update_table(project: Project, **news: dict[str, Any]) -> list[Row]:
    """Add `news` to the fields of the project's `Table`, and write its rows, which are returned."""
    table, results = Table.of(project), read_results(project)
    for name, new in news.items():
        older = {key: value for key, value in getattr(table, name).items() if key not in new}
        table = table.model_copy(update={name: older | new})
    text = csv_text(rows := table.rows(results))
    path = first_free(project.table, lambda there: hashed(text_of(there)) in table.written)
    tested = {key: table.tested[key] for key in map(result_key, results) if key in table.tested}
    written = [hashed(text), hashed(text_of(path))]  # a kill between the two leaves the earlier
    table.model_copy(update={"tested": tested, "written": written}).write(project.table_record)
    write_file(path, text.encode())
    if path != project.table:
        warn(f"{project.table} is not as ddw wrote it, so it stays. The new table is {path}.")
    return rows


def csv_text(rows: Sequence[Row]) -> str:
    def cell(value: Any) -> Any:
        if isinstance(value, bool):
            return "yes" if value else "no"
        return f"'{value}" if isinstance(value, str) and _NOT_TEXT.match(value) else value

    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows(
        [rank, *map(cell, row.model_dump().values())] for rank, row in enumerate(rows, 1)
    )
    # Excel needs the byte order mark, and a file's name need not be valid text.
    header = ",".join(["\ufeffrank", *Row.model_fields])
    return f"{header}\r\n{text.getvalue()}".encode(errors="backslashreplace").decode()
