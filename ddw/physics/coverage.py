"""Reading the acquisition from a tomogram's spectrum: its axes and its tilts."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ddw.physics.wedge import Wedge

MIN_EDGE = 24  # smaller blocks blur the wedge's edges by more than its limits are worth

_ANGLES = torch.arange(0.0, 180.0, 0.5)
_MAX_DEPTH = 0.2  # a wedge holds at most this share of the power per direction outside it


@dataclass(frozen=True)
class Coverage:
    """Which of an array's axes were the beam and the tilt axis, and the tilts about the latter."""

    beam_axis: int
    tilt_axis: int
    wedge: Wedge


def mean_power_spectrum(blocks: Iterable[Tensor]) -> Tensor:
    """The full, centred power spectrum of tapered blocks, each of which counts equally."""
    total = torch.tensor(0.0)
    for block in blocks:
        z, y, x = (torch.hann_window(n + 2, periodic=False)[1:-1] for n in block.shape)
        centred = block - block.mean()
        tapered = (
            centred / centred.abs().max().clamp(min=1e-37) * (z[:, None, None] * y[:, None] * x)
        )
        power = torch.fft.fftn(tapered).abs() ** 2
        total = total + power / power.mean().clamp(min=1e-30)
    return torch.fft.fftshift(total)


def find_coverage(power: Tensor) -> Coverage | None:
    """The one empty wedge of a centred power spectrum; None if there is none, or several."""
    if min(power.shape) < MIN_EDGE:
        return None
    profiles = [_angular_profiles(power, axis) for axis in range(3)]
    depths = [max(map(_depth, near_and_far)) for near_and_far in profiles]
    tilt_axis = int(np.argmin(depths))
    if not depths[tilt_axis] < min(_MAX_DEPTH, sorted(depths)[1] / 2):
        return None
    start, stop = _gap(profiles[tilt_axis][1])
    if not 10 <= stop - start <= 140:
        return None
    # Angles run from the plane's second axis towards its first; the gap lies around the beam.
    first, second = (axis for axis in range(3) if axis != tilt_axis)
    centre = (start + stop) / 2 % 180
    beam_axis = first
    if abs(centre - 90) > 45:
        beam_axis, centre = second, (90 - centre) % 180
    half = (stop - start) / 2
    if abs(centre - 90) > half:
        return None
    return Coverage(beam_axis, tilt_axis, Wedge(centre + half - 180, centre - half))


def _angular_profiles(power: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """Of the planes across `axis` that are near the origin, and of those far from it.

    Only the tilt axis of a single-axis tomogram shows a gap in both.
    """
    planes = power.movedim(axis, 0)
    near = torch.fft.fftshift(torch.fft.fftfreq(len(planes))).abs() <= 0.12
    return _angular_profile(planes[near]), _angular_profile(planes[~near])


def _angular_profile(planes: Tensor) -> Tensor:
    """Power by direction, with every plane and every radius counting alike."""
    plane = (planes / planes.mean((1, 2), keepdim=True).clamp(min=1e-30)).mean(0)
    radius = torch.linspace(0.1, 0.45, 71)[:, None]
    angle = torch.deg2rad(_ANGLES)
    points = [
        (k * n + n // 2) / (n - 1) * 2 - 1
        for k, n in zip(
            (radius * angle.cos(), radius * angle.sin()), plane.shape[::-1], strict=True
        )
    ]
    grid = torch.stack(points, dim=-1)[None]
    rings = functional.grid_sample(plane[None, None], grid, align_corners=True)[0, 0]
    # A low-pass filter leaves only rounding noise in the outer rings, which has no wedge.
    strength = rings.mean(1, keepdim=True)
    return (radius**2 * rings / (strength + 0.02 * strength.max() + 1e-30)).mean(0)


def _smoothed(profile: Tensor, degrees: float) -> Tensor:
    reach = round(degrees)
    return torch.stack([profile.roll(step) for step in range(-reach, reach + 1)]).mean(0)


def _depth(profile: Tensor) -> float:
    smooth = _smoothed(profile, 8)
    return float(smooth.min() / smooth.quantile(0.8)) if smooth.max() > 0 else math.inf


def _gap(profile: Tensor) -> tuple[float, float]:
    """The angles at which the profile, from its lowest point, is back at the last tilt's level."""
    lowest = int(_smoothed(profile, 8).argmin())
    edges = []
    for direction in (-1, 1):
        walk = profile[(lowest + direction * torch.arange(len(profile))) % len(profile)]
        floor = float(walk[:8].mean())
        rise = int((walk > floor + 0.25 * (profile.quantile(0.8) - floor)).int().argmax())
        plateau = float(walk[rise + 4 : rise + 28].mean())
        edge = int((walk > floor + 0.7 * (plateau - floor)).int().argmax())
        edges.append(float(lowest + direction * edge) / 2)
    return edges[0], edges[1]
