"""Reading the acquisition from a tomogram's spectrum: its axes and its wedge.

Weights and filters can leave the outer tilts a hundred times weaker than the first, but they do so
gradually. So an edge of the wedge is sought as a sudden fall, and is placed by the level of the
tilts beside it. Each band of frequencies is judged against itself, so that no filter counts.
"""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ddw.physics.fourier import power_of, radii
from ddw.physics.wedge import LEAST_TURN, Span, Wedge
from ddw.threads import two_at_once

MIN_EDGE = 24  # smaller blocks blur the wedge's edges by more than its limits are worth

_RADII = 0.08, 0.44  # cycles a voxel from the tilt axis
_RINGS, _LEVELS = 6, 4  # of bands: around the tilt axis, and along it
# Of the mean power, and of a band's. What lies below is leakage and rounding, and all counts alike.
_DEAD, _FLOOR = 5e-4, 3e-3
_FAINT = 0.03  # of the mean power: such bands show more of a filter's shape than of the tilt axis
_ABOVE_ALIASES = 4.0  # a ring with less than so many times their power shows no tilts
_MAX_DEPTH = 0.25  # a wedge or a gap holds at most this share of the power beside it
_EDGE_LEVEL = 0.75  # of the power inside an edge, at the last tilt
_WEDGE_WIDTHS = 10, 140  # degrees
GAP_WIDTHS, _MOST_GAPS = (8, 40), 3  # with more gaps, the tilts are merely far apart


@dataclass(frozen=True)
class Coverage:
    """Which of an array's axes are nearest to the beam and the tilt axis, and its wedge."""

    beam_axis: int
    tilt_axis: int
    wedge: Wedge

    @property
    def order(self) -> list[int]:
        return [self.beam_axis, self.tilt_axis, 3 - self.beam_axis - self.tilt_axis]

    @property
    def direction(self) -> Tensor:
        """Of the tilt axis, along the array's axes."""
        return torch.from_numpy(self.wedge.frame[1][np.argsort(self.order)]).float()


def mean_power_spectrum(blocks: Iterable[Tensor]) -> Tensor:
    """The full, centred power spectrum of tapered blocks, each of which counts equally."""

    def power_in(block: Tensor) -> Tensor:
        z, y, x = (torch.hann_window(n + 2, periodic=False)[1:-1] for n in block.shape)
        centred = block - block.mean()
        centred /= centred.abs().max().clamp(min=1e-37)
        power = power_of(torch.fft.fftn(centred.mul_(z[:, None, None] * y[:, None]).mul_(x)))
        return power.div_(power.mean().clamp(min=1e-30))

    return torch.fft.fftshift(sum(two_at_once(blocks, power_in), torch.zeros(())))


def find_coverage(power: Tensor) -> Coverage | None:
    """From a `mean_power_spectrum`. None if it shows no wedge and no pyramid."""
    if min(power.shape) < MIN_EDGE:
        return None
    found = [one for one in (_one_axis(power), _two_axes(power)) if one]
    return min(found, key=lambda one: _misfit(power, one), default=None)


