"""The STAR files of RELION 5 and IsoNet2 that list tomograms, one a row."""

import math
import os
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Self

from ddw.errors import InputError
from ddw.formats.names import is_volume, stem_of, tomogram_of
from ddw.formats.star import Row, Table, read_star, where_of
from ddw.formats.text import past_limit

MAX_TOMOGRAMS = 10_000

NAME = "rlnTomoName"
HALVES = ("rlnTomoReconstructedTomogramHalf1", "rlnTomoReconstructedTomogramHalf2")
WHOLE = "rlnTomoReconstructedTomogram"
SERIES = "rlnTomoTiltSeriesStarFile"
LIMITS = ("rlnTiltMin", "rlnTiltMax")
ANGLE_LABELS = ("rlnTomoYTilt", "rlnTomoNominalStageTiltAngle", "wrpAngleTilt")  # best first


@dataclass(frozen=True)
class TomogramList:
    path: Path
    rows: list[Row]

    @classmethod
    def among(cls, path: Path, tables: list[Table]) -> Self | None:
        """None if the file lists something else, such as tilts or particles."""
        for table in tables:
            if NAME in table.labels and "rlnTomoParticleName" in table.labels:
                continue
            if {NAME, WHOLE, *HALVES} & set(table.labels) and not angle_label(table):
                if len(table.rows) > MAX_TOMOGRAMS:
                    raise past_limit(path, f"{MAX_TOMOGRAMS:,} tomograms")
                return cls(path, table.rows)
        return None

    @classmethod
    def read(cls, path: Path) -> Self:
        if listing := cls.among(path, read_star(path)):
            return listing
        raise InputError(
            f"{path} does not list tomograms. Give the tomograms.star of RELION 5's "
            "reconstruction job, or of IsoNet2."
        )

    def volumes(self, row: Row) -> list[Path]:
        """The halves that the row names, or else its whole tomogram."""
        return [self.root / _listed(row, label) for label in _volume_labels(row)]

    def series_file(self, row: Row) -> Path | None:
        return self.root / _listed(row, SERIES) if SERIES in row else None

    def series(self, row: Row) -> Table:
        """The table of this tomogram's tilts."""
        path = self.series_file(row)
        if path is None:
            raise InputError(
                f"{where_of(row)}: no tilt series is named under {SERIES}. Give the tilt series' "
                "own file."
            )
        if not os.path.isfile(path):
            raise InputError(
                f"{where_of(row)}: {row[SERIES].text} was not found in or above the STAR file's "
                "folder. Keep the STAR file inside its RELION project."
            )
        return tilt_table(path, read_star(path))

    def row(self, name: str | None) -> Row:
        """The row of a tomogram, given its name, or the file name or path of a volume of it."""
        matches = self.rows if name is None else self._matches(name)
        if len(matches) == 1:
            return matches[0]
        names = ", ".join(map(name_of, self.rows[:3])) + (", …" if self.rows[3:] else "")
        raise InputError(
            f"{self.path} has {len(matches) or 'no'} rows for {name or 'a tomogram'} (it lists "
            f"{names or 'none'}). Give a file with exactly one row for it."
        )

    def _matches(self, name: str) -> list[Row]:
        file_name = Path(name).name
        by_file = [row for row in self.rows if file_name in _file_names(row)]
        if len(by_file) > 1:
            path = os.path.realpath(name)
            exact = [row for row in by_file if path in map(os.path.realpath, self.volumes(row))]
            return exact or by_file
        return by_file or [row for row in self.rows if name_of(row) == tomogram_of(file_name)]

    @cached_property
    def root(self) -> Path:
        """The project's root: the nearest folder above the file in which its paths lead somewhere.

        IsoNet2's paths are relative to where it was run, so the working folder comes last.
        """
        listed = [
            _listed(row, label)
            for row in self.rows
            for label in (*_volume_labels(row), SERIES)
            if label in row
        ]
        probes = {p.parent if p.parent.name else p for p in listed if not p.is_absolute()}
        above = Path(os.path.abspath(self.path)).parents
        for folder in (*above, *Path(os.path.realpath(self.path)).parents, Path.cwd()):
            if any(os.path.exists(folder / probe) for probe in probes):
                return folder
        return above[0]


def name_of(row: Row) -> str:
    """A name that can serve as a file name. IsoNet2 keeps a path, or nothing, under NAME."""
    labels = _volume_labels(row)
    if NAME in row and not is_volume(_listed(row, NAME).name):
        name = row[NAME].text.replace("/", "_")
    elif labels:
        path = _listed(row, labels[0])
        name = (tomogram_of if labels[0] in HALVES else stem_of)(path.name) or path.parent.name
    else:
        name = ""
    return name.strip(".") or "tomogram"


def voxel_size_in(row: Row) -> float | None:
    """In Å, of the reconstruction: IsoNet2 states it, and RELION the binning of the tilts."""
    for labels in (("rlnTomoTiltSeriesPixelSize", "rlnTomoTomogramBinning"), ("rlnPixelSize",)):
        with suppress(KeyError, InputError):
            return math.prod(row[label].number() for label in labels)
    return None


def angle_label(table: Table) -> str | None:
    return next((label for label in ANGLE_LABELS if label in table.labels), None)


def tilt_table(path: Path, tables: list[Table]) -> Table:
    """The one table that has a row for each tilt."""
    series = [table for table in tables if angle_label(table)]
    if len(series) != 1:
        raise InputError(
            f"{path} has {len(series) or 'no'} tables with a column {' or '.join(ANGLE_LABELS)}. "
            "Give the STAR file of one tilt series, or a tomograms.star."
        )
    return series[0]


def _volume_labels(row: Row) -> list[str]:
    if halves := [label for label in HALVES if label in row]:
        return halves
    if WHOLE in row:
        return [WHOLE]
    return [NAME] if NAME in row and is_volume(_listed(row, NAME).name) else []


def _file_names(row: Row) -> set[str]:
    return {_listed(row, label).name for label in (NAME, WHOLE, *HALVES) if label in row}


def _listed(row: Row, label: str) -> PurePosixPath:
    return PurePosixPath(row[label].text)
