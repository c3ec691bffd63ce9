"""Which frequencies a tilt series measures. Every mask, loss, filter and report asks `Wedge`."""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ddw.physics.fourier import filtered_in_slabs, frequencies
from ddw.physics.placing import constants

Span = tuple[float, float]  # of tilts, in degrees
Mirror = tuple[int, ...]  # the axes that it reverses, of z, y and x

SAME_DEGREES = 2.0  # less than a tilt step
LEAST_GAP = 7.5  # degrees between two tilts; over less, their slices of the spectrum nearly meet
LEAST_TURN = 3.0  # degrees; a smaller turn is not worth the mirrors that a fit would lose by it

# In cycles a voxel. A frequency exactly on a tilt plane is measured, whatever the rounding.
_ON_THE_PLANE = 1e-6
_CONTEXT_ROWS = 16


@dataclass(frozen=True)
class Wedge:
    """What was measured, with angles in degrees.

    An upright wedge holds tilt_min ≤ atan(kz / kx) ≤ tilt_max, less its `gaps`. Levelling turns
    it: `about_x` lifts the tilt axis from Y towards Z, and `about_z` then turns it towards X.
    Levelling about Y only moves the tilts.
    """

    tilt_min: float
    tilt_max: float
    gaps: tuple[Span, ...] = ()
    about_x: float = 0.0
    about_z: float = 0.0
    second_series: Span | None = None  # of a dual-axis tomogram: atan(kz / ky), about X
    tilts: tuple[float, ...] = field(default=(), compare=False)  # sorted, if they are known

    @classmethod
    def of_width(cls, mw_angle: float) -> Self:
        """The symmetric range whose missing wedge has this full width."""
        return cls(mw_angle / 2 - 90, 90 - mw_angle / 2)

    @classmethod
    def of_tilts(cls, tilts: Iterable[float]) -> Self:
        """A gap is where two or more tilts in a row are missing. It begins half a step in."""
        listed = sorted(set(tilts))
        step = statistics.median([b - a for a, b in pairwise(listed)] or [0])
        gaps = tuple(
            (round(a + step / 2, 2), round(b - step / 2, 2))
            for a, b in pairwise(listed)
            if b - a > max(2.5 * step, LEAST_GAP)
        )
        return cls(listed[0], listed[-1], gaps, tilts=tuple(listed) if listed[2:] else ())

    @property
    def limits(self) -> Span:
        return self.tilt_min, self.tilt_max

    @property
    def sectors(self) -> list[Span]:
        """The runs of measured tilts."""
        edges = [self.tilt_min, *(edge for gap in self.gaps for edge in gap), self.tilt_max]
        return list(zip(edges[::2], edges[1::2], strict=True))

    @property
    def upright(self) -> bool:
        """Whether Y is the one tilt axis, so that each XZ plane was measured by itself."""
        return not (self.about_x or self.about_z or self.second_series)

    @property
    def frame(self) -> np.ndarray:
        """Its rows are zyx directions: the beam at tilt 0, the tilt axis, and across both."""
        (cx, sx), (cz, sz) = (
            (math.cos(angle), math.sin(angle)) for angle in np.radians([self.about_x, self.about_z])
        )
        return np.array([[cx, -sx * cz, -sx * sz], [sx, cx * cz, cx * sz], [0, -sz, cz]])

    @property
    def mirrors(self) -> list[Mirror]:
        """These and their combinations leave the wedge as it is."""
        return shared_mirrors([self])

    def mirrored(self, axis: int = 0) -> "Wedge":
        """Of the volume that is reversed along z, y or x."""
        second = self.second_series
        return replace(
            self if axis == 1 else self.with_opposite_tilts(),
            about_x=self.about_x if axis == 2 else -self.about_x,
            about_z=self.about_z if axis == 0 else -self.about_z,
            second_series=second if axis == 2 or not second else (-second[1], -second[0]),
        )

    def with_opposite_tilts(self) -> "Wedge":
        return replace(
            self,
            tilt_min=-self.tilt_max,
            tilt_max=-self.tilt_min,
            gaps=tuple((-high, -low) for low, high in reversed(self.gaps)),
            tilts=tuple(-tilt for tilt in reversed(self.tilts)),
        )

    def with_limits(self, low: float, high: float) -> "Wedge":
        if (low, high) == self.limits:
            return self
        gaps = tuple(gap for gap in self.gaps if low < gap[0] and gap[1] < high)
        return replace(self, tilt_min=low, tilt_max=high, gaps=gaps, tilts=())

    def inset(self, degrees: float) -> "Wedge":
        """With every edge moved into the measured region, by at most a quarter of its sector."""

        def narrowed(span: Span) -> Span:
            by = min(degrees, (span[1] - span[0]) / 4)
            return max(span[0] + by, -89.9), min(span[1] - by, 89.9)

        sectors = [narrowed(sector) for sector in self.sectors]
        return replace(
            self,
            tilt_min=sectors[0][0],
            tilt_max=sectors[-1][1],
            gaps=tuple((below[1], above[0]) for below, above in pairwise(sectors)),
            second_series=self.second_series and narrowed(self.second_series),
        )

    def distance(self, other: "Wedge") -> float:
        """The most by which an edge or the tilt axis differs. A gap that one lacks counts whole."""
        pairs = [
            *zip(self.limits, other.limits, strict=True),
            *zip(self.second_series or (0, 0), other.second_series or (0, 0), strict=True),
            (self.about_x, other.about_x),
            (self.about_z, other.about_z),
        ]
        if len(self.gaps) == len(other.gaps):
            pairs += zip(sum(self.gaps, ()), sum(other.gaps, ()), strict=True)
        else:
            pairs += self.gaps + other.gaps
        return max(abs(a - b) for a, b in pairs)

    def mask(
        self,
        shape: Sequence[int],
        device: torch.device | None = None,
        rotation: Tensor | None = None,
    ) -> Tensor:
        """1 at the measured coefficients of a volume's spectrum.

        With a (3, 3) `rotation`, the volume is out(p) = in(R p). A coefficient at Nyquist stands
        for both signs of that frequency, and gets the mean of the two answers.
        """
        beam, axis, across = self.frame
        series = [(sector, across) for sector in self.sectors]
        series += [(self.second_series, axis)] if self.second_series else []
        planes = [
            [math.cos(tilt) * beam - math.sin(tilt) * side for tilt in np.radians(span)]
            for span, side in series
        ]
        normals = constants(planes, device if rotation is None else rotation.device)
        if rotation is not None:
            normals = normals @ rotation
        grid = frequencies(tuple(shape[-3:]), normals.device)
        axes = grid[:, :1, :1, 0], grid[:1, :, :1, 1], grid[:1, :1, :, 2]
        aliases = [torch.where(k < -0.5 + _ON_THE_PLANE, -k, k) for k in axes]
        return (_between_planes(normals, axes) + _between_planes(normals, aliases)) / 2

    def axis_distance(self, shape: Sequence[int], device: torch.device | None = None) -> Tensor:
        """Of each frequency of a spectrum from the tilt axis, in cycles a voxel."""
        k = frequencies(tuple(shape[-3:]), device)
        return (k @ constants(self.frame[::2].T, device)).norm(dim=-1)

    @property
    def context_rows(self) -> int:
        """Of y on each side, which a row of `measured_part` depends on."""
        return 0 if self.upright else _CONTEXT_ROWS

    def measured_part(self, volume: Tensor) -> Tensor:
        """Of (..., z, y, x) volumes of mean zero. Exact on a slab of Y with its `context_rows`."""
        depth, _, width = volume.shape[-3:]
        gain = self.mask((depth, 4 * self.context_rows + 1, width), volume.device)
        return filtered_in_slabs(volume, gain)

    def __str__(self) -> str:
        def text(span: Span) -> str:
            return f"{span[0]:+.1f}° to {span[1]:+.1f}°"

        turns = (("X", self.about_x), ("Z", self.about_z))
        parts = [text(self.limits), *(f"without {text(gap)}" for gap in self.gaps)]
        parts += [f"turned by {degrees:+.1f}° about {axis}" for axis, degrees in turns if degrees]
        parts += [f"and {text(self.second_series)} about X"] if self.second_series else []
        return ", ".join(parts)


def shared_mirrors(wedges: Sequence[Wedge]) -> list[Mirror]:
    """These and their combinations leave each wedge as it is. Reversing all axes always does."""
    kept = [
        axis
        for axis in range(3)
        if all(wedge.distance(wedge.mirrored(axis)) <= SAME_DEGREES for wedge in wedges)
    ]
    if len(kept) > 1:
        return [(0,), (1,), (2,)]
    return [*((axis,) for axis in kept), tuple(axis for axis in range(3) if axis not in kept)]


def typical_wedge(wedges: Sequence[Wedge]) -> Wedge:
    """The one that is nearest to all the others."""
    return min(wedges, key=lambda wedge: sum(map(wedge.distance, wedges)))


def _between_planes(normals: Tensor, axes: Sequence[Tensor]) -> Tensor:
    """1 between either plane of any of the (sectors, 2, 3) pairs and the other."""
    nz, ny, nx = normals[..., None, None, None].unbind(-4)
    first, last = (nz * axes[0] + ny * axes[1] + nx * axes[2]).unbind(-4)
    on_opposite_sides = (torch.minimum(first, last) <= _ON_THE_PLANE) & (
        torch.maximum(first, last) >= -_ON_THE_PLANE
    )
    return on_opposite_sides.any(0).float()
