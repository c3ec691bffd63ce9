"""The geometry of the page's line charts. The template draws them as SVG."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ddw.inference.evidence import AGREEING
from ddw.inference.tally import shell_frequencies

WIDTH, HEIGHT = 340, 170  # of the plotting area

_MAX_POINTS = 400

Point = tuple[float, float]
Tick = tuple[float, str]


@dataclass(frozen=True)
class Chart:
    """In pixels from the top left. A line is a list of unbroken runs of points."""

    x_label: str
    y_label: str
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    lines: dict[str, list[list[Point]]]
    x_marks: list[float]
    y_marks: list[float]


def denoising_chart(curves: Mapping[str, Sequence[float | None]], voxel_size: float) -> Chart:
    named = {name.replace("_", " "): curve for name, curve in curves.items()}
    return _by_shell(named, voxel_size, "signal recovered", -1.0, 0.0)


def wedge_chart(curve: Sequence[float | None], voxel_size: float) -> Chart:
    return _by_shell({"hidden sector": curve}, voxel_size, "correlation", -0.25, AGREEING)


def loss_chart(losses: Mapping[str, Sequence[Point]], updates: Sequence[float]) -> Chart | None:
    series = {name.replace("_", " "): points for name, points in losses.items() if points}
    if not series:
        return None
    steps, values = zip(*(point for points in series.values() for point in points), strict=True)
    margin = 0.05 * (max(values) - min(values)) or 0.05 * abs(values[0]) or 1.0
    x, y = (0.0, max(*steps, 1.0)), (min(values) - margin, max(values) + margin)
    lines = {
        name: [[_placed(point, x, y) for point in points[:: len(points) // _MAX_POINTS + 1]]]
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


def _by_shell(
    curves: Mapping[str, Sequence[float | None]],
    voxel_size: float,
    label: str,
    lowest: float,
    mark: float,
) -> Chart:
    x, y = (0.0, 0.5), (lowest, 1.05)
    lines: dict[str, list[list[Point]]] = {}
    for name, curve in curves.items():
        runs: list[list[Point]] = [[]]
        for frequency, value in zip(shell_frequencies(len(curve) + 1), curve, strict=True):
            if value is None:
                runs.append([])
            else:
                runs[-1].append(_placed((frequency, max(value, -100.0)), x, y))
        lines[name] = [run for run in runs if run]
    frequencies = (0.1, 0.2, 0.3, 0.4, 0.5)
    return Chart(
        f"resolution ({'Å' if voxel_size else 'voxels'})",
        label,
        [(_placed((f, 0), x, y)[0], f"{(voxel_size or 1) / f:.3g}") for f in frequencies],
        [(_placed((0, value), x, y)[1], f"{value:g}") for value in _round_values(*y)],
        lines,
        [],
        [_placed((0, mark), x, y)[1]],
    )


def _placed(point: Point, x: Point, y: Point) -> Point:
    across, up = ((v - low) / (high - low) for v, (low, high) in zip(point, (x, y), strict=True))
    return round(across * WIDTH, 1), round((1 - up) * HEIGHT, 1)


def _round_values(low: float, high: float) -> list[float]:
    decade = 10 ** math.floor(math.log10((high - low) / 5))
    step = next(f * decade for f in (1, 2, 5, 10, 20) if f * decade >= (high - low) / 5)
    return [index * step for index in range(math.ceil(low / step), math.floor(high / step) + 1)]
