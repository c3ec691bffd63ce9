"""Work that threads do ahead of the one that needs it."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice, repeat
from typing import TypeVar

import torch

T = TypeVar("T")
R = TypeVar("R")


def read_ahead(
    items: Iterable[T], read: Callable[[T], R], threads: int, depth: int = 1
) -> Iterator[R]:
    """`read` of each item, in order. Each thread is at most `depth` items ahead.

    Threads rather than worker processes: they need no shared memory, and cannot outlive the rank.
    """
    if threads == 0:
        yield from map(read, items)
        return
    pending: deque[Future[R]] = deque()
    pool = ThreadPoolExecutor(threads)
    try:
        for item in items:
            pending.append(pool.submit(read, item))
            if len(pending) > threads * depth:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def made_ahead(items: Iterator[T], depth: int) -> Generator[T, None, None]:
    """Another thread makes the items, none of which is None, while the caller uses them.

    Each has half of the cores until this is closed.
    """
    yield from islice(items, 1)  # until then the caller has nothing to do
    with halved_cores() as has_two:
        for item in read_ahead(repeat(items), lambda own: next(own, None), has_two, depth):
            if item is None:
                return
            yield item


def two_at_once(items: Iterable[T], compute: Callable[[T], R]) -> Iterator[R]:
    """For what one rank measures while the others wait. More threads need too much memory."""
    with halved_cores():
        yield from read_ahead(items, compute, 2)


@contextmanager
def halved_cores(wanted: bool = True) -> Iterator[bool]:
    """For two threads that compute side by side. Gives whether each has cores of its own.

    Most steps on one plane or block are too small to keep all cores busy. Two at once do.
    """
    cores = torch.get_num_threads()
    if cores < 2 or not wanted:
        yield False
        return
    torch.set_num_threads(cores // 2)  # of this thread, and of new ones
    try:
        yield True
    finally:
        torch.set_num_threads(cores)
