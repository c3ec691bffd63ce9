"""Tables and sizes as text."""

from collections.abc import Sequence

from tqdm import tqdm


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def size_text(count: float) -> str:
    return str(tqdm.format_sizeof(count, "B"))


def shape_text(shape: Sequence[int]) -> str:
    return " × ".join(map(str, shape))
