"""Tables and sizes as text."""

from collections.abc import Sequence

from tqdm import tqdm

_SHOWN_NAMES = 8


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def size_text(count: float) -> str:
    return str(tqdm.format_sizeof(count, "B"))


def shape_text(shape: Sequence[int]) -> str:
    return " × ".join(map(str, shape))


def some_of(names: Sequence[str]) -> str:
    return ", ".join(names[:_SHOWN_NAMES]) + ", …" * (len(names) > _SHOWN_NAMES)
