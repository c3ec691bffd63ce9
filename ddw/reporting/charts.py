"""The axes and lines of the page's charts. The template draws them as SVG."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ddw.reporting.document import AGREEING

_MAX_POINTS = 400

Lines = Mapping[str, Sequence[tuple[float, float]]]


@dataclass(frozen=True)
class Axis:
    label: str
    low: float
    high: float
    marks: Sequence[float] = ()  # get a dashed line
    named_ticks: Mapping[float, str] | None = None

    @property
    def ticks(self) -> Mapping[float, str]:
        """About five round values, unless they are named."""
        least = (self.high - self.low) / 5
        decade = 10 ** math.floor(math.log10(least))
        step = next(f * decade for f in (1, 2, 5, 10, 20) if f * decade >= least)
        counts = range(math.ceil(self.low / step), math.floor(self.high / step) + 1)
        return self.named_ticks or {n * step: f"{n * step:g}" for n in counts}

    def share(self, value: float) -> float:
        return (value - self.low) / (self.high - self.low)


def loss_chart(losses: Lines, updates: Sequence[float]) -> tuple[Axis, Axis, Lines]:
    steps, values = zip(*(point for points in losses.values() for point in points), strict=True)
    margin = 0.05 * (max(values) - min(values)) or 0.05 * abs(values[0]) or 1.0
    return (
        Axis("step", 0, max(*steps, 1), updates[:: len(updates) // _MAX_POINTS + 1]),
        Axis("loss", min(values) - margin, max(values) + margin),
        {name: line[:: len(line) // _MAX_POINTS + 1] for name, line in losses.items() if line},
    )


def shell_chart(
    frequencies: Sequence[float], curve: Sequence[float | None], voxel_size: float | None
) -> tuple[Axis, Axis, Lines]:
    ticks = {f: f"{(voxel_size or 1) / f:.3g}" for f in (0.1, 0.2, 0.3, 0.4, 0.5)}
    points = [(f, v) for f, v in zip(frequencies, curve, strict=True) if v is not None]
    return (
        Axis(f"resolution ({'Å' if voxel_size else 'voxels'})", 0, 0.5, named_ticks=ticks),
        Axis("correlation", -0.25, 1.05, [AGREEING]),
        {"with the signal": points},
    )
