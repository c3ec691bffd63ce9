"""Plain lists of angles: IMOD's .tlt and .rawtlt, and what people type or export."""

import re
from itertools import pairwise
from pathlib import Path

from ddw.errors import InputError
from ddw.formats.numbers import Cell, folded, lines

_WORD = re.compile(r"""[^\s,;°"'\[\]]+""")
_TITLE = re.compile(r"(?!(nan|inf|infinity)$)[^\W\d]", re.IGNORECASE)


def parse_angle_list(path: Path, text: str) -> list[Cell]:
    """One or several angles a line, below any titles. `#` starts a comment."""
    rows: list[list[Cell]] = []
    decimal_commas = False
    for line, where in lines(path, folded(text)):
        line = line.partition("#")[0].strip()
        words = _WORD.findall(line)
        if words and (rows or not _TITLE.match(words[0])):
            rows.append([Cell(word, where) for word in words])
            decimal_commas |= bool(re.search(r"\d,\d+[\s;°\"]+[-+\d]", line))
    cells = [cell for row in rows for cell in row]
    wide = next((row for row in rows if len(row) > 1), None)
    # Columns of other values, and decimal commas, look like several angles a line but for order.
    if wide and (len(rows) > 1 or decimal_commas) and not _in_order(cells):
        raise InputError(
            f"{wide[0].where}: cannot tell which of its {len(wide)} numbers are angles. Write one "
            "angle a line, with a decimal point and no other columns."
        )
    return cells


def _in_order(cells: list[Cell]) -> bool:
    steps = [after.number() - before.number() for before, after in pairwise(cells)]
    return min(steps) >= 0 or max(steps) <= 0
