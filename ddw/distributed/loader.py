"""The DataLoader that gives each rank its own share of some work."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler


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
