"""Reading what a model shows its network, as a stream of XZ planes."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ddw.inference.adapted import AdaptedTomogram
from ddw.networks.streams import RowBuffer, Rows
from ddw.physics.beads import CONTEXT_ROWS, Patch, erase_beads
from ddw.threads import read_ahead
from ddw.volumes.filtering import widened
from ddw.volumes.volume import cut, needed_for, offsets


@dataclass
class InputReader:
    """Reads `step` rows at a time, and filters them and erases their beads on `device`."""

    source: AdaptedTomogram
    device: torch.device
    step: int
    without_beads: bool = True
    reads_ahead: bool = False
    patches: dict[int, Patch] = field(default_factory=dict)  # what was erased so far, by row

    def planes(self, rows: range) -> Rows:
        """(inputs, z, x) each. Every row is read once."""
        if not self.without_beads:
            yield from self._shown(rows)
            return
        buffer = RowBuffer(self._shown(read := self._with_context(rows)), read.start)
        for part in cut(rows, self.step):
            wide = self._with_context(part)
            blocks = buffer.slab(wide, overlap=2 * CONTEXT_ROWS)
            beads, wedge = self.source.beads_from((0, wide.start, 0)), self.source.wedge
            for block in blocks:
                found = {one.row + wide.start: one for one in erase_beads(block, beads, wedge)}
                self.patches |= {row: patch for row, patch in found.items() if row in part}
            yield from blocks[:, :, offsets(part, wide)].unbind(2)

    def _with_context(self, rows: range) -> range:
        return needed_for(widened(rows, CONTEXT_ROWS), self.source.shape[1])

    def _shown(self, rows: range) -> Iterator[Tensor]:
        for block in read_ahead(cut(rows, self.step), self._read, int(self.reads_ahead)):
            yield from block.unbind(2)

    def _read(self, rows: range) -> Tensor:
        depth, _, width = self.source.shape
        halves = self.source.read((range(depth), rows, range(width)), self.device)
        return self.source.model.shown(halves, self.source.wedge)
