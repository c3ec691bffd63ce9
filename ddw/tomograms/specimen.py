"""An automatic specimen mask: where the halves vary together, be the density dark or bright."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from ddw.errors import InputError
from ddw.formats.mrc import MrcFile
from ddw.parallel.team import Team
from ddw.storage.atomic import check_space
from ddw.tomograms.output import VolumeOutput
from ddw.tomograms.pair import Pair
from ddw.tomograms.volume import SLAB_VOXELS, Volume, cut, slabs

_CELL = 4  # voxels, at least
_MAX_CELLS = 2**23
_REACH = 2  # cells over which evidence is pooled, and by which the mask is then widened


@dataclass(frozen=True)
class Specimen:
    """A mask, held as `cells` of `edge` voxels."""

    cells: Tensor
    edge: int

    @classmethod
    def found_in(cls, pair: Pair) -> Self:
        edge = max(_CELL, math.ceil((math.prod(pair.shape) / _MAX_CELLS) ** (1 / 3)))
        binned = [_binned(volume, edge) for volume in pair.volumes]
        return cls(specimen_cells(binned[0], binned[-1]), edge)

    @property
    def depth(self) -> int | None:
        """The z that halves it; None if it is empty."""
        below = self.cells.sum((1, 2)).cumsum(0)
        layer = int(torch.searchsorted(below, below[-1] // 2))
        return layer * self.edge + self.edge // 2 if below[-1] else None

    def read(self, box: Sequence[range]) -> Tensor:
        z, y, x = (torch.arange(span.start, span.stop) // self.edge for span in box)
        return self.cells[:, y][z][..., x].float()


def write_mask(pair: Pair, path: Path) -> None:
    """A 0/1 volume, stored like the pair. One made from the same files is left as it is."""
    source = pair.volumes[0]
    stamp = " ".join(["ddw mask", *(volume.file.fingerprint() for volume in pair.volumes)])
    stamp += " {}{}".format(*source.axes.order)
    with suppress(InputError):
        if stamp in MrcFile.open(path).labels:
            return
    specimen, (z, _, x) = Specimen.found_in(pair), map(range, pair.shape)
    parts = ((y.start, specimen.read((z, y, x)).to(torch.int8)) for y in slabs(pair.shape))
    output = VolumeOutput(path, pair.shape, source.axes, source.file.placement, [stamp], "int8")
    check_space(path.parent, output.size, "a mask")
    output.write(parts, Team()).commit(keep_old=True)


def specimen_cells(first: Tensor, second: Tensor) -> Tensor:
    """True where the local covariance of two binned halves stands out."""
    first, second = (_detail(half) for half in (first, second))
    covariance = _local_mean(first * second)
    by_chance = _local_mean(first * second.roll([n // 3 for n in second.shape], (0, 1, 2)))
    # With one tomogram for both, noise adds to the covariance, as the emptiest parts show.
    floor = _quantile(covariance, 0.05) if torch.equal(first, second) else 0.0
    chance = 1.5 * _quantile(by_chance.abs(), 0.5)
    threshold = floor + max(3 * chance, 0.1 * (_quantile(covariance, 0.98) - floor))
    return _local_mean((covariance > threshold).float()) > 0.1


def _detail(binned: Tensor) -> Tensor:
    """Without the background's gradients, and clipped so that gold beads set no threshold."""
    detail = binned - binned.mean()
    detail = detail - _local_mean(detail)
    limit = max(_quantile(detail.abs(), 0.995), 1e-37)
    return (detail / limit).clamp(-1, 1)


def _local_mean(values: Tensor) -> Tensor:
    padded = functional.pad(values[None], (_REACH,) * 6, mode="replicate")[0]
    for axis in range(3):
        padded = padded.unfold(axis, 2 * _REACH + 1, 1).mean(-1)
    return padded


def _quantile(values: Tensor, share: float) -> float:
    return float(values.flatten().kthvalue(max(1, round(share * values.numel()))).values)


def _binned(volume: Volume, cell: int) -> Tensor:
    depth, height, width = (length + -length % cell for length in volume.shape)
    step = cell * max(1, SLAB_VOXELS // (depth * width * cell))
    blocks = (volume.read((range(depth), rows, range(width))) for rows in cut(height, step))
    return torch.cat([functional.avg_pool3d(block[None], cell)[0] for block in blocks], dim=1)
