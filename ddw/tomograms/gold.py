"""Finding gold beads. At real dose they hide in the noise of single voxels, but not of cells."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from ddw.physics.beads import Bead
from ddw.physics.outliers import bulk_deviation
from ddw.tomograms.cells import local_mean

MAX_BEADS = 5000

_CONTRAST = 8.0  # bulk deviations of the cells; ribosomes reach about 4
_SHARE_OF_STRONGEST = 0.35  # a bead's own streaks are fainter than this
_REACH_ANGSTROM = 140.0  # holds a bead of 20 nm, and takes out what is much larger
_FRINGE = 1.3  # a bead's radius, over that at half its height
_STRETCH = torch.tensor([1.6, 1.0, 1.0])  # of a bead by the missing wedge
_FINE = 4  # steps in a cell


def find_beads(cells: Tensor, edge: int, voxel_size: float) -> list[Bead]:
    """From the halves' mean in cells of `edge` voxels. Gold may be dark or bright."""
    reach = max(round(_REACH_ANGSTROM / voxel_size / edge), 2)
    detail = cells - local_mean(cells, reach)
    level = _CONTRAST * bulk_deviation(detail[cells != 0].numpy())
    detail *= 1 if detail.max() > -detail.min() else -1
    candidates = (detail > max(level, _SHARE_OF_STRONGEST * float(detail.max()))).nonzero()
    strongest = detail[candidates.unbind(1)].argsort(descending=True, stable=True)
    padded, beads = functional.pad(detail, (reach,) * 6), list[Bead]()
    taken, near = torch.zeros_like(padded, dtype=torch.bool), slice(reach // 2, -(reach // 2))
    steps = torch.cartesian_prod(*[torch.arange(-reach, reach + 1)] * 3)
    for z, y, x in candidates[strongest].tolist():
        box = tuple(slice(at, at + 2 * reach + 1) for at in (z, y, x))
        around = padded[box]
        if taken[box][reach, reach, reach] or 2 * detail[z, y, x] < around[near, near, near].max():
            continue
        offset, radius = _centre_and_radius(around)
        covered = _FRINGE * radius + 0.5
        if (offset / _STRETCH).norm() >= covered:  # the middle of beads that touch
            offset *= 0
        taken[box] |= ((steps - offset) / _STRETCH).norm(dim=1).view(around.shape) < covered
        centre = (torch.tensor([z, y, x]) + offset + 0.5) * edge - 0.5
        first, second, third = (round(value, 2) for value in centre.tolist())
        beads.append(Bead(first, second, third, round(_FRINGE * radius * edge, 2)))
        if len(beads) == MAX_BEADS:
            break
    return beads


def _centre_and_radius(around: Tensor) -> tuple[Tensor, float]:
    """In cells, from the middle. The wedge stretches a bead along z, so its width is that in XY."""
    fine = functional.interpolate(around[None, None], scale_factor=_FINE, mode="trilinear")[0, 0]
    middle = len(fine) // 2
    high = fine > fine[middle, middle, middle] / 2
    body = torch.zeros_like(fine)
    body[middle, middle, middle] = 1
    for _ in range(middle):  # only what is joined to the middle: beads often lie side by side
        body = (local_mean(body, 1) > 0) * high.float()
    if not body.any():
        return torch.zeros(3), 0.5
    offset = (body.nonzero().float().mean(0) + 0.5 - middle) / _FINE
    return offset, math.sqrt(float(body.sum((1, 2)).max()) / math.pi) / _FINE
