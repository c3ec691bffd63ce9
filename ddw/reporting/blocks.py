"""Where in a tomogram the model is tested."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

Box = tuple[range, ...]
Fullness = Callable[[Box], float]  # how much specimen a box holds

_MAX_CANDIDATES = 32  # along an axis
_GROWTH = 8  # voxels at a time
_FULL_ENOUGH = 0.7  # of the fullest box


@dataclass(frozen=True)
class Footprint:
    """The (n, 3) corners of the subtomograms that were cut from a tomogram."""

    fitting: np.ndarray
    val: np.ndarray
    edge: int

    def touches(self, box: Box, shape: Sequence[int]) -> bool:
        """Whether a fitting subtomogram holds a voxel of the box, even a reflected one."""
        stops = self.fitting + self.edge
        starts = np.minimum(self.fitting, 2 * np.array(shape) - 1 - stops)
        low, high = np.array([(span.start, span.stop) for span in box]).T
        return bool(((starts < high) & (stops > low)).all(axis=1).any())


def central_box(shape: Sequence[int], edges: Sequence[int]) -> Box:
    return _box([(n - edge) // 2 for n, edge in zip(shape, edges, strict=True)], edges, shape)


def spread_boxes(
    shape: Sequence[int], edge: int, count: int, depth: int, fullness: Fullness
) -> list[Box]:
    """Boxes about z = `depth`, spread over the specimen."""
    ys, xs = (_tile_starts(length, edge) for length in shape[1:])
    tiles = _scattered([_box((depth - edge // 2, y, x), [edge] * 3, shape) for y in ys for x in xs])
    return _apart(_on_specimen(tiles, fullness), count)


def unseen_boxes(
    shape: Sequence[int],
    edge: int,
    count: int,
    footprint: Footprint,
    depth: int,
    fullness: Fullness,
) -> list[Box]:
    """Boxes that share no voxel with a fitting subtomogram, as large as there is room for."""
    val, clear = footprint.val.tolist(), []
    for size in sorted({edge, 3 * edge // 4, edge // 2, min(footprint.edge, edge)}, reverse=True):
        ys, xs = (
            np.linspace(0, max(n - size, 0), min(4 * n // size + 1, _MAX_CANDIDATES), dtype=int)
            for n in shape[1:]
        )
        places = _scattered([(y, x) for y in ys for x in xs])
        # Validation takes one corner of XY, so more blocks may lie above and below the first.
        zs = (depth + halves * size // 2 for halves in (-1, 0, -2, 1, -3))
        anywhere = [(z, y, x) for z in zs for y, x in places]
        boxes = dict.fromkeys(_box(corner, [size] * 3, shape) for corner in val + anywhere)
        clear += [box for box in boxes if not footprint.touches(box, shape)]
    return _apart(_on_specimen(clear, fullness), count)


def grown(
    boxes: Sequence[Box],
    shape: Sequence[int],
    footprint: Footprint,
    fullness: Fullness,
    longest: int,
    voxels: int,
) -> list[Box]:
    """Few boxes take in the unseen specimen around them, up to `voxels` in all."""
    boxes = list(boxes)
    least = _FULL_ENOUGH * max(map(fullness, boxes), default=0)
    for _, index, axis, side in itertools.product(
        range(longest // _GROWTH), range(len(boxes)), range(3), (0, 1)
    ):
        span, others = boxes[index][axis], boxes[:index] + boxes[index + 1 :]
        wider = range(span.start - _GROWTH * (1 - side), span.stop + _GROWTH * side)
        box = (*boxes[index][:axis], wider, *boxes[index][axis + 1 :])
        if (
            wider.start >= 0
            and wider.stop <= shape[axis]
            and len(wider) <= longest
            and sum(math.prod(map(len, one)) for one in (box, *others)) <= voxels
            and not (footprint.touches(box, shape) or any(_meet(box, one) for one in others))
            and fullness(box) >= least
        ):
            boxes[index] = box
    return boxes


def _on_specimen(boxes: Sequence[Box], fullness: Fullness) -> list[Box]:
    shares = list(map(fullness, boxes))
    least = _FULL_ENOUGH * max(shares, default=0)
    return [box for box, share in zip(boxes, shares, strict=True) if share >= least]


def _tile_starts(length: int, edge: int) -> list[int]:
    count = min(max(length // edge, 1), _MAX_CANDIDATES)
    return [(2 * index + 1) * length // (2 * count) - edge // 2 for index in range(count)]


def _box(corner: Sequence[int], edges: Sequence[int], shape: Sequence[int]) -> Box:
    """Moved, and if need be cut, to lie inside the volume."""
    spans = []
    for start, edge, length in zip(corner, edges, shape, strict=True):
        first = max(min(int(start), length - edge), 0)
        spans.append(range(first, min(first + edge, length)))
    return tuple(spans)


def _scattered(items: list) -> list:
    """In an order in which any first few are far apart."""
    golden = (math.sqrt(5) - 1) / 2
    order = sorted(range(len(items)), key=lambda index: (index * golden + 0.5) % 1)
    return [items[index] for index in order]


def _apart(candidates: Sequence[Box], count: int) -> list[Box]:
    chosen: list[Box] = []
    for box in candidates:
        if len(chosen) < count and not any(_meet(box, other) for other in chosen):
            chosen.append(box)
    return chosen


def _meet(first: Box, second: Box) -> bool:
    return all(a.start < b.stop and b.start < a.stop for a, b in zip(first, second, strict=True))
