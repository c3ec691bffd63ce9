"""AreTomo's files: the alignment in NAME.aln, the CTFs in NAME_CTF.txt, and its options."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from ddw.errors import InputError
from ddw.formats.numbers import Cell, check_tilt_count, folded, lines
from ddw.formats.text import read_text

SESSION = "AreTomo3_Session.json"

_ALN_WIDTH = 10
_CTF_WIDTHS = (7, 8)  # later versions add the handedness


@dataclass(frozen=True)
class Session:
    """The options of the last run of AreTomo3 in a folder. None stands for one that is unset."""

    path: Path
    voltage_kv: float | None
    cs_mm: float | None
    amplitude_contrast: float | None
    correction: float | None  # -CorrCTF. 0: none; 1 and 2: phases flipped; 3: times the CTF

    @classmethod
    def beside(cls, file: Path) -> Self | None:
        path = file.with_name(SESSION)
        return cls.parse(path, read_text(path)) if os.path.isfile(path) else None

    @classmethod
    def parse(cls, path: Path, text: str) -> Self:
        def number(name: str) -> float | None:
            value = options.get(name)
            value = value[0] if isinstance(value, list) else value
            return None if value is None else Cell(str(value), f"{path}, {name}").number()

        try:
            given = json.loads(folded(text))["parameters"]
            options = {name.strip().lower(): value for name, value in given.items()}
            voltage, cs, amplitude, correction = map(number, ("kv", "cs", "ampcontrast", "corrctf"))
        except InputError:
            raise
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            line = f", line {error.lineno}," if isinstance(error, json.JSONDecodeError) else ""
            raise InputError(
                f"{path}{line} is damaged, or is not AreTomo3's. Mend it, or move it away and give "
                "--voltage-kv and --phase-flipped or --no-phase-flipped."
            ) from error
        return cls(path, voltage or None, cs, amplitude, correction)  # -kV is 0 unless it is given

    @property
    def phase_flipped(self) -> bool:
        return self.correction != 0

    @property
    def multiplied_by_ctf(self) -> bool:
        return self.correction == 3


def parse_aln_angles(path: Path, text: str) -> list[Cell]:
    """The last column, TILT. It already holds AlphaOffset, and dark frames have no row.

    alnfile (0.1.1) is not used: it refuses a file that lacks one of its header lines, and finds no
    rows, without an error, in a file with no-break spaces.
    """
    angles = []
    for line, where in lines(path, folded(text)):
        if re.match(r"#\s*Local\s+Alignment", line, re.IGNORECASE):
            break
        if words := line.partition("#")[0].split():
            if len(words) != _ALN_WIDTH:
                raise InputError(
                    f"{where}: {len(words)} values for the {_ALN_WIDTH} columns of an .aln "
                    "file. Give the file as AreTomo wrote it."
                )
            angles.append(Cell(words[-1], where))
            check_tilt_count(path, len(angles))
    _refuse_lost_rows(path, text, len(angles))
    return angles


def _refuse_lost_rows(path: Path, text: str, rows: int) -> None:
    size = re.search(r"RawSize\s*=\s*\d+\s+\d+\s+(\d{1,6})\b", text)
    listed = rows + text.count("DarkFrame")
    if size and rows and listed < int(size[1]):
        raise InputError(f"{path} lists {listed} of its {size[1]} tilts. Copy it again.")


def parse_ctf_rows(path: Path, text: str) -> list[list[Cell]]:
    """For each tilt: its number, two defoci in Å, their azimuth, the phase shift in radians, …"""
    rows = []
    for line, where in lines(path, folded(text)):
        if words := line.partition("#")[0].split():
            if len(words) not in _CTF_WIDTHS:
                raise InputError(
                    f"{where}: a table of CTFs has 7 or 8 columns, not {len(words)}. Give "
                    "AreTomo3's NAME_CTF.txt, Warp's NAME.xml, IMOD's NAME.defocus or a "
                    "tomograms.star."
                )
            rows.append([Cell(word, where) for word in words])
            check_tilt_count(path, len(rows))
    if not rows:
        raise InputError(f"{path} holds no CTF fits. Estimate the CTF again.")
    return rows
