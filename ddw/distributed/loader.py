"""The DataLoader that gives each rank its own share of some work."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, DistributedSampler

T = TypeVar("T")
R = TypeVar("R")


class UnpaddedSampler(DistributedSampler):
    """Every index belongs to exactly one rank.

    torch's own sampler repeats indices to even out the shares, which would give a file two writers.
    """

    def __init__(self, count: int, rank: int, size: int) -> None:
        super().__init__(range(count), size, rank, shuffle=False)  # type: ignore[arg-type]
        self._indices = range(rank, count, size)

    def __iter__(self) -> Iterator[int]:
        return iter(self._indices)

    def __len__(self) -> int:
        return len(self._indices)


def partitioned_loader(items: Sequence[Any], rank: int, size: int) -> DataLoader:
    """Yields one rank's items as they are."""
    return DataLoader(
        items,  # type: ignore[arg-type]
        batch_size=None,
        sampler=UnpaddedSampler(len(items), rank, size),
        collate_fn=lambda item: item,
        generator=torch.Generator(),  # or each pass would draw from dropout's random numbers
    )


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
