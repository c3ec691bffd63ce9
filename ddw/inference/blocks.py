"""Small blocks of a tomogram, on which a model is tried and tested."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import torch
from torch import Tensor

from ddw import heartbeat
from ddw.models.model import Model
from ddw.physics.ctf import Remainder
from ddw.physics.fourier import filtered, radii
from ddw.physics.halves import split_by_tilt
from ddw.physics.signal import Signal, by_frequency, measure_halves
from ddw.physics.wedge import Wedge
from ddw.tomograms.tomogram import Tomogram
from ddw.volumes.volume import Box

T = TypeVar("T")

MOST_PLACES = 32  # that are tried along an axis
FULL_ENOUGH = 0.7  # of the fullest box

_USUAL_REACH = 0.1  # cycles a voxel, for halves whose signal is too faint to show their own


@dataclass(frozen=True)
class Blocks:
    """Standardized (2, z, y, x) blocks of one tomogram's halves, which share no voxel."""

    halves: Sequence[Tensor]
    wedge: Wedge | None
    ctf: Remainder | None = None  # the one that the model's answers are free of
    voxel_size: float = 0.0
    reach: float = math.inf  # their `shared_reach`
    gains: Tensor = field(default_factory=lambda: torch.ones(3))  # as in `AdaptedTomogram`

    def filtered(self, volumes: Tensor, power: int = 1) -> Tensor:
        """By the `gains`; a `power` of −1 undoes that."""
        gain = by_frequency(self.gains, volumes.shape[-3:]) ** power
        return filtered(volumes, gain.to(volumes.device))

    def answers(self, model: Model, shown: Tensor) -> Tensor:
        """The model's, as the blocks would hold them."""
        answers = self.filtered(network_answers(model, self.filtered(shown)), -1)
        if self.ctf is None:
            return answers
        return filtered(answers, self.ctf.at(radii(answers.shape, answers.device)))


@torch.no_grad()
def network_answers(model: Model, volumes: Tensor) -> Tensor:
    """One volume at a time, to bound the memory."""
    heartbeat.beat()
    return torch.cat([model.on_any_size(volume[None]) for volume in volumes.to(model.device)])


def signal_of(halves: Sequence[Tensor], wedge: Wedge) -> Signal:
    """From a cube in each (2, z, y, x) block."""
    edge = min(min(block.shape[1:]) for block in halves)
    cubes = (block[:, :edge, :edge, :edge] for block in halves)
    measures = torch.stack([measure_halves(cube, wedge).cpu().double() for cube in cubes])
    return Signal.of(measures.mean(0), len(measures), wedge)


def shared_reach(halves: Sequence[Tensor], wedge: Wedge | None) -> float:
    """As in `Signal`, from (2, z, y, x) blocks of one size."""
    if not (wedge and split_by_tilt(halves, wedge)):
        return math.inf
    reach = signal_of(halves, wedge).shared_reach
    return reach if reach < math.inf else _USUAL_REACH


def spread_boxes(tomogram: Tomogram, edge: int, count: int) -> list[Box]:
    """At the specimen's depth, and spread over a few bands of rows: files give whole rows."""
    mask, shape = tomogram.statistics.mask, tomogram.shape

    def starts(length: int) -> list[int]:
        tiles = min(max(length // edge, 1), MOST_PLACES)
        return [(2 * index + 1) * length // (2 * tiles) - edge // 2 for index in range(tiles)]

    rows, bands = scattered(starts(shape[1])), math.ceil(math.sqrt(count))
    boxes = [
        box_at((mask.depth - edge // 2, *place), edge, shape)
        for first in range(0, len(rows), bands)
        for place in scattered([(y, x) for y in rows[first:][:bands] for x in starts(shape[2])])
    ]
    return best_boxes(boxes, mask.fullness, count)


def best_boxes(boxes: Sequence[Box], fullness: Callable[[Box], float], count: int) -> list[Box]:
    """The first that lie on the specimen and share no voxel."""
    shares, chosen = list(map(fullness, boxes)), list[Box]()
    least = FULL_ENOUGH * max(shares, default=0)
    for box, share in zip(boxes, shares, strict=True):
        if len(chosen) < count and share >= least and not any(meet(box, one) for one in chosen):
            chosen.append(box)
    return chosen


def box_at(corner: Sequence[int], edge: int, shape: Sequence[int]) -> Box:
    """A cube that is moved, and if need be cut, to lie inside the volume."""
    starts = (max(min(int(at), length - edge), 0) for at, length in zip(corner, shape, strict=True))
    return tuple(range(at, min(at + edge, n)) for at, n in zip(starts, shape, strict=True))


def scattered(items: Sequence[T]) -> list[T]:
    """In an order in which any first few are far apart."""
    golden = (math.sqrt(5) - 1) / 2
    return [items[i] for i in sorted(range(len(items)), key=lambda i: (i * golden + 0.5) % 1)]


def meet(first: Box, second: Box) -> bool:
    return all(a.start < b.stop and b.start < a.stop for a, b in zip(first, second, strict=True))
