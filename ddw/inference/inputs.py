"""Reading what a model shows its network, for slabs of whole XZ planes."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ddw.events import note
from ddw.inference.adapted import AdaptedTomogram
from ddw.models.model import Model, out_of_memory
from ddw.physics.beads import CONTEXT_ROWS, Patch, erase_beads
from ddw.physics.placing import HOST
from ddw.physics.wedge import Wedge
from ddw.volumes.volume import hull, needed_for, offsets, reflect_ends, slabs, slices

_READ_VOXELS = 2**21


@dataclass(frozen=True)
class _Rows:
    """Finished rows of each input, without padding, and what was taken from them."""

    rows: range
    blocks: list[Tensor]
    patches: dict[int, Patch]


@dataclass
class InputReader:
    """Pads, filters and erases beads on `device`. Rows that two boxes share are read once."""

    source: AdaptedTomogram
    model: Model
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
        depth, height, width = shape = self.source.shape
        rows, last, self._last = needed_for(box[1], height), self._last, None
        known = range(rows.start, rows.start)
        if last and rows.start in last.rows:
            known = range(rows.start, min(last.rows.stop, rows.stop))
        fresh = range(max(known.stop - CONTEXT_ROWS, 0), min(rows.stop + CONTEXT_ROWS, height))
        whole = box[0], hull(hull(box[1], rows), fresh), box[2]

        def on(part: range) -> list[Tensor]:
            return [block[slices((range(depth), part, range(width)), whole)] for block in blocks]

        count = self.model.shown_count(len(self.source.tomogram.volumes))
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
        depth, _, width = blocks[0].shape
        for part in slabs(blocks[0].shape, _voxels_per_read(self.source)):
            box = range(depth), rows[part.start : part.stop], range(width)
            halves = self.source.read(box, self.device)
            if self.mix:
                halves += (halves[0] - halves[1]) * (self.mix / 2)
            for block, shown in zip(blocks, self.model.shown(halves, self.wedge), strict=True):
                block[:, part.start : part.stop] = shown
            del halves, shown
        beads = self.source.beads_from((0, rows.start, 0))
        return {
            patch.row + rows.start: patch
            for block in (blocks if self.without_beads else [])
            for patch in erase_beads(block, beads, self.wedge)
        }


def _voxels_per_read(source: AdaptedTomogram) -> int:
    """Reads are few and large if each has a high cost of its own, such as a filter's margin."""
    tomogram = source.tomogram
    compressed = any(volume.source.compressed for volume in tomogram.volumes)
    if tomogram.ctf or compressed or tomogram.axes.tilt == 2:
        return int(48 * _READ_VOXELS / max(source.factor, 1) ** 3)
    return _READ_VOXELS * (4 if source.margin or source.factor != 1 else 1)
