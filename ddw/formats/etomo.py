"""The text files of an IMOD project: Etomo's command files, and Ctfplotter's NAME.defocus."""

import math
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from ddw.errors import InputError
from ddw.formats.numbers import Cell, check_tilt_count, folded, lines
from ddw.formats.text import read_text

DEFOCUS_HEADER = r"\d{1,2}[ \t]+0([ \t]+0(\.0*)?){3}[ \t]+3[ \t]*$"  # of version 3; flags first

_ASTIGMATISM, _PHASE, _PHASE_IN_RADIANS, _CUT_ON = 1, 4, 8, 32
_VIEWS = re.compile(r"([0-9]{1,5})(?:-([0-9]{1,5}))?")


@dataclass(frozen=True)
class CommandFile:
    path: Path
    entries: list[tuple[str, Cell]]  # a keyword in capitals, and the rest of its line

    @classmethod
    def about(cls, file: Path, keyword: str, *names: str) -> Self | None:
        """The first of the command files beside `file` that names it under `keyword`."""
        for path in filter(os.path.isfile, map(file.with_name, names)):
            rows = ((line.split(maxsplit=1), where) for line, where in lines(path, read_text(path)))
            own = cls(path, [(row[0].upper(), Cell(row[1], at)) for row, at in rows if row[1:]])
            if any(Path(cell.text).name == file.name for cell in own.values(keyword)):
                return own
        return None

    def values(self, *keywords: str) -> list[Cell]:
        return [cell for keyword, cell in self.entries if keyword in keywords]

    def number(self, keyword: str) -> float | None:
        """The first value of the keyword's last entry."""
        for cell in self.values(keyword)[-1:]:
            return Cell(re.split(r"[\s,#]", cell.text)[0], cell.where).number()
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
    spans = set()
    for cell in cells:
        for word in folded(cell.text).partition("#")[0].replace(",", " ").split():
            match = _VIEWS.fullmatch(word)
            ends = sorted(map(int, match.groups(match[1]))) if match else [0, 0]
            if not 1 <= ends[0] <= ends[1] <= count:
                raise InputError(f"{cell.where}: {word[:40]!r} is not among the {count} views.")
            spans.add((ends[0], ends[1]))
    views, reached = set[int](), 0
    for first, last in sorted(spans):
        views.update(range(max(first, reached), last + 1))
        reached = max(reached, last)
    return views


class DefocusFit(NamedTuple):
    tilt: float  # the middle of the views that were fitted together
    defocus_nm: float
    phase_degrees: float


def parse_defocus(path: Path, text: str) -> list[DefocusFit]:
    """A line has two views, two angles and a defocus, and then what the header's flags add."""
    fits: list[DefocusFit] = []
    flags = 0
    for line, where in lines(path, folded(text)):
        if not fits and re.match(DEFOCUS_HEADER, line):
            flags = int(line.split()[0])
        elif words := line.partition("#")[0].split():
            astigmatic, shifted = bool(flags & _ASTIGMATISM), bool(flags & _PHASE)
            width = 5 + 2 * astigmatic + shifted + bool(flags & _CUT_ON)
            if len(words) != width and (fits or flags or words[width:] != ["2"]):  # the version
                raise InputError(
                    f"{where}: {len(words)} values for {width} columns. Give the file as "
                    "Ctfplotter wrote it."
                )
            low, high, first, *rest = (Cell(word, where).number() for word in words[2:width])
            second = (astigmatic and rest[0]) or first
            phase = rest[2 * astigmatic] if shifted else 0.0
            phase = math.degrees(phase) if flags & _PHASE_IN_RADIANS else phase
            fits.append(DefocusFit((low + high) / 2, (first + second) / 2, phase))
            check_tilt_count(path, len(fits))
    if not fits:
        raise InputError(f"{path} holds no CTF fits. Estimate the CTF again.")
    return fits


def ctf_commands(defocus_file: Path) -> CommandFile | None:
    """The command file that has the microscope's settings."""
    return CommandFile.about(defocus_file, "DEFOCUSFILE", "ctfplotter.com", "ctfcorrection.com")
