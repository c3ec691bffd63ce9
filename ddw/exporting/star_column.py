"""Setting one column of a STAR file in its text, so that every other value keeps its digits."""

import re
from collections.abc import Mapping
from pathlib import Path

from ddw.errors import InputError
from ddw.formats.star import WORD, unquoted

NO_VALUE = "N/A"  # as RELION's Denoise job writes it


def quoted(text: str) -> str:
    if not text.isprintable() or '"' in text:
        raise InputError(f"A STAR file cannot hold {text!r}. Choose a name without such signs.")
    plain = re.fullmatch(r"(?!_|data_|loop_)[^\s#']+", text)
    return text if plain else f'"{text}"'


def with_column(path: Path, text: str, key: str, label: str, cells: Mapping[str, str]) -> str:
    """In the table that has the column `key`, a row gets the cell that its key has in `cells`."""
    lines = text.removesuffix("\n").split("\n")
    words = [[word for word in WORD.finditer(line) if word[0][0] != "#"] for line in lines]
    labels, rows = _table(path, [[word[0] for word in line] for line in words], key)
    names = [words[number][0][0][1:] for number in labels]
    is_new = label not in names
    for number in rows:
        row, line = words[number], lines[number]
        cell = cells.get(unquoted(row[names.index(key)][0]))
        if is_new or cell:
            start, end = (row[-1].end(),) * 2 if is_new else row[names.index(label)].span()
            lines[number] = line[:start] + " " * is_new + quoted(cell or NO_VALUE) + line[end:]
    if is_new:
        lines.insert(labels[-1] + 1, f"_{label} #{len(labels) + 1}")
    return "\n".join(lines) + "\n"


def _table(path: Path, lines: list[list[str]], key: str) -> tuple[list[int], list[int]]:
    """The numbers of the lines that hold its labels, and of those that hold its rows."""
    filled = [number for number, line in enumerate(lines) if line]
    for start in (at for at, number in enumerate(filled) if lines[number] == ["loop_"]):
        labels: list[int] = []
        rows: list[int] = []
        for number in filled[start + 1 :]:
            line = lines[number]
            if not rows and len(line) == 1 and line[0].startswith("_"):
                labels.append(number)
            elif len(line) == len(labels) > 1:
                rows.append(number)
            else:
                break
        if rows and [f"_{key}"] in (lines[number] for number in labels):
            return labels, rows
    raise InputError(
        f"{path} has no loop with a column {key}. Give the tomograms.star that RELION wrote."
    )
