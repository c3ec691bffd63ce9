"""The mean and deviation that standardize a volume."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class Scale(NamedTuple):
    mean: float = 0.0
    deviation: float = 1.0

    @staticmethod
    def pooled(scales: Sequence["Scale"]) -> "Scale":
        """The mean of the means, and the root of the mean of the variances."""
        means, deviations = zip(*scales, strict=True)
        return Scale(sum(means) / len(means), math.hypot(*deviations) / math.sqrt(len(means)))

    def standardize(self, values: Tensor) -> Tensor:
        """In place."""
        return values.sub_(self.mean).div_(self.deviation)

    def undo(self, values: Tensor) -> Tensor:
        """In place."""
        return values.mul_(self.deviation).add_(self.mean)
