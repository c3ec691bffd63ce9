"""AreTomo's tables: the alignment in NAME.aln, and the fitted CTFs in NAME_CTF.txt."""

import re
from pathlib import Path

from ddw.errors import InputError
from ddw.events import warn
from ddw.formats.numbers import Cell, folded, lines

_ALN_WIDTH = 10
_CTF_WIDTHS = (7, 8)  # later versions add the handedness


def parse_aln_angles(path: Path, text: str) -> list[Cell]:
    """The last column, TILT. It already holds AlphaOffset, and dark frames have no row."""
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
    _warn_of_lost_rows(path, text, len(angles))
    return angles


def _warn_of_lost_rows(path: Path, text: str, rows: int) -> None:
    size = re.search(r"RawSize\s*=\s*\d+\s+\d+\s+(\d{1,6})\b", text)
    listed = rows + text.count("DarkFrame")
    if size and rows and listed < int(size[1]):
        warn(f"{path} lists {listed} of its {size[1]} tilts. Check that it is not cut short.")


def parse_ctf_rows(path: Path, text: str) -> list[list[Cell]]:
    """For each tilt: its number, two defoci in Å, their azimuth, the phase shift in radians, …"""
    rows = []
    for line, where in lines(path, folded(text)):
        if words := line.partition("#")[0].split():
            if len(words) not in _CTF_WIDTHS:
                raise InputError(
                    f"{where}: a table of CTFs has 7 or 8 columns, not {len(words)}. Give "
                    "AreTomo3's NAME_CTF.txt, Warp's NAME.xml or a tomograms.star."
                )
            rows.append([Cell(word, where) for word in words])
    if not rows:
        raise InputError(f"{path} holds no CTF fits. Estimate the CTF again.")
    return rows
