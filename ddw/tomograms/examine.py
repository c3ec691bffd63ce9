"""Checking a pair of files, and measuring what they say of their acquisition."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ddw.distributed.world import World
from ddw.errors import InputError
from ddw.formats.mrc import Moments
from ddw.physics.agreement import Agreement
from ddw.physics.coverage import Coverage, find_coverage, mean_power_spectrum
from ddw.physics.scale import Scale
from ddw.physics.wedge import Wedge
from ddw.tomograms.blank import Blanks, blank_voxels
from ddw.tomograms.scan import scan
from ddw.volumes.source import VoxelSource
from ddw.volumes.volume import (
    AXIS_NAMES,
    SAMPLE_EDGE,
    Axes,
    Box,
    Volume,
    read_together,
    sample_boxes,
)

SIGNIFICANT = 4.5  # standard errors, for the best of 30 bands
_NEARLY_NOISELESS = 0.95  # the correlation of the halves


@dataclass(frozen=True)
class Findings:
    """From a few blocks about the middle. A single tomogram has only the coverage."""

    coverage: Coverage | None = None
    correlation: float | None = None
    significance: float = math.inf
    signal_limit: float | None = None  # in cycles a voxel
    shift: tuple[int, ...] | None = None  # of the second half, along the file's axes

    @property
    def shares_signal(self) -> bool:
        return self.significance >= SIGNIFICANT

    @property
    def fault(self) -> str | None:
        """What is wrong with the halves and how to mend it, to follow their names."""
        if self.shift:
            moves = zip(self.shift, AXIS_NAMES, strict=True)
            shift = ", ".join(f"{count:+d} along {axis}" for count, axis in moves if count)
            return (
                f"are shifted against each other, in voxels by {shift}. "
                "Reconstruct both with the same alignment"
            )
        if not self.shares_signal:
            return (
                "share no signal, even at the lowest frequencies. "
                "Check that they are halves of one tomogram"
            )
        return None


def examine(files: Sequence[VoxelSource], blanks: Blanks) -> Findings:
    """Refuses halves that cannot be halves of one tomogram."""
    first, last = files[0], files[-1]
    if min(first.shape) < 2:
        raise InputError(f"{first.path} is one image, not a volume. Give a reconstructed tomogram.")
    blocks = _standardized_blocks(files, blanks)
    if not blocks:
        for file in files:  # a full pass refuses a blank volume
            scan(Volume(file, Axes()), max(file.shape), None, World())
        return Findings()
    if len(files) == 1:
        return Findings(_coverage(blocks))
    if all(torch.allclose(block[0], block[1], atol=1e-5) for block in blocks):
        raise InputError(
            f"{first.path} and {last.path} hold the same data, so nothing can be learned from "
            "their difference. Give the two halves; a tomogram without halves goes in alone."
        )
    coverage = _coverage(blocks)
    found = _compared(files, coverage, blocks)
    # The specimen of a thick tomogram may lie above or below its middle.
    layers = max(math.ceil(min(map(len, blanks.data_box)) / SAMPLE_EDGE), 2)
    for depth in torch.linspace(0, 1, layers).tolist():
        if not found.shares_signal and (blocks := _standardized_blocks(files, blanks, depth)):
            found = _compared(files, coverage, blocks)
    return found


def _coverage(blocks: Sequence[Tensor]) -> Coverage | None:
    """The halves' difference is noise, which shows the wedge best.

    With little noise, that of halves split by tilt is only streaks; their mean then shows it.
    """
    mixtures = [[1.0]] if len(blocks[0]) == 1 else [[1.0, -1.0], [1.0, 1.0]]
    for weights in mixtures[:: -1 if _correlation(blocks) > _NEARLY_NOISELESS else 1]:
        mixed = (torch.tensordot(torch.tensor(weights), block, 1) for block in blocks)
        if found := find_coverage(mean_power_spectrum(mixed)):
            return found
    return None


def _correlation(blocks: Sequence[Tensor]) -> float:
    return sum(float((block[0] * block[-1]).mean()) for block in blocks) / len(blocks)


def _compared(
    files: Sequence[VoxelSource], coverage: Coverage | None, blocks: Sequence[Tensor]
) -> Findings:
    agreement = Agreement.of(blocks, (coverage or Coverage(0, 1, Wedge(-90, 90))).direction)
    if (whole := agreement.whole) is not None:
        raise InputError(
            f"{files[whole].path} seems to be the whole tomogram and not a half: it holds the "
            f"noise of {files[1 - whole].path}. Give the other half, or the whole tomogram alone."
        )
    limit, shift = agreement.limit, agreement.shift(blocks)
    return Findings(coverage, _correlation(blocks), agreement.significance, limit, shift)


def require_same_shape(first: VoxelSource, second: VoxelSource) -> None:
    if first.shape != second.shape:
        raise InputError(
            f"{first.path} has shape {first.shape}, but {second.path} has {second.shape}. "
            "Give files of one tomogram, in the same order in every list."
        )


def _standardized_blocks(
    files: Sequence[VoxelSource], blanks: Blanks, depth: float = 0.5
) -> list[Tensor]:
    def read(box: Box) -> Tensor:
        return torch.stack([Volume(file, Axes()).read(box) for file in files])

    blocks = []
    for _, halves in read_together(sample_boxes(blanks.data_box, depth=depth), read):
        for half, value in zip(halves.numpy(), blanks.values, strict=False):
            if not (blank := blank_voxels(half, value)).all():
                half[blank] = half[~blank].mean(dtype=float)
        moments = [Moments.of(half) for half in halves.numpy()]
        if all(one.low < one.high for one in moments):
            for half, one in zip(halves, moments, strict=True):
                Scale(one.mean, one.deviation).standardize(half)
            blocks.append(halves)
    return blocks
