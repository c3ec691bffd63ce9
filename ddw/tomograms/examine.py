"""Checking a pair of files, and measuring what they say of their acquisition."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ddw.errors import InputError
from ddw.formats.mrc import MrcFile
from ddw.physics.coverage import Coverage, find_coverage, mean_power_spectrum, shared_signal
from ddw.tomograms.volume import SAMPLE_EDGE, sample_boxes

SIGNIFICANT = 4.0  # standard errors


@dataclass(frozen=True)
class Findings:
    """From a few blocks about the middle. A single tomogram has no correlation."""

    coverage: Coverage | None
    correlation: float | None = None
    significance: float = math.inf

    @property
    def shares_signal(self) -> bool:
        return self.significance >= SIGNIFICANT


def examine(files: Sequence[MrcFile]) -> Findings:
    """Refuses halves that cannot be halves of one tomogram."""
    first, last = files[0], files[-1]
    require_same_shape(first, last)
    if min(first.shape) < 2:
        raise InputError(f"{first.path} is one image, not a volume. Give a reconstructed tomogram.")
    blocks = _standardized_blocks(files)
    if not blocks:
        return Findings(None)  # flat where it was sampled: the full pass will tell
    if len(files) == 1:
        return Findings(find_coverage(mean_power_spectrum(block[0] for block in blocks)))
    if all(torch.allclose(block[0], block[1], atol=1e-5) for block in blocks):
        raise InputError(
            f"{first.path} and {last.path} hold the same data, so nothing can be learned from "
            "their difference. Give the two halves; a tomogram without halves goes in alone."
        )
    coverage = find_coverage(mean_power_spectrum(block[0] - block[1] for block in blocks))
    found = _compared(coverage, blocks)
    # The specimen of a thick tomogram may lie above or below its middle.
    layers = max(math.ceil(min(first.shape) / SAMPLE_EDGE), 2)
    for depth in torch.linspace(0, 1, layers).tolist():
        if not found.shares_signal and (blocks := _standardized_blocks(files, depth)):
            found = _compared(coverage, blocks)
    return found


def _compared(coverage: Coverage | None, blocks: Sequence[Tensor]) -> Findings:
    correlation = sum(float((block[0] * block[1]).mean()) for block in blocks) / len(blocks)
    return Findings(coverage, correlation, shared_signal(blocks))


def require_same_shape(first: MrcFile, second: MrcFile) -> None:
    if first.shape != second.shape:
        raise InputError(
            f"{first.path} has shape {first.shape}, but {second.path} has {second.shape}. "
            "Give files of one tomogram, in the same order in every list."
        )


def _standardized_blocks(files: Sequence[MrcFile], depth: float = 0.5) -> list[Tensor]:
    blocks = []
    for box in sample_boxes(files[0].shape, depth=depth):
        block = torch.stack([torch.from_numpy(file.read(box)) for file in files]).double()
        deviation, mean = torch.std_mean(block, (1, 2, 3), keepdim=True)
        if deviation.min() > 0:
            blocks.append(((block - mean) / deviation).float())
    return blocks
