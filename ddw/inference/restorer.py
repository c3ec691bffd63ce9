"""Restoring a tomogram with a fitted model, one slab of Y at a time."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from ddw.distributed.memory import CPU_TILE_VOXELS, MemoryBudget, return_freed_memory
from ddw.distributed.world import World
from ddw.errors import DdwError
from ddw.events import note
from ddw.inference.adapted import AdaptedTomogram
from ddw.inference.guard import Guard
from ddw.inference.inputs import InputReader
from ddw.inference.output_options import OutputOptions
from ddw.models.model import Model, out_of_memory
from ddw.physics.beads import Patch
from ddw.physics.placing import HOST
from ddw.physics.scale import Scale
from ddw.tomograms.blank import blank_voxels
from ddw.tomograms.tomogram import Tomogram
from ddw.volumes.filtering import widened
from ddw.volumes.tiling import Tiling, Windows, covered, largest_tile, run_tiles
from ddw.volumes.volume import cut, needed_for

_MIN_SLAB_ROWS = 32
_MAX_TILE_ELEMENTS = 2**31  # cuDNN indexes with 32 bits

OnProgress = Callable[[float], None]


@dataclass
class Restorer:
    model: Model
    budget: MemoryBudget
    tiling: Tiling
    batch_size: int | None = None
    options: OutputOptions = field(default_factory=OutputOptions)
    _too_much: int = 0  # voxels at once that have run out of memory

    def slab_rows(self, source: AdaptedTomogram, ranks: int = 1) -> list[range]:
        """Of the tomogram's own grid: as few as memory allows, and the same number on each rank."""
        shape, step = source.tomogram.shape, self.tiling.step
        row_bytes = self._bytes_per_row(shape) / min(source.factor, 1) ** 3
        rows = self.budget.slabs // row_bytes - self.tiling.margin * min(source.factor, 1)
        count = ranks * math.ceil(shape[1] / max(rows, _MIN_SLAB_ROWS) / ranks)
        return cut(shape[1], step * math.ceil(shape[1] / count / step))

    def restored(
        self,
        source: AdaptedTomogram,
        world: World,
        guard: Guard,
        threads: int = 0,
        on_progress: OnProgress = lambda _: None,
    ) -> Iterator[tuple[int, Tensor]]:
        """This rank's (first row, slab)s, on the tomogram's own grid and in its units."""
        tomogram, shape, options = source.tomogram, source.shape, self.options
        wedge = tomogram.wedge or self.model.card.wedge
        all_rows, units = self.slab_rows(source, world.size), Scale.pooled(source.scales)
        passes = max(len(world.share(all_rows)), 1) * self.model.shown_count(len(tomogram.volumes))
        without_beads, done = self.model.erases_beads or options.erase_beads, 0.0
        device = self._slab_device(shape, len(source.rows_for(all_rows[0])))
        reader = InputReader(source, self.model, wedge, without_beads, device)

        def read(own: range) -> tuple[range, range, list[Tensor], dict[int, Patch]]:
            rows = needed_for(widened(source.rows_for(own), options.context_rows(wedge)), shape[1])
            return own, rows, *reader.read(self.source_box(shape, rows))

        def advance(fraction: float) -> None:
            nonlocal done
            done += fraction / passes
            on_progress(done)

        in_runs = _dealt_in_runs(all_rows, world.size)
        for own, rows, inputs, patches in world.loader(in_runs, read, min(threads, 1)):
            shares = [scale.deviation / units.deviation / len(inputs) for scale in source.scales]
            before = torch.stack([guard.binned(self._kept(one, shape, rows)) for one in inputs])
            measured = self._measured(inputs, shares, shape, rows)
            slab = self.network_output(inputs.pop(0), shape, rows, advance).mul_(shares[0])
            if inputs:
                slab.add_(self.network_output(inputs.pop(), shape, rows, advance), alpha=shares[1])
            guard.add(before.sum(0), guard.binned(slab))
            if measured is not None:
                options.mix(slab, measured, tomogram.wedge)
            for row in () if options.erase_beads else patches.keys() & rows:
                patches[row].blend_into(slab[:, row - rows.start])
            slab = units.undo(source.undo(options.shape_wedge(slab, wedge), rows, own)).cpu()
            yield own.start, options.set_contrast(_with_blank_regions(slab, tomogram, own))
            del slab, measured
            return_freed_memory()

    def source_box(self, shape: Sequence[int], rows: range) -> list[range]:
        """What must be read to restore these rows."""
        return [covered(axis) for axis in self._windows(shape, rows)]

    def network_output(
        self,
        block: Tensor,
        shape: Sequence[int],
        rows: range,
        on_tiles: OnProgress = lambda _: None,
    ) -> Tensor:
        """The answer on `rows` to a standardized `source_box`. Tiles shrink until they fit."""
        box = self.source_box(shape, rows)
        while True:
            windows = self._windows(shape, rows)
            tile = largest_tile(windows)
            if self._too_much and tile >= self._too_much:
                raise DdwError(
                    f"{self.model.device} has too little memory for one tile. {self.tiling.advice}."
                )
            batch = self._batch(tile)
            try:
                with torch.no_grad():
                    return run_tiles(self._network, block, box, windows, batch, on_tiles)
            except (RuntimeError, MemoryError) as error:
                if not out_of_memory(error):
                    raise
            self._too_much = batch * tile
            torch.cuda.empty_cache()
            note("Out of memory; going on with half as much at once.")

    def _bytes_per_row(self, shape: Sequence[int]) -> int:
        """Two slabs with their halos are being read and computed, and two are being written."""
        held = 1 + 3 * self.model.shown_count(2) + (self.options.strength < 1)
        return held * 4 * shape[0] * shape[2]

    def _slab_device(self, shape: Sequence[int], rows: int) -> torch.device:
        """The model's, unless it has no room for slabs of so many rows."""
        needed = self._bytes_per_row(shape) * (rows + self.tiling.margin)
        return self.model.device if needed <= self.budget.device_slabs else HOST

    def _measured(
        self, inputs: list[Tensor], shares: list[float], shape: Sequence[int], rows: range
    ) -> Tensor | None:
        """The inputs, averaged as the answers to them are, if they are to be mixed back in."""
        if self.options.strength == 1:
            return None
        total = self._kept(inputs[0], shape, rows) * shares[0]
        for block, share in zip(inputs[1:], shares[1:], strict=False):
            total.add_(self._kept(block, shape, rows), alpha=share)
        return total

    def _kept(self, block: Tensor, shape: Sequence[int], rows: range) -> Tensor:
        """The part of a `source_box` that lies on `rows`."""
        z, y, x = (-span.start for span in self.source_box(shape, rows))
        return block[z : z + shape[0], y + rows.start : y + rows.stop, x : x + shape[2]]

    def _network(self, tiles: Tensor, wanted: Sequence[range]) -> Tensor:
        if self.model.device.type == "cpu":
            return_freed_memory()
        return self.model.answer(tiles.to(self.model.device), wanted)

    def _windows(self, shape: Sequence[int], rows: range) -> Windows:
        voxels = self._voxels_at_once // (1 if self._too_much else self.batch_size or 1)
        return self.tiling.windows(shape, rows, voxels, strict=bool(self._too_much))

    @property
    def _voxels_at_once(self) -> int:
        floats = self.model.unet.floats_per_voxel
        allowed = self.budget.tiles // (floats * self.model.dtype.itemsize + 16)
        if self.model.device.type == "cpu":
            allowed = min(allowed, CPU_TILE_VOXELS)
        return int(min(allowed, _MAX_TILE_ELEMENTS // floats, self._too_much // 2 or allowed))

    def _batch(self, tile: int) -> int:
        if self.batch_size and not self._too_much:
            return self.batch_size
        gains = self.model.device.type == "cuda" and self.tiling.batches
        return max(1, min(self._voxels_at_once // tile, self.batch_size or (16 if gains else 1)))


def _dealt_in_runs(slabs: list[range], ranks: int) -> list[range]:
    """In the order that gives each rank neighbouring slabs, which share their halos."""
    runs = np.array_split(range(len(slabs)), ranks)
    return [slabs[i] for turn in itertools.zip_longest(*runs) for i in turn if i is not None]


def _with_blank_regions(slab: Tensor, tomogram: Tomogram, rows: range) -> Tensor:
    """What is blank in the input stays so."""
    if tomogram.blank_values:
        (depth, _, width), value = tomogram.shape, tomogram.blank_values[0]
        box = range(depth), range(rows.start - 2, rows.stop + 2), range(width)
        blank = blank_voxels(tomogram.volumes[0].read(box).numpy(), value)
        slab.masked_fill_(torch.from_numpy(blank[:, 2:-2]), value)
    return slab
