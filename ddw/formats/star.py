"""STAR files as tables of text cells that know their line."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from ddw.errors import InputError
from ddw.formats.numbers import Cell, lines

Row = dict[str, Cell]

_WORD = re.compile(r"""#.*|"[^"]*"(?!\S)|'[^']*'(?!\S)|\S+""")
_EMPTY = ("", "None", "?", ".")


@dataclass
class Table:
    """A block. Labels have no leading underscore, and a row leaves out its empty cells."""

    name: str
    labels: list[str] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)

    def column(self, label: str) -> list[Cell]:
        """The cells under `label`; none if there is no such label, and an error if it has gaps."""
        if label not in self.labels:
            return []
        for row in self.rows:
            if label not in row:
                where = next(iter(row.values())).where
                raise InputError(f"{where}: {label} is empty. Fill it in, or remove the line.")
        return [row[label] for row in self.rows]


def parse_star(path: Path, text: str) -> list[Table]:
    """The file's loops. Values outside a loop are passed over."""
    tables: list[Table] = []
    block, loop = "", None
    for line, where in lines(path, text):
        words = [word for word in _WORD.findall(line) if not word.startswith("#")]
        if not words:
            continue
        # A row can start with a path such as data_1/even.mrc.
        if len(words) == 1 and words[0].startswith("data_") and "/" not in words[0]:
            block, loop = words[0].removeprefix("data_"), None
        elif words == ["loop_"]:
            tables.append(loop := Table(block))
        elif loop is not None and words[0].startswith("_") and not loop.rows:
            _add_label(loop, words[0][1:], where)
        elif loop is not None:
            _add_row(loop, words, where)
    if not tables:
        raise InputError(f"{path} is not a STAR file: it has no loop_ line. Check the path.")
    return tables


def _add_label(table: Table, label: str, where: str) -> None:
    if label in table.labels:
        raise InputError(f"{where}: {label} names two columns. Remove one.")
    table.labels.append(label)


def _add_row(table: Table, words: list[str], where: str) -> None:
    if len(words) != len(table.labels):
        raise InputError(
            f"{where}: {len(words)} values for {len(table.labels)} columns. Give each column one "
            "value, and put quotes around a path with spaces."
        )
    cells = zip(table.labels, map(_unquoted, words), strict=True)
    if row := {label: Cell(text, where) for label, text in cells if text not in _EMPTY}:
        table.rows.append(row)


def _unquoted(word: str) -> str:
    return word[1:-1] if len(word) > 1 and word[0] == word[-1] and word[0] in "'\"" else word
