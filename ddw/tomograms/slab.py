"""The flat slab in which the halves vary together: its thickness, its slope and its signal."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ddw.physics.outliers import bulk_deviation
from ddw.tomograms.cells import local_mean, quantile

_DETAIL_ANGSTROM = 70.0  # on each side; what varies more slowly is smeared far along the beam
_CLIP = 3.0  # deviations
_DENSEST = 3.0  # times the specimen's densest parts: gold, and ice on its surface
_COLUMNS = 16  # along Y and along X
_STEEPEST = 33  # degrees
_SEARCHES = ((1, 30.0), (0, 20.0), (1, 3.0), (0, 3.0))  # along X or Y, and degrees to each side
_LEAST_SHARE = 0.05  # of the volume, in the slab and around it
_CLEAR = 20.0  # standard errors; in pure noise, the best of all slabs reaches about 10

_WEAK = 1 / 3  # of the signal of a collection's good tomograms
_THICK, _THICK_NM = 1.5, 200  # times the collection's median, and at least


class Slab(NamedTuple):
    """Without a clear top and bottom, the thickness and the slope are None."""

    thickness_nm: int | None = None  # across the slab
    slope_degrees: int | None = None  # between the beam and the slab's normal
    snr: float | None = None  # of a half in the slab, less what the halves share around it


def find_slab(halves: Sequence[Tensor], cell_angstrom: float) -> Slab:
    """From volumes in cells, in which blank cells are 0. One alone cannot tell signal from noise.

    Halves of a misaligned tilt series share their streaks, but at every depth alike.
    """
    held = functional.pad(halves[0][1:-1, 1:-1, 1:-1] != 0, [1] * 6)  # filters are noisy at faces
    if len(halves) < 2 or min(halves[0].shape) < 3 or not held.any():
        return Slab()
    first, second = (_detail(half, held, cell_angstrom) for half in halves)
    local = local_mean(products := first * second, 1)
    dense = local > _DENSEST * quantile(local[held].abs(), 0.95)
    held &= local_mean(dense.float(), 2) == 0
    grid = len(held), min(held.shape[1], _COLUMNS), min(held.shape[2], _COLUMNS)
    sums, counts = functional.adaptive_avg_pool3d(torch.stack([products * held, held]), grid)
    sizes = zip(grid, held.shape, strict=True)
    z, y, x = torch.meshgrid(
        *(torch.arange(n) * (length / n) for n, length in sizes), indexing="ij"
    )

    def fitted(degrees: Tensor) -> tuple[float, int, float]:
        along_y, along_x = degrees.deg2rad().tan()
        heights = z - along_y * y - along_x * x
        layers = (heights - heights.min()).round().long().flatten()
        return _best_run(*(layers.bincount(one.flatten().double()) for one in (sums, counts)))

    degrees = torch.zeros(2)
    for axis, reach in _SEARCHES:
        tried = degrees + torch.linspace(-reach, reach, 21)[:, None] * torch.eye(2)[axis]
        degrees = max(tried, key=fitted)
    evidence, layers, excess = fitted(degrees)
    noise = float((first - second)[held].square().mean()) / 2
    snr = round(excess / noise, 3) if noise > 0 else None
    error = math.sqrt(sums.diff(dim=1).square().mean() / 2)
    slope = math.degrees(math.atan(degrees.deg2rad().tan().norm()))
    if not (evidence > _CLEAR * error and slope < _STEEPEST):
        return Slab(snr=snr)
    return Slab(
        round(layers * cell_angstrom / 10 * math.cos(math.radians(slope))), round(slope), snr
    )


def flaws(slabs: Sequence[Slab]) -> list[str]:
    """What makes each of a collection clearly worse than its good tomograms; empty if nothing."""
    clear = [one for one in slabs if one.thickness_nm]
    usual_snr = np.quantile([one.snr for one in clear or slabs if one.snr] or [0], 0.75)
    usual_nm = np.median([one.thickness_nm or 0 for one in clear] or [0])

    def flaw(slab: Slab) -> str:
        if (slab.thickness_nm or 0) > max(_THICK * usual_nm, _THICK_NM):
            return f"Very thick: the others have about {usual_nm:.0f} nm."
        if slab.snr is not None and slab.snr < _WEAK * usual_snr:
            return (
                f"Weak signal: {slab.snr / usual_snr:.0%} of that of the good tomograms. The dose "
                "may be low, the alignment poor, or the field empty."
            )
        return ""

    return list(map(flaw, slabs))


def _detail(cells: Tensor, held: Tensor, cell_angstrom: float) -> Tensor:
    detail = cells - local_mean(cells, max(round(_DETAIL_ANGSTROM / cell_angstrom), 1), (1,))
    # Near the tilt axis the noise is lowest, and halves that are split by tilt agree.
    detail = local_mean(detail, 1, (0, 2))
    limit = max(_CLIP * bulk_deviation(detail[held].numpy()), 1e-37)
    return (detail / limit).clamp(-1, 1) * held


def _best_run(sums: Tensor, counts: Tensor) -> tuple[float, int, float]:
    """The layers whose mean is most clearly above the rest: how clearly, how many, by how much."""
    totals = (functional.pad(one.cumsum(0), (1, 0)) for one in (sums, counts))
    inside, count = (total - total[:, None] for total in totals)
    others = counts.sum() - count
    valid = count.minimum(others) > _LEAST_SHARE * counts.sum()
    excess = (inside / count - (sums.sum() - inside) / others).where(valid, 0)
    evidence = excess * (count * others / counts.sum()).sqrt().where(valid, 0)
    start, stop = divmod(int(evidence.argmax()), len(evidence))
    return float(evidence[start, stop]), stop - start, float(excess[start, stop])
