"""The text files of an IMOD project: Etomo's command files, and Ctfplotter's NAME.defocus."""

import math
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from ddw.errors import InputError
from ddw.formats.numbers import Cell, check_columns, lines, number_rows, plain_signs
from ddw.formats.text import read_text

DEFOCUS_HEADER = r"\d{1,2}[ \t]+0([ \t]+0(\.0*)?){3}[ \t]+3[ \t]*$"  # of version 3; flags first

_ASTIGMATISM, _PHASE, _PHASE_IN_RADIANS, _CUT_ON = 1, 4, 8, 32
_VIEWS = re.compile(r"([0-9]{1,5})(?:-([0-9]{1,5}))?")


@dataclass(frozen=True)
class CommandFile:
    path: Path
    entries: list[tuple[str, Cell]]  # a keyword in capitals, and its line up to a comment

    @classmethod
    def about(cls, file: Path, keyword: str, *names: str) -> Self | None:
        """The first of the command files beside `file` that names it under `keyword`."""
        for path in filter(os.path.isfile, map(file.with_name, names)):
            own = cls(path, [])
            for line, where in lines(path, read_text(path)):
                if entry := re.match(r"([^\s#]+)\s+([^\s#][^#]*)", line):
                    own.entries.append((entry[1].upper(), Cell(entry[2].rstrip(), where)))
            if any(Path(cell.text).name == file.name for cell in own.values(keyword)):
                return own
        return None

    def values(self, *keywords: str) -> list[Cell]:
        return [cell for keyword, cell in self.entries if keyword in keywords]

    def number(self, keyword: str) -> float | None:
        """The first value of the keyword's last entry."""
        for cell in self.values(keyword)[-1:]:
            return Cell(re.split(r"[\s,]", cell.text)[0], cell.where).number()
        return None


def x_axis_tilt(tilt_file: Path) -> float:
    commands = _reconstruction(tilt_file)
    return (commands and commands.number("XAXISTILT")) or 0.0


def angles_in_use(tilt_file: Path, angles: list[float]) -> tuple[list[float], Path | None]:
    """Without the views that tilt.com leaves out, plus its offset; and that file, if it counts."""
    if (commands := _reconstruction(tilt_file)) is None:
        return angles, None
    every = set(range(1, len(angles) + 1))
    views = _views(commands.values("INCLUDE"), len(angles)) or every
    views -= _views(commands.values("EXCLUDE", "EXCLUDELIST", "EXCLUDELIST2"), len(angles))
    offset = commands.number("OFFSET") or 0.0
    used = [angles[view - 1] + offset for view in sorted(views)]
    return used, None if used == angles else commands.path


def _reconstruction(tilt_file: Path) -> CommandFile | None:
    return CommandFile.about(tilt_file, "TILTFILE", "tilt.com")


def _views(cells: list[Cell], count: int) -> set[int]:
    """From lists such as 1-3,41. The first view is 1."""
    is_listed = bytearray(count + 1)
    for cell in cells:
        for word in plain_signs(cell.text).replace(",", " ").split():
            match = _VIEWS.fullmatch(word)
            first, last = sorted(map(int, match.groups(match[1]))) if match else (0, 0)
            if not 1 <= first <= last <= count:
                raise InputError(f"{cell.where}: {word[:40]!r} is not among the {count} views.")
            is_listed[first : last + 1] = b"\1" * (last + 1 - first)
    return {view for view in range(count + 1) if is_listed[view]}


def parse_defocus(path: Path, text: str) -> list[tuple[float, float, float]]:
    """Each fit's middle tilt, its defocus in nm, and its phase shift in degrees.

    A line has two views, two angles and a defocus, and then what the header's flags add.
    """
    rows, flags = number_rows(path, text), 0
    first = [cell.text for row in rows[:1] for cell in row]
    if re.match(DEFOCUS_HEADER, " ".join(first)):
        flags = int(rows.pop(0)[0].text)
    elif first[5:] == ["2"]:  # version 2 names itself at the end of its first line
        rows[0].pop()
    astigmatic, shifted = bool(flags & _ASTIGMATISM), bool(flags & _PHASE)
    width = 5 + 2 * astigmatic + shifted + bool(flags & _CUT_ON)
    check_columns(rows, width, "Give the file as Ctfplotter wrote it.")
    fits = []
    for row in rows:
        low, high, defocus, *rest = map(Cell.number, row[2:])
        other = (astigmatic and rest[0]) or defocus
        phase = rest[2 * astigmatic] if shifted else 0.0
        phase = math.degrees(phase) if flags & _PHASE_IN_RADIANS else phase
        fits.append(((low + high) / 2, (defocus + other) / 2, phase))
    return fits


def ctf_commands(defocus_file: Path) -> CommandFile | None:
    """The command file that has the microscope's settings."""
    return CommandFile.about(defocus_file, "DEFOCUSFILE", "ctfplotter.com", "ctfcorrection.com")
