"""A tomogram as a network is shown it, and the way back to the tomogram's own grid."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

import torch
from torch import Tensor

from ddw.inference.blocks import Blocks
from ddw.models.model import Model
from ddw.physics.beads import Bead, erase_from_halves
from ddw.physics.ctf import Remainder
from ddw.physics.fourier import convolved
from ddw.physics.placing import HOST, uploaded
from ddw.physics.scale import Scale
from ddw.physics.signal import by_frequency
from ddw.physics.wedge import Wedge
from ddw.tomograms.tomogram import Tomogram
from ddw.volumes.filtering import KERNEL_REACH, kernels_for, resampled, source_span, widened
from ddw.volumes.volume import Box, Reader, needed_for, read_together, reflected


@dataclass(frozen=True)
class AdaptedTomogram:
    """Standardized by `scales`, then resampled, then filtered. `adapt` chooses how."""

    tomogram: Tomogram
    model: Model  # with this tomogram's whitening, if it takes one
    scales: Sequence[Scale]  # of each half
    factor: float = 1.0  # the network's voxel size over the tomogram's
    gains: Tensor = field(default_factory=lambda: torch.ones(3))  # by shell; negative: inverted

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(math.ceil((length - 1) / self.factor) + 1 for length in self.tomogram.shape)

    @property
    def wedge(self) -> Wedge | None:
        return self.tomogram.wedge or self.model.card.wedge

    @property
    def voxel_size(self) -> float:
        """In Å. If the tomogram's is not known, from the assumed one."""
        return self.tomogram.angstrom_per_voxel * self.factor

    @property
    def margin(self) -> int:
        """Of the filter, in voxels. It has none if all its gains are the same."""
        return KERNEL_REACH if self.gains.diff().any() else 0

    @property
    def changes(self) -> list[str]:
        """In words."""
        made = {
            f"resampled to {self.voxel_size:.4g} Å": self.factor != 1,
            "inverted": self.gains[0] < 0,
            "filtered to match the fitted data": self.margin,
        }
        return [change for change in made if made[change]]

    def beads_from(self, corner: Sequence[int]) -> list[Bead]:
        beads = self.tomogram.statistics.beads
        return [bead.resampled(self.factor).seen_from(corner) for bead in beads]

    def read(self, box: Sequence[range], device: torch.device = HOST) -> Tensor:
        """(volumes, z, y, x)."""

        def standardized(own: Sequence[range]) -> Tensor:
            scales = enumerate(self.scales[: len(self.tomogram.volumes)])
            return torch.stack(
                [s.standardize(self.tomogram.read(i, own, device)) for i, s in scales]
            )

        return self._filtered(partial(resampled, standardized, step=self.factor), box, 0)

    def blocks(self, boxes: Sequence[Box]) -> Blocks:
        """From boxes on the tomogram's own grid, without beads, whose power would outweigh all."""
        tomogram, factor, found = self.tomogram, self.factor, []

        def standardized(own: Sequence[range]) -> Tensor:
            return torch.stack([*map(Scale.standardize, self.scales, tomogram.halves(own))])

        def on_grid(span: range) -> range:
            start = round(span.start / factor)
            return range(start, start + max(round(len(span) / factor), 1))

        wanted = (tuple(map(on_grid, box)) for box in boxes)
        for box, halves in read_together(wanted, partial(resampled, standardized, step=factor)):
            erase_from_halves(halves, self.beads_from([span.start for span in box]), tomogram.wedge)
            found.append(halves)
        corrects = self.model.whitens or self.model.card.ctf_corrected
        ctf = Remainder(tomogram.ctf, factor) if tomogram.ctf and corrects else None
        return Blocks(found, tomogram.wedge, ctf, tomogram.voxel_size * factor, gains=self.gains)

    def rows_for(self, own_rows: range) -> range:
        """The rows of an answer that these rows of the tomogram depend on."""
        rows = widened(source_span(own_rows, 1 / self.factor), self.margin)
        return needed_for(rows, self.shape[1])

    def undo(self, answer: Tensor, rows: range, own_rows: range) -> Tensor:
        """From an answer on `rows` to standardized rows of the tomogram. It may be used up."""

        def read(box: Sequence[range]) -> Tensor:
            part = answer
            for axis, (span, length) in enumerate(zip(box, self.shape, strict=True)):
                first = rows.start if axis == 1 else 0
                if span.start >= 0 and span.stop <= length:
                    part = part.narrow(axis, span.start - first, len(span))
                else:
                    part = part.index_select(axis, reflected(span, length, part.device) - first)
            return part[None]

        depth, _, width = self.tomogram.shape
        box = range(depth), own_rows, range(width)
        return resampled(partial(self._filtered, read, kernel=1), box, 1 / self.factor)[0]

    def _filtered(self, read: Reader, box: Sequence[range], kernel: int) -> Tensor:
        """By the gains with `kernel` 0, and by their inverse with 1."""
        volumes = read(tuple(widened(span, self.margin) for span in box))
        if not self.margin:
            gain = float(self.gains[0]) ** (-1) ** kernel
            return volumes if gain == 1 else volumes.mul_(gain)
        weights = uploaded(self._kernels[kernel], volumes.device)
        return torch.stack([convolved(volume, weights) for volume in volumes])

    @cached_property
    def _kernels(self) -> tuple[Tensor, Tensor]:
        return kernels_for(partial(by_frequency, self.gains))
