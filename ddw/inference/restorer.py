"""Restoring a pair with a fitted model, one slab of Y at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ddw import pulse
from ddw.console import note
from ddw.errors import DdwError
from ddw.inference import tiling
from ddw.inference.inputs import Scales, paper_inputs, pooled, tuned_input
from ddw.inference.memory import CPU_TILE_VOXELS, Allowance, return_freed_memory
from ddw.inference.model import Model, out_of_memory
from ddw.inference.tiling import Window
from ddw.networks.resnet import TunedNet
from ddw.parallel.team import Team
from ddw.tomograms.pair import Pair
from ddw.tomograms.volume import cut

# Mirrorings that leave any wedge as it is. The tuned network's answers under them are averaged.
VIEWS: tuple[tuple[int, ...], ...] = ((), (2,), (1, 3), (1, 2, 3))
_MIN_SLAB_ROWS = 32
_MAX_TILE_ELEMENTS = 2**31  # cuDNN indexes with 32 bits

OnProgress = Callable[[float], None]


@dataclass
class Restorer:
    """`cube` and `overlap` are for the paper's network, `tile_size` for the tuned one."""

    model: Model
    allowance: Allowance
    cube: int = 0
    overlap: int = 0
    tile_size: int | None = None
    batch_size: int | None = None
    _too_much: int = 0  # voxels at once that have run out of memory

    @property
    def _tuned(self) -> bool:
        return isinstance(self.model.unet, TunedNet)

    @property
    def halo(self) -> int:
        return self.model.unet.reach if isinstance(self.model.unet, TunedNet) else self.cube

    def slab_rows(self, shape: Sequence[int], ranks: int = 1) -> list[range]:
        """As few slabs as memory allows, and the same number for each rank."""
        # Two slabs with their halos are being read and computed, and two are being written.
        rows = (
            self.allowance.slabs // (4 * shape[0] * shape[2]) // (4 if self._tuned else 7)
            - self.halo
        )
        count = ranks * math.ceil(shape[1] / max(rows, _MIN_SLAB_ROWS) / ranks)
        step = self.model.unet.stride if self._tuned else self.cube - self.overlap
        return cut(shape[1], step * math.ceil(shape[1] / count / step))

    def restored(
        self, pair: Pair, scales: Scales, team: Team, threads: int, on_progress: OnProgress
    ) -> Iterator[tuple[int, Tensor]]:
        """This rank's (first row, slab)s. `scales` standardize the halves, and undo that after."""
        all_rows = self.slab_rows(pair.shape, team.size)
        share, done = max(len(team.share(all_rows)), 1), 0.0

        def read(rows: range) -> tuple[range, list[Tensor]]:
            box = self.source_box(pair.shape, rows)
            if self._tuned:
                return rows, [tuned_input(pair, scales, box, pair.wedge or self.model.card.wedge)]
            return rows, paper_inputs(pair, scales, box)

        def advance(fraction: float) -> None:
            nonlocal done
            done += fraction / share / (1 if self._tuned else len(pair.volumes))
            on_progress(done)

        for rows, inputs in team.loader(all_rows, read, min(threads, 1)):
            count = len(inputs)
            slab = self.network_output(inputs.pop(), pair.shape, rows, advance)
            if inputs:
                slab.mul_(scales[1][1] / scales[0][1])
                slab += self.network_output(inputs.pop(), pair.shape, rows, advance)
            unit = pooled(scales)[1] if count == 1 else scales[0][1] / 2
            yield rows.start, slab.mul_(unit).add_(pooled(scales)[0])
            del slab
            return_freed_memory()

    def source_box(self, shape: Sequence[int], rows: range) -> list[range]:
        """What must be read to restore these rows."""
        return [tiling.covered(axis) for axis in self._windows(shape, rows)]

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
            tile = _largest(windows)
            if self._too_much and tile >= self._too_much:
                fix = "Free it" if self._tuned else "Free it, or lower --subtomo-size"
                raise DdwError(f"{self.model.device} has too little memory for one tile. {fix}.")
            batch = self._batch(tile)
            try:
                with torch.no_grad():
                    return tiling.run_tiles(self._network, block, box, windows, batch, on_tiles)
            except (RuntimeError, MemoryError) as error:
                if not out_of_memory(error):
                    raise
            self._too_much = batch * tile
            torch.cuda.empty_cache()
            note("Out of memory; going on with half as much at once.")

    def _network(self, tiles: Tensor) -> Tensor:
        if self.model.device.type == "cpu":
            return_freed_memory()
        tiles = tiles.to(self.model.device)
        total = self.model(tiles)
        if not self._tuned:
            return total
        for view in VIEWS[1:]:
            total += self.model(tiles.flip(view)).flip(view)
            pulse.beat()
        return total.div_(len(VIEWS))

    def _windows(self, shape: Sequence[int], rows: range) -> list[list[Window]]:
        box, stride = (range(shape[0]), rows, range(shape[2])), self.model.unet.stride
        if not self._tuned:
            whole = (tiling.blended_windows(length, self.cube, self.overlap) for length in shape)
            return [
                [part for window in axis if (part := window.within(span)).kept]
                for axis, span in zip(whole, box, strict=True)
            ]

        def with_halos(cores: Sequence[int]) -> list[list[Window]]:
            axes = zip(box, shape, cores, strict=True)
            return [tiling.halo_windows(*axis, self.halo, stride) for axis in axes]

        if self.tile_size:
            windows = with_halos([self.tile_size] * 3)
            if not self._too_much or _largest(windows) < self._too_much:
                return windows
        voxels = self._voxels_at_once // (1 if self._too_much else self.batch_size or 1)
        return with_halos(tiling.best_cores(box, shape, self.halo, stride, voxels))

    @property
    def _voxels_at_once(self) -> int:
        floats = self.model.unet.floats_per_voxel
        allowed = self.allowance.tiles // (floats * self.model.dtype.itemsize + 16)
        if self.model.device.type == "cpu":
            allowed = min(allowed, CPU_TILE_VOXELS)
        return min(allowed, _MAX_TILE_ELEMENTS // floats, self._too_much // 2 or allowed)

    def _batch(self, tile: int) -> int:
        if self.batch_size and not self._too_much:
            return self.batch_size
        gains = self.model.device.type == "cuda" and not self._tuned
        return max(1, min(self._voxels_at_once // tile, self.batch_size or (16 if gains else 1)))


def _largest(windows: Sequence[Sequence[Window]]) -> int:
    return math.prod(max(len(window.source) for window in axis) for axis in windows)