def _misfit(power: Tensor, coverage: Coverage) -> float:
    """The likelihood's negative logarithm, if each shell has one power inside and one outside."""
    upright = torch.fft.ifftshift(power.permute(coverage.order))
    shape, half = upright.shape, upright[..., : upright.shape[2] // 2 + 1].flatten()
    classes = ((radii(shape) * 40).long() * 2 + coverage.wedge.mask(shape).long()).flatten()
    counts = torch.bincount(classes)
    means = torch.bincount(classes, half + _DEAD) / counts.clamp(min=1)
    return float(torch.xlogy(counts, means).sum())


def _one_axis(power: Tensor) -> Coverage | None:
    axis = _tilt_axis(power)
    tilt = int(np.abs(axis).argmax())
    for beam in sorted({0, 1, 2} - {tilt}):
        order = [beam, tilt, 3 - beam - tilt]
        z, y, x = axis[order] * np.sign(axis[tilt])
        turns = (round(math.degrees(angle), 1) for angle in (math.asin(z), math.atan2(x, y)))
        about_x, about_z = (turn if abs(turn) > LEAST_TURN else 0.0 for turn in turns)
        turned = Wedge(-90, 90, about_x=about_x, about_z=about_z)
        bands = _bands(power.permute(order), turned.frame, 0.4)
        if limits := _limits(bands):
            wedge = replace(turned.with_limits(*limits), gaps=_gaps(bands, limits))
            return Coverage(beam, tilt, wedge)
    return None


def _two_axes(power: Tensor) -> Coverage | None:
    """In the plane across either tilt axis, a missing pyramid looks like that axis's wedge."""
    for beam in range(3):
        tilt, across = sorted({0, 1, 2} - {beam})
        views = power.permute(beam, tilt, across), power.permute(beam, across, tilt)
        first, second = (_limits(_bands(view, np.eye(3), 0.05)) for view in views)
        # From the side, one wedge shows tilts of up to about 25°.
        if first and second and min(first[1] - first[0], second[1] - second[0]) > 70:
            return Coverage(beam, tilt, Wedge(*first, second_series=second))
    return None


def _tilt_axis(power: Tensor) -> np.ndarray:
    """The direction along which the spectrum's pattern stays the same."""

    def frame(nearest: int, turns: Iterable[float]) -> np.ndarray:
        about_x, about_z = turns
        return np.roll(Wedge(0, 0, (), about_x, about_z).frame, nearest - 1, axis=1)

    def contrast(choice: tuple[int, tuple[float, ...]], fine: bool = False) -> float:
        """The wedge's depth leads towards the axis, and the sharpness of its edges places it."""
        rings = _sampled(power, frame(*choice), 0.35, (24, 12, 90) if fine else (16, 8, 60))
        rings += (_FLOOR if fine else _FAINT) * rings.mean() + 1e-30
        pattern = (rings / rings.mean(2, keepdim=True)).clamp(max=2).mean(0)
        height = (pattern / pattern.mean(1, keepdim=True) + 0.05).log()
        return float((height - height.roll(4, 1)).square().mean() if fine else -height.mean())

    coarse = itertools.product(range(3), itertools.product((-24.0, 0.0, 24.0), repeat=2))
    nearest, turns = max(coarse, key=contrast)
    for step in (12, 6, 3, 1.5, 0.75):
        around = itertools.product(*((turn - step, turn, turn + step) for turn in turns))
        turns = max(around, key=lambda turns: contrast((nearest, turns), fine=step <= 3))
    axis: np.ndarray = frame(nearest, turns)[1]
    return axis


def _sampled(power: Tensor, frame: np.ndarray, height: float, counts: tuple[int, ...]) -> Tensor:
    """(heights, radii, angles) in a cylinder about the frame's axis. The angles are 0° to 180°."""
    beam, axis, across = torch.from_numpy(frame).float()
    heights = torch.linspace(-height, height, counts[0])[:, None, None, None]
    rings = torch.linspace(*_RADII, counts[1])[:, None, None]
    angles = torch.arange(counts[2])[:, None] * (math.pi / counts[2])
    k = heights * axis + rings * (angles.sin() * beam + angles.cos() * across)
    size = torch.tensor(power.shape)
    grid = ((k * size + size // 2) / (size - 1) * 2 - 1).flip(-1)
    values = functional.grid_sample(power[None, None], grid[None], "bilinear", "border", True)
    return values[0, 0]


def _bands(power: Tensor, frame: np.ndarray, height: float) -> Tensor:
    """(levels, rings, 180): the power at each degree of tilt, with a mean of 1 in each band."""
    rings = _sampled(power, frame, height, (2 * _LEVELS * math.ceil(15 * height), _RINGS * 5, 180))
    # Linear back-projection leaves copies of coarse detail at other angles, such as 40° at 55°.
    # Past the cut-off of a low-pass filter, they are all that there is.
    means, radius = rings.mean(2, keepdim=True), torch.linspace(*_RADII, _RINGS * 5)[:, None]
    aliases = (means * (radius / (1 - radius)) ** 4).mean(1, keepdim=True)
    rings = rings.where(means > _ABOVE_ALIASES * aliases, means) + _DEAD * rings.mean() + 1e-30
    rings /= rings.mean(2, keepdim=True)
    below, above = rings.chunk(2)
    return (below.flip(0) + above).view(_LEVELS, -1, _RINGS, 5, 180).mean((1, 3)) / 2


def _limits(bands: Tensor) -> Span | None:
    """Of the tilts, if there is a wedge about the beam."""
    evenness = bands.square().mean(-1, keepdim=True) ** -3  # dose weights spare the coarse bands
    profile = ((bands + _FLOOR).log() * evenness).sum((0, 1))
    centre = int(_smoothed(profile, 8).argmin())
    if abs(centre - 90) > 45:
        return None
    floor = _smoothed(bands, 3)[..., centre, None]
    outward = ((centre + way * torch.arange(121)) % 180 for way in (1, -1))
    above, below = (_edge(bands[..., tilts], profile[tilts[:96]], floor) for tilts in outward)
    if above is None or below is None or not _WEDGE_WIDTHS[0] <= above + below <= _WEDGE_WIDTHS[1]:
        return None
    low, high = round(2 * (centre + above - 180)) / 2, round(2 * (centre - below)) / 2
    return (low, high) if -90 < low < 0 < high < 90 else None


def _edge(walk: Tensor, height: Tensor, floor: Tensor) -> float | None:
    """How many degrees the last tilt lies from the start of bands that begin in the wedge."""
    rise = height[6:] - height[:-6]
    # The first steep rise: that after a gap may be steeper.
    start = int((rise > 0.5 * rise.max()).int().argmax())
    edge = float(start + int(rise[start : start + 8].argmax()) + 3)
    for _ in range(3):
        inner = walk[..., round(edge) + 2 :][..., :18].unflatten(-1, (3, 6)).mean(-1)
        near, middle, far = inner.split(1, -1)
        level = near * (middle / far).clamp(0.5, 1) ** 0.7  # as the tilts fade towards the edge
        clear = (1 - floor / level).clamp(min=0) ** 4
        weights = _sharpness() * clear * level.clamp(max=1)
        if not (floor / level).flatten().quantile(0.1) < _MAX_DEPTH:
            return None
        shares = ((walk - floor) / (level - floor).clamp(min=1e-9) * weights).sum((0, 1))
        edge = min(_crossing(shares / weights.sum(), _EDGE_LEVEL), 100)
    return edge


def _gaps(bands: Tensor, limits: Span) -> tuple[Span, ...]:
    """Where the power is far below that on both sides."""
    tilts, reach = torch.arange(math.ceil(limits[0]), math.floor(limits[1]) + 1), GAP_WIDTHS[1]
    inside, smooth = bands[..., tilts % 180], _smoothed(bands, 4)[..., tilts % 180]
    highest = functional.max_pool1d(functional.pad(smooth, (reach, reach)), reach + 1, 1)
    level = torch.minimum(highest[..., :-reach], highest[..., reach:])
    clear = (1 - _smoothed(bands, 3).amin(-1, keepdim=True) / level).clamp(min=1e-3) ** 4
    weights = _sharpness() * clear * level.clamp(max=1)
    shares = ((inside / level * weights).sum((0, 1)) / weights.sum((0, 1))).tolist()
    gaps, by_tilt = [], zip(shares, tilts.tolist(), strict=True)
    for low, run in itertools.groupby(by_tilt, lambda pair: pair[0] < 0.5):
        held, angles = zip(*run, strict=True)
        if low and len(held) >= GAP_WIDTHS[0] and np.median(held) < _MAX_DEPTH:
            gaps.append((angles[0] - 0.5, angles[-1] + 0.5))
    inner = tuple(gap for gap in gaps if limits[0] < gap[0] and gap[1] < limits[1])
    return inner if len(inner) <= _MOST_GAPS else ()


def _sharpness() -> Tensor:
    """The weight of each ring: far from the axis, a degree spans more of the spectrum."""
    return torch.linspace(*_RADII, _RINGS)[:, None] ** 2


def _crossing(values: Tensor, level: float) -> float:
    """Where they first rise through `level`."""
    after = max(int((values > level).int().argmax()), 1)
    low, high = values[after - 1 : after + 1].tolist()
    return after - min(max((high - level) / max(high - low, 1e-9), 0), 1)


def _smoothed(profiles: Tensor, degrees: int) -> Tensor:
    return torch.stack([profiles.roll(step, -1) for step in range(-degrees, degrees + 1)]).mean(0)
