"""The geometry of the page's line charts. The template draws them as SVG."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ddw.reporting.document import AGREEING

WIDTH, HEIGHT = 340, 170  # of the plotting area

_MAX_POINTS = 400

Point = tuple[float, float]
Tick = tuple[float, str]


@dataclass(frozen=True)
class Chart:
    """In pixels from the top left."""

    x_label: str
    y_label: str
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    lines: dict[str, list[Point]]
    x_marks: list[float]
    y_marks: list[float]


def loss_chart(losses: Mapping[str, Sequence[Point]], updates: Sequence[float]) -> Chart | None:
    series = {name.replace("_", " "): points for name, points in losses.items() if points}
    if not series:
        return None
    steps, values = zip(*(point for points in series.values() for point in points), strict=True)
    margin = 0.05 * (max(values) - min(values)) or 0.05 * abs(values[0]) or 1.0
    x, y = (0.0, max(*steps, 1.0)), (min(values) - margin, max(values) + margin)
    lines = {
        name: [_placed(point, x, y) for point in points[:: len(points) // _MAX_POINTS + 1]]
        for name, points in series.items()
    }
    return Chart(
        "step",
        "loss",
        [(_placed((step, 0), x, y)[0], f"{step:g}") for step in _round_values(*x)],
        [(_placed((0, loss), x, y)[1], f"{loss:.4g}") for loss in _round_values(*y)],
        lines,
        [_placed((step, 0), x, y)[0] for step in updates[:: len(updates) // _MAX_POINTS + 1]],
        [],
    )


def shell_chart(
    frequencies: Sequence[float], curve: Sequence[float | None], voxel_size: float | None
) -> Chart:
    x, y, ticks = (0.0, 0.5), (-0.25, 1.05), (0.1, 0.2, 0.3, 0.4, 0.5)
    points = zip(frequencies, curve, strict=True)
    return Chart(
        f"resolution ({'Å' if voxel_size else 'voxels'})",
        "correlation",
        [(_placed((f, 0), x, y)[0], f"{(voxel_size or 1) / f:.3g}") for f in ticks],
        [(_placed((0, value), x, y)[1], f"{value:g}") for value in _round_values(*y)],
        {"with the signal": [_placed((f, v), x, y) for f, v in points if v is not None]},
        [],
        [_placed((0, AGREEING), x, y)[1]],
    )


def _placed(point: Point, x: Point, y: Point) -> Point:
    across, up = ((v - low) / (high - low) for v, (low, high) in zip(point, (x, y), strict=True))
    return round(across * WIDTH, 1), round((1 - up) * HEIGHT, 1)


def _round_values(low: float, high: float) -> list[float]:
    decade = 10 ** math.floor(math.log10((high - low) / 5))
    step = next(f * decade for f in (1, 2, 5, 10, 20) if f * decade >= (high - low) / 5)
    return [index * step for index in range(math.ceil(low / step), math.floor(high / step) + 1)]
