"""Whether a tilt series looks aligned, from how each image agrees with the one before it."""

import math
from collections.abc import Iterable, Sequence
from itertools import pairwise
from statistics import median

import torch
from torch import Tensor
from torch.nn import functional

from ddw.physics.fourier import peak_shift
from ddw.physics.outliers import median_deviation

_MOST_PIXELS = 768  # along an edge, after binning
_LEAST_PIXELS = 24
_BLUR = 0.15  # cycles a pixel
_CLEAR = 6.0  # standard errors; an image has many shifts to choose from
_SLACK = 2.0  # pixels
_SHIFTED_SHARE = 0.25  # of the pairs that match clearly
_SECTORS = 12
_BAND = 0.04, 0.25  # cycles a pixel


def misalignment(images: Iterable[Tensor], tilts: Sequence[float], thickness: int) -> str | None:
    """What speaks against the alignment, if anything does. `images` are in order of `tilts`."""
    shifts, agreement = [], torch.zeros(2, _SECTORS)
    for ((first, _), tilt), ((second, binning), next_tilt) in pairwise(
        zip(map(_binned, images), tilts, strict=True)
    ):
        if min(first.shape) < _LEAST_PIXELS:
            return None
        agreement += _by_direction(_cross(first, second))
        stretch = math.cos(math.radians(next_tilt)) / math.cos(math.radians(tilt))
        if shift := _shift(_cross(first, _sampled_along_x(second, stretch))):
            # What lies above or below the middle of the volume moves across the tilt axis.
            turn = abs(math.tan(math.radians(tilt)) - math.tan(math.radians(next_tilt)))
            across = max(abs(shift[1]) - thickness / 2 * turn / binning, 0)
            shifts.append(math.hypot(shift[0], across))
    large = [one for one in shifts if one > _SLACK]
    if len(large) > max(_SHIFTED_SHARE * len(shifts), 2):
        return f"neighbouring images are shifted by about {median(large) * binning:.0f} pixels"
    if angle := _other_axis(*agreement):
        return f"its tilt axis seems to lie about {angle:.0f}° from Y"
    sums, counts = agreement.sum(1)
    if not (len(shifts) > len(tilts) / 2 or sums > _CLEAR / 2 * counts.sqrt()):
        return "neighbouring images have nothing in common"
    return None


def _binned(image: Tensor) -> tuple[Tensor, int]:
    binning = min(math.ceil(max(image.shape) / _MOST_PIXELS), *image.shape)
    return functional.avg_pool2d((image - image.mean())[None], binning)[0], binning


def _sampled_along_x(image: Tensor, spacing: float) -> Tensor:
    matrix = torch.tensor([[[spacing, 0.0, 0.0], [0.0, 1.0, 0.0]]])
    grid = functional.affine_grid(matrix, [1, 1, *image.shape], align_corners=False)
    return functional.grid_sample(image[None, None], grid, align_corners=False)[0, 0]


def _cross(first: Tensor, second: Tensor) -> Tensor:
    """The phase difference at each frequency, as a complex number of length 1."""
    y, x = ((4 * torch.hann_window(n, periodic=False)).clamp(max=1) for n in first.shape)
    spectra = torch.sgn(torch.fft.fft2(torch.stack([first, second]) * (y[:, None] * x)))
    return spectra[0].conj() * spectra[1]


def _frequencies(shape: Sequence[int]) -> tuple[Tensor, Tensor]:
    return torch.fft.fftfreq(shape[0])[:, None], torch.fft.fftfreq(shape[1])


def _shift(cross: Tensor) -> tuple[int, ...] | None:
    """Along y and x. None if no shift matches clearly."""
    blur = torch.exp(-((torch.hypot(*_frequencies(cross.shape)) / _BLUR) ** 2))
    overlap = torch.fft.ifft2(cross * blur).real
    return peak_shift(overlap) if overlap.max() > _CLEAR * median_deviation(overlap) else None


def _by_direction(cross: Tensor) -> Tensor:
    """The sum of the phases' agreement in each sector, from that about Y, and its count."""
    y, x = _frequencies(cross.shape)
    within = (torch.hypot(y, x) > _BAND[0]) & (torch.hypot(y, x) < _BAND[1])
    sector = ((torch.atan2(x, y) / math.pi * _SECTORS).round().long() % _SECTORS)[within]
    return torch.stack([torch.bincount(sector, w, _SECTORS) for w in (cross.real[within], None)])


def _other_axis(sums: Tensor, counts: Tensor) -> float | None:
    """Only the frequencies along the tilt axis are the same in all images."""
    means = sums / counts.clamp(min=1)
    best = int(means.argmax())
    margin = _CLEAR * float((1 / counts[[0, best]].clamp(min=1)).sum().sqrt())
    if means[best] < 1.3 * means[0] + margin:
        return None
    return 180 / _SECTORS * min(best, _SECTORS - best)
