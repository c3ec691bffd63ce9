"""Work that threads do ahead of the one that needs it."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

CHECKING_THREADS = 2  # for what one rank measures while the others wait; more need too much memory


def read_ahead(items: Iterable[T], read: Callable[[T], R], threads: int) -> Iterator[R]:
    """`read` of each item, in order.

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
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
