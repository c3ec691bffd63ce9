"""Dividing a tomogram by the root of its own power spectrum, and undoing that.

What is left no longer depends on the tomogram's units, or on how its reconstruction was filtered.
Noise grows with the distance from the tilt axis, so the spectrum is kept by that distance and along
the axis. It needs neither halves nor tilt angles.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import Self

import torch
from torch import Tensor

from ddw.physics.ctf import Remainder
from ddw.physics.fourier import frequencies, multiplicity, power_of, radii, taper

CUBE = 48  # the edge of the cubes whose spectra are measured
REACH = 16  # of the kernels, in voxels
_FLOOR = 3e-3  # of the mean power, so that a low-pass filter's empty shells are not raised
_KNEE = 0.15  # cycles a voxel, above which the whitened volume is damped, as it is mostly noise
_USUAL_SIGNAL = 0.2  # of a whitened tomogram's deviation; the network's answer is in this unit
_COLUMNS = 35
CELLS = (CUBE // 2 + 1) * _COLUMNS


@dataclass(frozen=True)
class Whitening:
    """Two centred kernels. `undo` is the same in all directions, so it serves in the wedge too."""

    kernel: Tensor
    undo: Tensor

    @classmethod
    def measured_in(cls, cubes: Iterable[Tensor], ctf: Remainder | None = None) -> Self:
        """From parts of a centred volume, of at most `CUBE`. A few with gold in them do no harm."""
        table = torch.stack([*map(power_by_cell, cubes)]).median(0).values
        return cls.of(table, ctf)

    @classmethod
    def of(cls, table: Tensor, ctf: Remainder | None = None) -> Self:
        """From a typical `power_by_cell`. `undo` completes the correction of a CTF."""
        grid = frequencies((CUBE,) * 3)
        radius, from_axis = grid.norm(dim=-1), grid[..., 0].hypot(grid[..., 2])
        power = table.flatten()[_cells()]
        power = power + _FLOOR * power.mean()
        shells = (radius * CUBE).round().long().clamp(max=CUBE // 2)
        by_shell = _means(power, shells, CUBE // 2 + 1)[shells]
        damping = (1 + (radius / _KNEE) ** 2) ** -0.5 * ((0.54 - from_axis) / 0.08).clamp(0, 1)
        kernel = _kernel(damping * power.rsqrt())
        variance = _means(power * gains(kernel, (CUBE,) * 3) ** 2, shells * 0, 1)
        undo = by_shell.sqrt() * _USUAL_SIGNAL * (ctf.coarse_gain(radius) if ctf else 1)
        return cls(kernel * variance.rsqrt(), _kernel(undo))

    def signed(self, sign: int) -> Self:
        """With −1, the network is shown the negative of a tomogram."""
        return type(self)(self.kernel * sign, self.undo * sign)

    def into_answer(self, shape: tuple[int, ...]) -> Tensor:
        """The gains that turn a truth into the answer from which `undo` makes it."""
        undo = gains(self.undo, shape)
        usual = undo.mean()
        gain = 1 / (usual * (undo / usual).clamp(min=0.02))
        gain[0, 0, 0] = 0
        return gain


def error_weights(shape: tuple[int, ...], device: torch.device) -> Tensor:
    """For an answer's spectrum: high for detail that whitening has made faint, bar the finest."""
    k = radii(shape, device)
    return (0.6 + 3 * k) / (1 + (k / 0.36) ** 6)


def gains(kernel: Tensor, shape: tuple[int, ...]) -> Tensor:
    """The real spectrum of a centred, symmetric kernel, on the grid of a volume of this shape."""
    places = torch.arange(len(kernel), device=kernel.device) - len(kernel) // 2
    for axis, length in enumerate(shape):
        count = length // 2 + 1 if axis == 2 else length
        cycles = torch.arange(count, device=kernel.device)[:, None] * places % length / length
        kernel = torch.tensordot(kernel, torch.cos(2 * torch.pi * cycles), ([0], [1]))
    return kernel


def power_by_cell(cube: Tensor) -> Tensor:
    window = taper(cube.shape)
    coefficients = torch.fft.rfftn(cube * window, (CUBE,) * 3)
    power = power_of(coefficients) / window.square().sum()
    return _means(power, _cells(), CELLS)


@cache
def _cells() -> Tensor:
    """For each coefficient of a cube, its place in the table."""
    kz, ky, kx = (frequencies((CUBE,) * 3) * CUBE).unbind(-1)
    return (ky.abs().round() * _COLUMNS + kz.hypot(kx).round()).long()


def _means(values: Tensor, cells: Tensor, count: int) -> Tensor:
    weights = multiplicity(CUBE).expand(values.shape)
    total, weight = (
        torch.bincount(cells.flatten(), one.flatten(), count) for one in (values * weights, weights)
    )
    return total / weight.clamp(min=1)


def _kernel(gain: Tensor) -> Tensor:
    spread = torch.fft.irfftn(gain, (CUBE,) * 3).roll((REACH,) * 3, (0, 1, 2))
    edge = 2 * REACH + 1
    return spread[:edge, :edge, :edge] * taper((edge,) * 3)
