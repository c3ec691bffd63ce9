"""The one FFT layout, and filters in it."""

import math
from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from ddw import heartbeat

VOLUME_AXES = (-3, -2, -1)
BLOCK_RAMP = 10  # voxels of a tested block's taper; a longer one would waste much of the block

_FILTERED_VOXELS = 2**22


def spectrum(volume: Tensor) -> Tensor:
    """The unitary real FFT of (..., z, y, x) volumes."""
    return torch.fft.rfftn(volume, dim=VOLUME_AXES, norm="ortho")


def power_of(coefficients: Tensor) -> Tensor:
    """Several times as fast as squaring their `abs`."""
    return coefficients.real.square().addcmul_(coefficients.imag, coefficients.imag)


def from_spectrum(coefficients: Tensor, shape: Sequence[int]) -> Tensor:
    return torch.fft.irfftn(coefficients, s=tuple(shape[-3:]), dim=VOLUME_AXES, norm="ortho")


def filtered(volume: Tensor, gain: Tensor) -> Tensor:
    return from_spectrum(spectrum(volume) * gain, volume.shape)


def filtered_in_slabs(volume: Tensor, gain: Tensor) -> Tensor:
    """By a (z, 4 n + 1, x // 2 + 1) gain, whose kernel is cut short after n rows of y.

    So a slab with n more rows on each side gives what the whole volume gives. Past it lie zeros.
    """
    (depth, height, width), reach = volume.shape[-3:], gain.shape[1] // 4
    step = min(max(_FILTERED_VOXELS // (depth * width), 2 * reach, 1), height)
    axes = VOLUME_AXES if reach else (-3, -1)
    size = [(depth, step + 2 * reach, width)[axis] for axis in axes]
    if reach:
        rows = torch.arange(-reach, reach + 1, device=volume.device)
        fade = torch.cos(rows * (math.pi / 2 / (reach + 1)))[:, None]
        kernel = gain.new_zeros(depth, size[1], gain.shape[2]) + 0j
        kernel[:, rows] = torch.fft.ifft(gain, dim=1)[:, rows] * fade
        gain = torch.fft.fft(kernel, dim=1).real
    result = torch.empty_like(volume)
    for start in range(0, height, step):
        first, count = max(start - reach, 0), min(step, height - start)
        part = torch.fft.rfftn(volume[..., first : start + step + reach, :], size, axes)
        part = torch.fft.irfftn(part * gain, size, axes)
        result[..., start : start + count, :] = part.narrow(-2, start - first, count)
        heartbeat.beat()
    return result


@lru_cache(maxsize=8)
def frequencies(shape: tuple[int, ...], device: torch.device | None = None) -> Tensor:
    """The zyx frequency of each coefficient, (z, y, x // 2 + 1, 3), in cycles a voxel.

    Nyquist is -0.5 on every axis.
    """
    z, y, x = (torch.fft.fftfreq(length, device=device) for length in shape)
    return torch.stack(torch.meshgrid(z, y, x[: shape[2] // 2 + 1], indexing="ij"), dim=-1)


def radii(shape: Sequence[int], device: torch.device | None = None) -> Tensor:
    return frequencies(tuple(shape[-3:]), device).norm(dim=-1)


def taper(
    shape: Sequence[int], device: torch.device | None = None, ramp: float = math.inf
) -> Tensor:
    """Flat in the middle, and zero at the faces, whose jumps would leak into every direction.

    It rises over a quarter of each edge, or over `ramp` voxels if those are fewer.
    """
    gains = (1 / math.sin(math.pi * ramp / n) ** 2 if 4 * ramp < n else 2 for n in shape)
    z, y, x = (
        (gain * torch.hann_window(n + 2, periodic=False, device=device)[1:-1]).clamp(max=1)
        for n, gain in zip(shape, gains, strict=True)
    )
    return z[:, None, None] * y[:, None] * x


def peak_shift(overlap: Tensor) -> tuple[int, ...]:
    """Where a circular cross-correlation is highest, as a shift of either sign along each axis."""
    place = (overlap == overlap.max()).nonzero()[0].tolist()
    return tuple((at + n // 2) % n - n // 2 for at, n in zip(place, overlap.shape, strict=True))


def multiplicity(width: int, device: torch.device | None = None) -> Tensor:
    """How many coefficients of the full FFT each column of the real FFT stands for."""
    column = torch.arange(width // 2 + 1, device=device)
    return torch.where((column == 0) | (2 * column == width), 1.0, 2.0)


def mean_power(coefficients: Tensor, weight: Tensor, width: int) -> Tensor:
    """The mean of weight · |coefficient|² over the full FFT of each volume of this x width."""
    power = power_of(coefficients) * weight
    voxels = coefficients.shape[-3] * coefficients.shape[-2] * width
    return (power * multiplicity(width, power.device)).sum(VOLUME_AXES) / voxels


def convolved(volume: Tensor, kernel: Tensor) -> Tensor:
    """The part of a convolution that needs no padding, by FFT, a block of X at a time."""
    margin = kernel.shape[-1] - 1
    block = min(256, volume.shape[-1])
    size = (*(smooth_size(length) for length in volume.shape[:2]), smooth_size(block))
    gain = torch.fft.rfftn(kernel, s=size)
    parts = []
    for start in range(0, volume.shape[-1] - margin, block - margin):
        part = volume[..., start : start + block]
        whole = torch.fft.irfftn(torch.fft.rfftn(part, s=size) * gain, s=size)
        parts.append(whole[tuple(slice(margin, length) for length in part.shape)].clone())
    return torch.cat(parts, dim=-1)


def smooth_size(length: int) -> int:
    """The next length that the FFT is quick at."""
    return next(n for n in range(length, 2 * length + 1) if pow(30, 32, n) == 0)
