"""Which frequencies a tilt series measures."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from ddw.physics.fourier import frequencies
from ddw.physics.placing import constants

# In cycles a voxel. A frequency exactly on a tilt plane is measured, whatever the rounding.
_ON_THE_PLANE = 1e-6


@dataclass(frozen=True)
class Wedge:
    """The tilts that were measured, in degrees about Y: tilt_min ≤ atan(kz / kx) ≤ tilt_max."""

    tilt_min: float
    tilt_max: float

    @classmethod
    def of_width(cls, mw_angle: float) -> Self:
        """The symmetric range whose missing wedge has this full width."""
        return cls(mw_angle / 2 - 90, 90 - mw_angle / 2)

    @property
    def limits(self) -> tuple[float, float]:
        return self.tilt_min, self.tilt_max

    def mirrored(self) -> "Wedge":
        return Wedge(-self.tilt_max, -self.tilt_min)

    def mask(
        self,
        shape: Sequence[int],
        device: torch.device | None = None,
        rotation: Tensor | None = None,
    ) -> Tensor:
        return wedge_mask(constants(self.limits, device), shape, rotation)

    def __str__(self) -> str:
        return f"{self.tilt_min:+.1f}° to {self.tilt_max:+.1f}°"


def wedge_mask(tilts: Tensor, shape: Sequence[int], rotations: Tensor | None = None) -> Tensor:
    """1 at the measured coefficients of a volume's spectrum, for (..., 2) tilt limits.

    With (..., 3, 3) `rotations`, the volume is out(p) = in(R p). A coefficient at Nyquist stands
    for both signs of that frequency, and gets the mean of the two answers: the mask is Hermitian.
    """
    angles = torch.deg2rad(tilts)
    normals = torch.stack([angles.cos(), torch.zeros_like(angles), -angles.sin()], dim=-1)
    if rotations is not None:
        normals = normals @ rotations
    z, y, x = shape[-3:]
    grid = frequencies((z, y, x), tilts.device)
    axes = grid[:, :1, :1, 0], grid[:1, :, :1, 1], grid[:1, :1, :, 2]
    aliases = [torch.where(k < -0.5 + _ON_THE_PLANE, -k, k) for k in axes]
    return (_between_planes(normals, axes) + _between_planes(normals, aliases)) / 2


def _between_planes(normals: Tensor, axes: Sequence[Tensor]) -> Tensor:
    nz, ny, nx = normals[..., None, None, None].unbind(-4)
    first, last = (nz * axes[0] + ny * axes[1] + nx * axes[2]).unbind(-4)
    on_opposite_sides = (torch.minimum(first, last) <= _ON_THE_PLANE) & (
        torch.maximum(first, last) >= -_ON_THE_PLANE
    )
    return on_opposite_sides.float()


def filtered_by_plane(volume: Tensor, gain: Tensor) -> Tensor:
    """Apply a (z, 1, x // 2 + 1) gain that does not depend on ky: exact on any slab of Y."""
    size = volume.shape[-3], volume.shape[-1]
    return torch.fft.irfft2(torch.fft.rfft2(volume, dim=(-3, -1)) * gain, s=size, dim=(-3, -1))
