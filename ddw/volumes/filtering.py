"""Resampling and filtering a box at a time. The kernels are short, so boxes join without seams."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ddw.physics.placing import uploaded
from ddw.volumes.volume import Reader

KERNEL_REACH = 16  # voxels

_LOBES = 6  # of Lanczos's kernel, on each side


def resampled(read: Reader, box: Sequence[range], step: float) -> Tensor:
    """A box of the volume whose voxel i lies at i · step of what `read` gives."""
    sources = tuple(source_span(span, step) for span in box)
    values = read(sources)
    for axis, span, source in zip((-3, -2, -1), box, sources, strict=True) if step != 1 else ():
        new, old = (torch.arange(one.start, one.stop).double() for one in (span, source))
        distance = ((new[:, None] * step - old) / max(step, 1)).clamp(-_LOBES, _LOBES)
        weights = distance.sinc() * (distance / _LOBES).sinc()
        weights = uploaded((weights / weights.sum(1, keepdim=True)).float(), values.device)
        values = (values.movedim(axis, -1) @ weights.T).movedim(-1, axis)
    return values


def source_span(span: range, step: float) -> range:
    """What `resampled` reads."""
    reach = 0 if step == 1 else _LOBES * max(step, 1)
    return range(math.ceil(span.start * step - reach), math.floor(span[-1] * step + reach) + 1)


def kernels_for(gain: Callable[[tuple[int, ...]], Tensor]) -> tuple[Tensor, Tensor]:
    """Two cubes for `convolved`: one with this smooth spectrum, and one that undoes the first."""
    shape, edge = (4 * KERNEL_REACH,) * 3, 2 * KERNEL_REACH + 1
    fade = (2 * torch.hann_window(edge + 2, periodic=False)[1:-1]).clamp(max=1)

    def kernel(spectrum: Tensor) -> Tensor:
        spread = torch.fft.irfftn(spectrum, shape).roll((KERNEL_REACH,) * 3, (0, 1, 2))
        return spread[:edge, :edge, :edge] * fade[:, None, None] * fade[:, None] * fade

    first = kernel(wanted := gain(shape))
    return first, kernel(wanted.sign() / torch.fft.rfftn(first, shape).abs())


def widened(span: range, margin: int) -> range:
    return range(span.start - margin, span.stop + margin)
