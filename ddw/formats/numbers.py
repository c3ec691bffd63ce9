"""Numbers as programs, word processors and people write them, and the lines that hold them."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ddw.errors import InputError
from ddw.formats.text import past_limit

MAX_TILTS = 10_000  # a continuous tilt series has a few thousand images
MAX_LINE_LENGTH = 200_000
MAX_COLUMNS = 1000

# Not NFKC, which reads 6² as 62, and takes hours over a long run of accents.
_PLAIN_SIGNS = str.maketrans(
    dict.fromkeys("\u2212\u2010\u2011\u2012\u2013\u2014", "-")
    | dict.fromkeys("\u200b\u200e\u200f\u2060\ufeff")
    | dict.fromkeys("\u00a0\u2002\u2003\u2007\u2009\u200a\u202f\u3000", " ")
    | {chr(0xFEE0 + code): chr(code) for code in range(ord("!"), ord("~") + 1)}  # full width
    | {"\u00ba": "°"}
)
_NUMBER = re.compile(r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?")


@dataclass(frozen=True)
class Cell:
    """One value of a file as written, and its place for messages, such as "a.tlt, line 3"."""

    text: str
    where: str

    def number(self) -> float:
        text = plain_signs(self.text).strip()
        if _NUMBER.fullmatch(text) and math.isfinite(float(text)):
            return float(text)
        fix = "Write decimals with a point" if "," in text else "Correct it"
        raise InputError(f"{self.where}: {self.text[:40]!r} is not a finite number. {fix}.")


def plain_signs(text: str) -> str:
    """With plain minus signs, spaces and digits. Not for text that may hold file names."""
    return text.translate(_PLAIN_SIGNS)


def lines(path: Path, text: str) -> Iterator[tuple[str, str]]:
    """Each line that is not blank, stripped, and its place."""
    for number, line in enumerate(text.split("\n"), 1):
        if len(line) > MAX_LINE_LENGTH:
            raise past_limit(f"{path}, line {number}", f"{MAX_LINE_LENGTH:,} characters")
        if stripped := line.strip():
            yield stripped, f"{path}, line {number}"


def number_rows(path: Path, text: str) -> list[list[Cell]]:
    """A table with a line for each tilt, and spaces between its values. `#` starts a comment."""
    rows = []
    for line, where in lines(path, plain_signs(text)):
        if words := line.partition("#")[0].split(maxsplit=MAX_COLUMNS):
            rows.append([Cell(word, where) for word in words])
            check_tilt_count(path, len(rows))
    return rows


def check_columns(rows: list[list[Cell]], count: int, fix: str) -> None:
    for row in rows:
        if len(row) != count:
            raise InputError(f"{row[0].where}: {len(row)} values for {count} columns. {fix}")


def check_tilt_count(path: Path, count: int) -> None:
    if count > MAX_TILTS:
        raise past_limit(path, f"{MAX_TILTS:,} tilts")
