"""Telling halves that are split by tilt from those that are split by frame."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ddw.physics.fourier import VOLUME_AXES, frequencies
from ddw.physics.placing import constants
from ddw.physics.wedge import Wedge

_BAND = 0.2, 0.5  # cycles a voxel from the tilt axis, where neighbouring tilts lie apart
_CLEAR = 8.0  # standard errors
_LEAST_CORRELATION = 0.1


def split_by_tilt(blocks: Sequence[Tensor], wedge: Wedge) -> bool:
    """Of (2, z, y, x) blocks of one shape. Each half is then strong on its own tilts' planes.

    That pattern is the same all along the tilt axis, which chance differences are not.
    """
    shape, device = tuple(blocks[0].shape[1:]), blocks[0].device
    k, edges = frequencies(shape, device), constants(shape, device)
    z, y, x = ((k @ constants(wedge.frame, device) * edges).round() % edges).long().unbind(-1)
    powers = (torch.fft.fftn(block, dim=VOLUME_AXES).abs().square() for block in blocks)
    power = sum(powers, torch.zeros((), device=device))[:, z, y, x]  # as if the wedge were upright
    distance, low = torch.hypot(k[:, 0, :, 0], k[:, 0, :, 2]), k[0, :, 0, 1].abs() < 0.15
    within = (distance > _BAND[0]) & (distance < _BAND[1])
    first, second = torch.stack([power[:, :, rows].sum(2) for rows in (low, ~low)], 1)[..., within]
    # The difference is not divided by the sum, or the empty wedge would count as much as the rest.
    correlation = float(torch.corrcoef(first.sqrt() - second.sqrt())[0, 1].nan_to_num())
    return correlation > max(_LEAST_CORRELATION, _CLEAR / max(int(within.sum()), 1) ** 0.5)
