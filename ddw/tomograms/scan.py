"""The one pass over a volume, shared among the ranks, that finds all that we use of it."""

import hashlib
import math
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ddw.distributed.world import World
from ddw.errors import InputError
from ddw.formats.mrc import Moments
from ddw.physics.outliers import bulk_deviation
from ddw.threads import halved_cores
from ddw.tomograms.blank import blank_voxels, count_flat_squares
from ddw.volumes.volume import SLAB_VOXELS, Volume, cut

_CELL_ANGSTROM = 35.0
_MAX_CELLS = 2**23
_SAMPLED_VOXELS = 2**21


@dataclass(frozen=True)
class Scan:
    """Blank voxels are left out of all but the digest."""

    moments: Moments
    bulk_deviation: float
    digest: str  # of the values, whatever their file's name, date or number format
    cells: Tensor  # zyx: the mean of each cell, less that of the volume, times its share
    shares: Tensor  # of each cell, that holds data
    flat_squares: int


class _Part(NamedTuple):
    moments: Moments
    samples: np.ndarray
    digests: bytes
    flat_squares: int
    sums: np.ndarray  # (2, layers, rows, columns) over each cell: of the values, and of ones

    def then(self, following: "_Part") -> "_Part":
        """With further sections of the same layers."""
        return _Part(
            self.moments + following.moments,
            np.concatenate([self.samples, following.samples]),
            self.digests + following.digests,
            self.flat_squares + following.flat_squares,
            self.sums + following.sums,
        )


def cell_edge(shape: tuple[int, ...], voxel_size: float) -> int:
    """In voxels: the edge of the cells in which even a very noisy specimen shows."""
    return max(
        round(_CELL_ANGSTROM / voxel_size), math.ceil(math.cbrt(math.prod(shape) / _MAX_CELLS))
    )


def scan(volume: Volume, cell: int, blank_value: float | None, world: World) -> Scan:
    """Every voxel is checked on the way."""
    source = volume.source
    voxels = SLAB_VOXELS * 4 if source.compressed else SLAB_VOXELS // 4
    at_once = max(1, voxels // (source.shape[1] * source.shape[2]))
    layers = cut(range(source.shape[0]), cell * max(1, at_once // cell))
    step = math.prod(source.shape) // _SAMPLED_VOXELS | 1

    def measure(sections: range) -> _Part:
        return _measured(source.read([sections]), cell, step, blank_value)

    def in_pieces(sections: range) -> _Part:
        return reduce(_Part.then, map(measure, cut(sections, at_once)))

    with halved_cores(not source.compressed) as has_two:
        parts = world.map_partitioned(layers, in_pieces, 2 * has_two)
    moments = sum((part.moments for part in parts), Moments())
    if moments.low >= moments.high:
        raise InputError(
            f"Every voxel of {source.path} is {moments.low:g}, so it is blank. "
            "Reconstruct it again."
        )
    means = [(part.sums[0] - moments.mean * part.sums[1]) / cell**3 for part in parts]
    cells = torch.from_numpy(np.concatenate(means, dtype=np.float32))
    shares = torch.cat([torch.from_numpy(part.sums[1] / cell**3).half() for part in parts])
    samples = np.concatenate([part.samples for part in parts]).astype(np.float64) - moments.mean
    digest = hashlib.sha256(b"".join([repr(source.shape).encode(), *(p.digests for p in parts)]))
    return Scan(
        moments,
        max(bulk_deviation(samples), moments.deviation / 20),
        digest.hexdigest()[:16],
        cells.permute(volume.axes.order).contiguous(),
        shares.permute(volume.axes.order),
        sum(part.flat_squares for part in parts),
    )


def _measured(block: np.ndarray, cell: int, step: int, blank_value: float | None) -> _Part:
    """Of whole layers of cells, or of a part of one."""
    digests = b"".join(hashlib.sha256(section.data).digest() for section in block)
    flat_squares = count_flat_squares(block)
    if blank_value is None:
        moments, samples = Moments.of(block), block.ravel()[::step].copy()
        counts = _summed(np.ones_like(block[:1]), cell).expand(len(block), -1, -1)
    else:
        held = np.stack([~blank_voxels(section, blank_value) for section in block])
        moments = Moments.of(block[held]) if held.any() else Moments()
        samples, counts = block[held][::step].copy(), _summed(held.astype(np.float32), cell)
        block *= held
    layers = torch.arange(len(block)) // cell
    sums = torch.zeros(2, int(layers[-1]) + 1, *counts.shape[1:], dtype=torch.float64)
    sums.index_add_(1, layers, torch.stack([_summed(block, cell), counts]).double())
    return _Part(moments, samples, digests, flat_squares, sums.numpy())


def _summed(sections: np.ndarray, cell: int) -> Tensor:
    return functional.avg_pool2d(
        torch.from_numpy(sections), cell, ceil_mode=True, divisor_override=1
    )
