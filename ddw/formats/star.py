"""STAR files as tables of text cells that know their line.

The starfile package (0.5.13) is not used, because it gives wrong values without an error. It
reads the path 5'UTR/a.mrc as 5"UTR/a.mrc and grid#2/a.mrc as grid, moves a row's values to the
left when one is missing, and keeps only the last of two blocks of one name. After a file that it
refuses, it can return that file's old lines. The tests compare our reading with its own.
"""

import re
from dataclasses import dataclass, field
from pathlib import Path

from ddw.errors import InputError
from ddw.formats.numbers import MAX_COLUMNS, Cell, lines
from ddw.formats.text import past_limit, read_text

MAX_WORDS = 500_000

Row = dict[str, Cell]

WORD = re.compile(r"""#.*|"[^"]*"(?!\S)|'[^']*'(?!\S)|\S+""")
_EMPTY = ("", "None", "?", ".", "<NA>")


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
                raise InputError(f"{where_of(row)}: {label} is empty. Fill it in, or remove it.")
        return [row[label] for row in self.rows]


def read_star(path: Path) -> list[Table]:
    return parse_star(path, read_text(path))


def parse_star(path: Path, text: str) -> list[Table]:
    """Each loop is a table. A block's lines of the form `_label value` are a table of one row."""
    tables: list[Table] = []
    block, loop, pairs, count = "", None, None, 0
    for line, where in lines(path, text):
        words = [word for word in WORD.findall(line) if not word.startswith("#")]
        if (count := count + len(words)) > MAX_WORDS:
            raise past_limit(path, f"{MAX_WORDS:,} values")
        first = words[0].lower() if words else "#"
        # A row can start with a path such as data_1/even.mrc.
        if len(words) == 1 and first.startswith("data_") and "/" not in first:
            block, loop, pairs = words[0][len("data_") :], None, None
        elif first == "loop_":
            tables.append(loop := Table(block))
            _add_labels(loop, words[1:], where)
        elif first == "stop_":
            loop = None
        elif loop is not None and first.startswith("_") and not loop.rows:
            _add_labels(loop, words, where)
        elif len(words) == 2 and first.startswith("_") and (loop is None or first[1:4] == "rln"):
            if pairs is None:
                tables.append(pairs := Table(block))
            _add_labels(pairs, words[:1], where)
            if cell := _cells(pairs.labels[-1:], words[1:], where):
                pairs.rows = [pairs.rows[0] | cell if pairs.rows else cell]
        elif loop is not None and words and (row := _cells(loop.labels, words, where)):
            loop.rows.append(row)
    if not tables:
        raise InputError(f"{path} is not a STAR file: it has no loop_ line. Check the path.")
    return tables


def _add_labels(table: Table, words: list[str], where: str) -> None:
    for label in (word[1:] for word in words if word.startswith("_")):
        if label in table.labels:
            raise InputError(f"{where}: {label[:80]} names two columns. Remove one.")
        if len(table.labels) == MAX_COLUMNS:
            raise past_limit(where, f"{MAX_COLUMNS:,} columns")
        table.labels.append(label)


def _cells(labels: list[str], words: list[str], where: str) -> Row:
    if len(words) != len(labels):
        raise InputError(
            f"{where}: {len(words)} values for {len(labels)} columns. Give each column one "
            "value, and put quotes around a path with spaces."
        )
    cells = zip(labels, map(unquoted, words), strict=True)
    return {label: Cell(text, where) for label, text in cells if text not in _EMPTY}


def where_of(row: Row) -> str:
    return next(iter(row.values())).where


def unquoted(word: str) -> str:
    return word[1:-1] if len(word) > 1 and word[0] == word[-1] and word[0] in "'\"" else word
