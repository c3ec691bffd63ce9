"""Parallel projection about the Y axis, and weighted back-projection."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def detector_width(depth: int, width: int) -> int:
    """Wide enough to see every voxel at every tilt, and centred on the volume's columns."""
    return width + 2 * (math.ceil((math.hypot(depth, width) - width) / 2) + 3)


def _footprint(depth: int, width: int, detector: int, tilt: float) -> tuple[Tensor, Tensor]:
    """For each voxel of a ZX plane: the pixel to its left, and the weight of the next pixel."""
    z = torch.arange(depth, dtype=torch.float64)[:, None] - (depth - 1) / 2
    x = torch.arange(width, dtype=torch.float64) - (width - 1) / 2
    angle = math.radians(tilt)
    position = (x * math.cos(angle) + z * math.sin(angle)).flatten() + (detector - 1) / 2
    return position.floor().long(), position.frac().float()[:, None]


def project(volume: Tensor, tilts: Sequence[float], detector: int) -> Tensor:
    """(tilt, y, detector) images of a (z, y, x) volume."""
    depth, height, width = volume.shape
    columns = volume.permute(0, 2, 1).reshape(-1, height)
    images = volume.new_zeros(len(tilts), detector, height)
    for image, tilt in zip(images, tilts, strict=True):
        left, weight = _footprint(depth, width, detector, tilt)
        image.index_add_(0, left, columns * (1 - weight)).index_add_(0, left + 1, columns * weight)
    return images.transpose(1, 2)


def back_project(images: Tensor, tilts: Sequence[float], depth: int, width: int) -> Tensor:
    """The adjoint of `project`."""
    _, height, detector = images.shape
    columns = images.new_zeros(depth * width, height)
    for image, tilt in zip(images.transpose(1, 2).contiguous(), tilts, strict=True):
        left, weight = _footprint(depth, width, detector, tilt)
        columns += torch.lerp(image[left], image[left + 1], weight)
    return columns.reshape(depth, width, height).permute(0, 2, 1)


def reconstruct(images: Tensor, tilts: Sequence[float], depth: int, width: int) -> Tensor:
    """Ramp-filtered back-projection, in the units of the volume that was projected."""
    detector = images.shape[-1]
    step = math.radians(max(tilts) - min(tilts)) / (len(tilts) - 1)
    ramp = torch.fft.rfftfreq(2 * detector) * step
    sharpened = torch.fft.irfft(torch.fft.rfft(images, 2 * detector) * ramp)[..., :detector]
    return back_project(sharpened, tilts, depth, width)
