"""Plain lists of angles: IMOD's .tlt and .rawtlt, AreTomo3's _TLT.txt, and what people type."""

import re
from itertools import pairwise
from pathlib import Path

from ddw.errors import InputError
from ddw.formats.numbers import Cell, check_tilt_count, lines, plain_signs

_WORD = re.compile(r"""[^\s,;°"'\[\]]+""")
_COMMENT = re.compile(r"#(?!N/A$|[A-Z/0]+[!?]$).*")  # a spreadsheet's #VALUE! is no comment
_NO_VALUE = ("nan", "inf", "infinity", "na", "n/a", "none", "null")


def parse_angle_list(path: Path, text: str) -> list[Cell]:
    """One or several angles a line, below any titles. `#` starts a comment."""
    rows: list[list[Cell]] = []
    decimal_commas, count = False, 0
    for line, where in lines(path, plain_signs(text)):
        line = _COMMENT.sub("", line).strip()
        words = _WORD.findall(line)
        if words and (rows or not _is_title(words)):
            check_tilt_count(path, count := count + len(words))
            rows.append([Cell(word, where) for word in words])
            decimal_commas |= bool(re.search(r"\d,\d+[\s;°\"]+[-+\d]", line))
    if _has_order_column(path, rows) and not decimal_commas:
        return [row[0] for row in rows]
    cells = [cell for row in rows for cell in row]
    wide = next((row for row in rows if len(row) > 1), None)
    # Columns of other values, and decimal commas, look like several angles a line but for order.
    if wide and (len(rows) > 1 or decimal_commas) and not _in_order(cells):
        raise InputError(
            f"{wide[0].where}: cannot tell which of its {len(wide)} numbers are angles. Write one "
            "angle a line, with a decimal point and no other columns."
        )
    return cells


def _is_title(words: list[str]) -> bool:
    """Text, but not a gap or a labelled angle: to pass over those would lose the first tilt."""
    labelled = len(words) == 2 and re.fullmatch(r"-[\d.]+|\d+\.\d+", words[1])
    return words[0][0].isalpha() and words[0].lower() not in _NO_VALUE and not labelled


def _has_order_column(path: Path, rows: list[list[Cell]]) -> bool:
    """AreTomo3 follows each angle by its place in the acquisition, and perhaps by its dose."""
    if len(rows) < 3 or {len(row) for row in rows} not in ({2}, {3}):
        return False
    if not all(re.fullmatch("[0-9]{1,5}", row[1].text) for row in rows):
        return False
    order = sorted({int(row[1].text) for row in rows})
    counts_up = order[0] <= 1 and order[-1] - order[0] == len(rows) - 1
    return len(order) == len(rows) and (counts_up or "_TLT" in path.name)


def _in_order(cells: list[Cell]) -> bool:
    steps = [after.number() - before.number() for before, after in pairwise(cells)]
    return min(steps) >= 0 or max(steps) <= 0
