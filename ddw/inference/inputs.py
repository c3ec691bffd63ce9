"""Reading what a model shows its network, for slabs of whole XZ planes."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ddw.events import note
from ddw.models.model import Model, out_of_memory
from ddw.physics.beads import CONTEXT_ROWS, Patch, erase_beads, erase_from_halves
from ddw.physics.placing import HOST
from ddw.physics.scale import Scale
from ddw.physics.wedge import Wedge
from ddw.tomograms.tomogram import Tomogram
from ddw.volumes.volume import hull, needed_for, offsets, reflect_ends, slabs, slices

_READ_VOXELS = 2**21


def read_standardized(
    tomogram: Tomogram, scales: Sequence[Scale], box: Sequence[range], device: torch.device = HOST
) -> Tensor:
    """(volumes, z, y, x)."""
    count = len(tomogram.volumes)
    return torch.stack([scales[i].standardize(tomogram.read(i, box, device)) for i in range(count)])


def read_without_beads(tomogram: Tomogram, scales: Sequence[Scale], box: Sequence[range]) -> Tensor:
    return without_beads(read_standardized(tomogram, scales, box), tomogram, box)


def without_beads(block: Tensor, tomogram: Tomogram, box: Sequence[range]) -> Tensor:
    """In place, and without their streaks, whose power would outweigh the specimen's."""
    corner = [span.start for span in box]
    beads = [bead.seen_from(corner) for bead in tomogram.statistics.beads]
    erase_from_halves(block, beads, tomogram.wedge)
    return block


@dataclass(frozen=True)
class _Rows:
    """Finished rows of each input, without padding, and what was taken from them."""

    rows: range
    blocks: list[Tensor]
    patches: dict[int, Patch]


@dataclass
class InputReader:
    """Pads, filters and erases beads on `device`. Rows that two boxes share are read once."""

    tomogram: Tomogram
    model: Model
    scales: Sequence[Scale]
    wedge: Wedge | None
    without_beads: bool
    device: torch.device
    mix: float = 0.0  # of half the halves' difference, which is added to both
    _last: _Rows | None = None

    def read(self, box: Sequence[range]) -> tuple[list[Tensor], dict[int, Patch]]:
        """The inputs over `box`, which must not be changed, and the last one's patches by row."""
        try:
            return self._read(box)
        except RuntimeError as error:
            if self.device == HOST or not out_of_memory(error):
                raise
        note("The GPU is short of memory, so the CPU prepares the slabs. That is slower.")
        self.device, self._last = HOST, None
        return self._read(box)

    def _read(self, box: Sequence[range]) -> tuple[list[Tensor], dict[int, Patch]]:
        depth, height, width = shape = self.tomogram.shape
        rows, last, self._last = needed_for(box[1], height), self._last, None
        known = range(rows.start, rows.start)
        if last and rows.start in last.rows:
            known = range(rows.start, min(last.rows.stop, rows.stop))
        fresh = range(max(known.stop - CONTEXT_ROWS, 0), min(rows.stop + CONTEXT_ROWS, height))
        whole = box[0], hull(hull(box[1], rows), fresh), box[2]

        def on(part: range) -> list[Tensor]:
            return [block[slices((range(depth), part, range(width)), whole)] for block in blocks]

        count = self.model.shown_count(len(self.tomogram.volumes))
        blocks = [torch.zeros([*map(len, whole)], device=self.device) for _ in range(count)]
        patches = self._prepare(on(fresh), fresh) if known != rows else {}
        patches = {row: patch for row, patch in patches.items() if row >= known.stop}
        if last and known:
            for block, earlier in zip(on(known), last.blocks, strict=True):
                block.copy_(earlier[:, offsets(known, last.rows)])
            patches |= {row: patch for row, patch in last.patches.items() if row in known}
        for block in blocks if self.model.reflects_ends else []:
            reflect_ends(block, whole, box, shape)
        self._last = _Rows(rows, on(rows), patches)
        return [block[slices(box, whole)] for block in blocks], patches

    def _prepare(self, blocks: list[Tensor], rows: range) -> dict[int, Patch]:
        """Within `CONTEXT_ROWS` of a cut through the volume, beads are not erased in full."""
        tomogram, (depth, _, width) = self.tomogram, blocks[0].shape
        for part in slabs(blocks[0].shape, _READ_VOXELS * (48 if _is_costly(tomogram) else 1)):
            box = range(depth), rows[part.start : part.stop], range(width)
            halves = read_standardized(tomogram, self.scales, box, self.device)
            if self.mix:
                halves += (halves[0] - halves[1]) * (self.mix / 2)
            for block, shown in zip(blocks, self.model.shown(halves, self.wedge), strict=True):
                block[:, part.start : part.stop] = shown
            del halves, shown
        beads = [bead.seen_from((0, rows.start, 0)) for bead in tomogram.statistics.beads]
        return {
            patch.row + rows.start: patch
            for block in (blocks if self.without_beads else [])
            for patch in erase_beads(block, beads, self.wedge)
        }


def _is_costly(tomogram: Tomogram) -> bool:
    """Then reads are few and large."""
    compressed = any(volume.source.compressed for volume in tomogram.volumes)
    return bool(tomogram.ctf or compressed or tomogram.axes.tilt == 2)
