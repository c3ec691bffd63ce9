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
from ddw.inference.memory import Allowance
from ddw.inference.model import Model, out_of_memory
from ddw.inference.tiling import Window
from ddw.networks.resnet import TunedNet
from ddw.parallel.team import Team
from ddw.physics.wedge import filtered_by_plane
from ddw.tomograms.pair import Pair
from ddw.tomograms.volume import cut, reflected, slabs

# Mirrorings that leave any wedge as it is. The tuned network's answers under them are averaged.
VIEWS: tuple[tuple[int, ...], ...] = ((), (2,), (1, 3), (1, 2, 3))
_MIN_SLAB_ROWS = 32
_MAX_TILE_ELEMENTS = 2**31  # cuDNN indexes with 32 bits
_READ_VOXELS = 2**22

Scales = Sequence[tuple[float, float]]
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
    _shrunk: int = 1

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
        """This rank's (first row, slab)s. `scales` standardize the halves and map the result back."""
        all_rows = self.slab_rows(pair.shape, team.size)
        share, done = max(len(team.share(all_rows)), 1), 0.0

        def read(rows: range) -> tuple[range, list[Tensor]]:
            return rows, self._inputs(pair, scales, self.source_box(pair.shape, rows))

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
            tile = math.prod(max(len(window.source) for window in axis) for axis in windows)
            batch = max(1, (self.batch_size or self._automatic_batch(tile)) // self._shrunk)
            try:
                with torch.no_grad():
                    return tiling.run_tiles(self._network, block, box, windows, batch, on_tiles)
            except (RuntimeError, MemoryError) as error:
                if not out_of_memory(error):
                    raise
                smallest = not self._tuned or all(len(axis[0].kept) <= 8 for axis in windows)
                if batch == 1 and smallest:
                    raise DdwError(
                        "The device has too little free memory for one tile. Free it"
                        + ("." if self._tuned else ", or lower --subtomo-size.")
                    ) from error
            self._shrunk *= 2
            torch.cuda.empty_cache()
            note("Out of memory; going on with half as much at once.")

    def _inputs(self, pair: Pair, scales: Scales, box: list[range]) -> list[Tensor]:
        """What the network sees: the halves' mean (tuned), or each half under its wedge (paper)."""
        count = len(pair.volumes)
        blocks = [
            torch.zeros([len(span) for span in box]) for _ in range(1 if self._tuned else count)
        ]
        depth, _, width = pair.shape
        z, x = reflected(box[0], depth), reflected(box[2], width)
        compressed = any(volume.file.compressed for volume in pair.volumes)
        voxels = _READ_VOXELS * (
            64 if pair.ctf or compressed or pair.volumes[0].axes.tilt == 2 else 1
        )
        for part in slabs(blocks[0].shape, voxels):
            rows, place = box[1][part.start : part.stop], slice(part.start, part.stop)
            for index, (mean, deviation) in enumerate(scales[:count]):
                if self._tuned:
                    values = pair.read(index, (box[0], rows, box[2])).sub_(mean)
                    blocks[0][:, place] += values.div_(count * pooled(scales)[1])
                    continue
                assert pair.wedge is not None
                values = (
                    pair.read(index, (range(depth), rows, range(width))).sub_(mean).div_(deviation)
                )
                masked = filtered_by_plane(values, pair.wedge.mask((depth, 1, width)))
                blocks[index][:, place] = masked[z][..., x]
        return blocks

    def _network(self, tiles: Tensor) -> Tensor:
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
        if self.tile_size and self._shrunk <= (self.batch_size or 1):
            cores: Sequence[int] = [self.tile_size] * 3
        else:
            voxels = self._tile_voxels // max(self.batch_size or 1, self._shrunk)
            cores = tiling.best_cores(box, shape, self.halo, stride, voxels)
        return [
            tiling.halo_windows(span, length, core, self.halo, stride)
            for span, length, core in zip(box, shape, cores, strict=True)
        ]

    @property
    def _tile_voxels(self) -> int:
        floats = self.model.unet.floats_per_voxel
        fitting = self.allowance.tiles // (floats * self.model.dtype.itemsize + 16)
        return min(fitting, _MAX_TILE_ELEMENTS // floats)

    def _automatic_batch(self, tile_voxels: int) -> int:
        on_gpu = self.model.device.type == "cuda"
        return min(self._tile_voxels // tile_voxels, 16) if on_gpu and not self._tuned else 1


def pooled(scales: Scales) -> tuple[float, float]:
    """One mean and deviation for both halves."""
    means, deviations = zip(*scales, strict=True)
    return sum(means) / len(means), math.hypot(*deviations) / math.sqrt(len(deviations))
