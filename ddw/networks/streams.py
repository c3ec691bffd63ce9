"""Streams of rows: a volume, or its features, as one XZ plane after another along Y.

A step of a stream keeps only the few rows that it still needs, and never changes a row that it is
given. So nothing is computed twice, and memory does not grow with Y.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import count, repeat
from threading import Lock

import torch
from torch import Tensor

Rows = Iterator[Tensor]
Handover = Callable[[Rows], Rows]  # between the early and the late half of a network's work


class RowBuffer:
    """Gives slabs of a stream whose first row is `start`. They may overlap, but not go back."""

    def __init__(self, rows: Iterable[Tensor], start: int) -> None:
        self._rows, self._start, self._held = iter(rows), start, list[Tensor]()

    def rows(self, rows: range) -> list[Tensor]:
        assert rows.start >= self._start
        self._drop_before(rows.start)
        self._held += (next(self._rows) for _ in range(len(rows) - len(self._held)))
        return self._held[: len(rows)]

    def slab(self, rows: range, overlap: int | None = None) -> Tensor:
        """A new (..., z, rows, x) tensor. If given, only `overlap` rows are kept for the next."""
        slab = torch.stack(self.rows(rows), dim=-2)
        if overlap is not None:
            self._drop_before(max(rows.stop - overlap, rows.start))
        return slab

    def _drop_before(self, row: int) -> None:
        for _ in range(row - self._start - len(self._held)):
            next(self._rows)
        del self._held[: row - self._start]
        self._start = row


def forked(
    rows: Rows, kept: Callable[[Tensor], Tensor] = lambda row: row, start: int = 0
) -> tuple[Rows, Rows]:
    """The rows, and what is `kept` of each from `start` on. `itertools.tee` would hold dozens.

    Each of the two may be read by a thread of its own.
    """
    first, second, places, lock = deque[Tensor](), deque[Tensor](), count(), Lock()

    def refilled(queue: deque[Tensor]) -> bool:
        with lock:
            while not queue and (row := next(rows, None)) is not None:
                if next(places) >= start:
                    second.append(kept(row))
                first.append(row)
        return bool(queue)

    def emptied(queue: deque[Tensor]) -> Rows:
        while queue or refilled(queue):
            yield queue.popleft()

    return emptied(first), emptied(second)


def padded(rows: Rows, before: int, after: int, repeat_ends: bool = False) -> Rows:
    """With rows of zeros, unless the first and the last row are repeated."""

    def beyond(end: Tensor) -> Tensor:
        return end if repeat_ends else end.new_zeros(()).expand_as(end)

    row = next(rows)
    yield from repeat(beyond(row), before)
    yield row
    for row in rows:
        yield row
    yield from repeat(beyond(row), after)


def neighbourhoods(rows: Rows, reach: int, repeat_ends: bool = False) -> Iterator[deque[Tensor]]:
    """Each row in the middle of its neighbours."""
    held: deque[Tensor] = deque(maxlen=2 * reach + 1)
    for row in padded(rows, reach, reach, repeat_ends):
        held.append(row)
        if len(held) == held.maxlen:
            yield held
