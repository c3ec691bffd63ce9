"""An automatic specimen mask: where the halves vary together, be the density dark or bright."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

import torch
from torch import Tensor
from torch.nn import functional

from ddw.physics.outliers import median_deviation
from ddw.tomograms.cells import local_mean, quantile

Extent = Literal["specimen", "slab", "everything"]

_DETAIL_ANGSTROM = 100.0  # on each side; what varies more slowly is background
_POOLING_ANGSTROM = 140.0  # on each side; the gaps between molecules are narrower
_CLIP = 3.0  # deviations: gold, ice and carbon then count no more than a membrane does
_SEEDS, _EDGES = 4.0, 1.5  # standard errors, to start a region and to extend it
_FAINT = 0.15  # of the specimen's typical covariance: the streaks that it casts
_CLEAR = 3.0  # the median standard errors within a mask that can be relied on
_LEAST_SHARE = 0.01


@dataclass(frozen=True)
class SpecimenMask:
    """Held as `cells` of `edge` voxels. `extent` says how much the evidence allowed."""

    cells: Tensor
    edge: int
    extent: Extent = "specimen"
    strength: Tensor | None = None  # of the specimen in each cell, from 0 to 1 where it is typical

    @classmethod
    def found_in(cls, halves: Sequence[Tensor], edge: int, voxel_size: float) -> Self:
        """From one or two volumes in cells of `edge` voxels, in which blank cells are 0."""
        held = halves[0] != 0
        first, second = (_detail(halves[i], held, edge * voxel_size) for i in (0, -1))
        elsewhere = second.roll([length // 3 for length in second.shape], (0, 1, 2))
        pairs = [min(length, 2) for length in held.shape]
        held, products, by_chance = (
            functional.avg_pool3d(cells[None], pairs, ceil_mode=True, count_include_pad=False)[0]
            for cells in (held.float(), first * second, first * elsewhere)
        )
        held, reach = held > 0, max(round(_POOLING_ANGSTROM / (2 * edge * voxel_size)), 1)
        if len(halves) == 1:  # its noise adds to the covariance, as its emptiest parts show
            by_chance = by_chance * math.sqrt(2)
            lowest = quantile(local_mean(products, reach)[held], 0.1)
            products = products - lowest - 2 * median_deviation(local_mean(by_chance, reach)[held])
        for pooling in (reach, 2 * reach):
            if found := _specimen(products, by_chance, held, pooling):
                return cls(found[0] & held, 2 * edge, strength=found[1] * (found[0] & held))
        if (layers := _slab(products, by_chance, reach)) is not None:
            return cls(held & layers[:, None, None], 2 * edge, "slab")
        return cls(held, 2 * edge, "everything")

    @property
    def share(self) -> float:
        return float(self.cells.float().mean())

    @property
    def depth(self) -> int:
        """The z that halves it."""
        below = self.cells.sum((1, 2)).cumsum(0)
        return int(torch.searchsorted(below, below[-1] // 2)) * self.edge + self.edge // 2

    def as_slab(self) -> "SpecimenMask":
        """All of the layers that hold any of it."""
        layers = self.cells.any(2, keepdim=True).any(1, keepdim=True)
        return SpecimenMask(layers.expand_as(self.cells), self.edge, "slab")

    def fullness(self, box: Sequence[range]) -> float:
        """From 0 to 1. The mask has a wide margin, which does not count here."""
        values = self.cells if self.strength is None else self.strength
        part = tuple(slice(s.start // self.edge, math.ceil(s.stop / self.edge)) for s in box)
        return float(values[part].float().mean().nan_to_num())

    def read(self, box: Sequence[range]) -> Tensor:
        z, y, x = (torch.arange(span.start, span.stop) // self.edge for span in box)
        return self.cells[:, y][z][..., x].float()


def _detail(cells: Tensor, held: Tensor, cell_angstrom: float) -> Tensor:
    smooth = local_mean(cells, 1).lerp(cells, min(cell_angstrom / 100, 1.0))
    detail = smooth - local_mean(cells, max(round(_DETAIL_ANGSTROM / cell_angstrom), 2))
    # Near the tilt axis the noise is lowest, and halves that are split by tilt agree.
    detail = local_mean(detail, 1, (0, 2))
    return (detail / (_CLIP * median_deviation(detail[held]))).clamp(-1, 1) * held


def _specimen(
    products: Tensor, by_chance: Tensor, held: Tensor, reach: int
) -> tuple[Tensor, Tensor] | None:
    """Regions in which the covariance stands out, widened, and the mask's `strength`.

    None if they are faint or tiny.
    """
    error = max(median_deviation(local_mean(by_chance, reach)[held]), 1e-12)
    evidence = local_mean(products, reach) / error
    cells = evidence > _SEEDS
    if not cells.any():
        return None
    allowed = evidence > max(_EDGES, _FAINT * quantile(evidence[cells], 0.5))
    cells &= allowed
    for _ in range(math.ceil(max(cells.shape) / reach)):
        if torch.equal(cells, grown := (local_mean(cells.float(), reach) > 0) & allowed):
            break
        cells = grown
    if cells.sum() < _LEAST_SHARE * held.sum():
        return None
    if (typical := quantile(evidence[cells], 0.5)) < _CLEAR:
        return None
    return local_mean(cells.float(), reach) > 0.1, (evidence / typical).clamp(0, 1)


def _slab(products: Tensor, by_chance: Tensor, reach: int) -> Tensor | None:
    """The run of layers in which the covariance stands out; None if it does in none."""
    profile, chance = (
        local_mean(cells.mean((1, 2), keepdim=True), reach).flatten()
        for cells in (products, by_chance)
    )
    error = (
        3 * float(by_chance.std(correction=0)) / math.sqrt(products[0].numel() * (2 * reach + 1))
    )
    if not profile.max() > _SEEDS * max(error, float(chance.abs().mean())):
        return None
    high = profile > profile.max() / 4
    return (high.cumsum(0) > 0) & (high.flip(0).cumsum(0).flip(0) > 0)
