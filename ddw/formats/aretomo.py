"""AreTomo's files: the alignment in NAME.aln, and its options."""

import json
import os
import re
from pathlib import Path

from ddw.errors import InputError
from ddw.formats.numbers import Cell, check_columns, number_rows, plain_signs
from ddw.formats.text import read_text

SESSION = "AreTomo3_Session.json"

_OPTIONS = ("kv", "cs", "ampcontrast", "corrctf")


def session_beside(file: Path) -> dict[str, float] | None:
    """The options of the last run of AreTomo3 in this file's folder."""
    path = file.with_name(SESSION)
    return parse_session(path, read_text(path)) if os.path.isfile(path) else None


def parse_session(path: Path, text: str) -> dict[str, float]:
    """Those of `_OPTIONS` that are set. corrctf 0: none; 1, 2: phases flipped; 3: times the CTF."""
    try:
        cells = {
            name.strip().lower(): Cell(str(one), f"{path}, {name}")
            for name, value in json.loads(plain_signs(text))["parameters"].items()
            for one in (value[:1] if isinstance(value, list) else [value])
            if one is not None
        }
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        line = f", line {error.lineno}," if isinstance(error, json.JSONDecodeError) else ""
        raise InputError(
            f"{path}{line} is damaged, or is not AreTomo3's. Mend it, or move it away and give "
            "--voltage-kv and --phase-flipped or --no-phase-flipped."
        ) from error
    return {name: cells[name].number() for name in _OPTIONS if name in cells}


def parse_aln_angles(path: Path, text: str) -> list[Cell]:
    """The last column, TILT. It already holds AlphaOffset, and dark frames have no row.

    alnfile (0.1.1) is not used: it refuses a file that lacks one of its header lines, and finds no
    rows, without an error, in a file with no-break spaces.
    """
    rows = number_rows(path, re.split(r"(?i)#\s*Local\s+Alignment", text)[0])
    check_columns(rows, 10, "Give the .aln file as AreTomo wrote it.")
    size = re.search(r"RawSize\s*=\s*\d+\s+\d+\s+(\d{1,6})\b", text)
    listed = len(rows) + text.count("DarkFrame")
    if size and rows and listed < int(size[1]):
        raise InputError(f"{path} lists {listed} of its {size[1]} tilts. Copy it again.")
    return [row[-1] for row in rows]
