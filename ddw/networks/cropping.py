"""The part of a tile whose answer is wanted, so that each layer computes only what reaches it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from torch import Tensor


@dataclass(frozen=True)
class Region:
    """A zyx `box` within a tile of this `shape`. Margins around it are in voxels."""

    box: Sequence[range]
    shape: Sequence[int]

    @classmethod
    def on_grid(cls, box: Sequence[range], shape: Sequence[int], stride: int) -> Self:
        return cls(
            [range(s.start - s.start % stride, s.stop + -s.stop % stride) for s in box], shape
        )

    def cropped(self, values: Tensor, held: int | None, margin: int) -> Tensor:
        """A view of values at any resolution, which cover the margin `held` or else the tile."""
        outer, inner = self._with_margin(held), self._with_margin(margin)
        if outer == inner:
            return values
        cell = len(outer[0]) // values.shape[-3]
        z, y, x = (
            slice((part.start - whole.start) // cell, (part.stop - whole.start) // cell)
            for part, whole in zip(inner, outer, strict=True)
        )
        return values[..., z, y, x]

    def _with_margin(self, margin: int | None) -> list[range]:
        margin = max(self.shape) if margin is None else margin
        return [
            range(max(span.start - margin, 0), min(span.stop + margin, length))
            for span, length in zip(self.box, self.shape, strict=True)
        ]
