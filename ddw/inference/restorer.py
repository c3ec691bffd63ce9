"""Restoring a tomogram with a model. Each rank takes one run of rows, and gives it in slabs."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial, reduce

import torch
from torch import Tensor

from ddw.distributed.memory import MemoryBudget
from ddw.distributed.world import World
from ddw.inference.adapted import AdaptedTomogram
from ddw.inference.guard import Guard
from ddw.inference.inputs import InputReader
from ddw.inference.runner import OnProgress, Runner
from ddw.networks.streams import RowBuffer, forked
from ddw.physics.scale import Scale
from ddw.physics.wedge import Wedge
from ddw.settings.stages import Refining
from ddw.tomograms.blank import blank_voxels
from ddw.tomograms.tomogram import Tomogram
from ddw.volumes.filtering import widened
from ddw.volumes.tiling import Tiling
from ddw.volumes.volume import cut, hull, needed_for

_FEWEST_ROWS = 8

# Makes each slab, from its rows of the tomogram and the rows of the answer that it needs.
Compute = Callable[[Runner, list[range], list[range]], Iterator[Tensor]]


@dataclass(frozen=True)
class Restorer:
    settings: Refining
    world: World
    budget: MemoryBudget
    tiling: Tiling

    def restored(
        self, source: AdaptedTomogram, guard: Guard, on_progress: OnProgress
    ) -> Iterator[tuple[int, Tensor]]:
        """This rank's (first row, slab)s, on the tomogram's own grid and in its units."""
        maskings = (self.settings.strength < 1) + (not self.settings.fill_wedge)
        context = maskings * source.wedge.context_rows if source.wedge else 0
        return self.shared_out(source, context, partial(self._slabs, source, guard, on_progress))

    def shared_out(
        self, source: AdaptedTomogram, context: int, compute: Compute
    ) -> Iterator[tuple[int, Tensor]]:
        """What `compute` makes of this rank's slabs, each with `context` rows on both sides."""
        batch_size, world = self.settings.batch_size, self.world
        runner = Runner(source.model, self.budget, self.tiling, batch_size, source.shape)
        height, step = source.tomogram.shape[1], self.tiling.step
        runs = cut(range(height), step * math.ceil(height / world.size / step))
        rows = math.ceil(self.rows_at_once(source, context) * source.factor)

        def computed(slabs: list[range]) -> Iterator[Tensor]:
            wide = (widened(source.rows_for(own), context) for own in slabs)
            return compute(runner, slabs, [needed_for(one, source.shape[1]) for one in wide])

        for slabs in world.loader(runs, partial(cut, step=rows)):
            yield from runner.retrying(slabs, computed)

    def rows_at_once(self, source: AdaptedTomogram, context: int = 0) -> int:
        """Of the network's grid, in a read or a write. They are many if each has a high cost."""
        tomogram, (depth, _, width) = source.tomogram, source.shape
        compressed = any(volume.source.compressed for volume in tomogram.volumes)
        costly = tomogram.ctf or compressed or tomogram.axes.tilt == 2
        voxels = self.budget.slabs / (32 if costly else 160) / max(source.factor, 1) ** 3
        return max(int(voxels / (depth * width)), 2 * (context + source.margin), _FEWEST_ROWS)

    def _slabs(
        self,
        source: AdaptedTomogram,
        guard: Guard,
        on_progress: OnProgress,
        runner: Runner,
        slabs: list[range],
        needs: list[range],
    ) -> Iterator[Tensor]:
        tomogram, options, units = source.tomogram, self.settings, Scale.pooled(source.scales)
        count = source.model.shown_count(len(tomogram.volumes))
        shares = [scale.deviation / units.deviation / count for scale in source.scales]

        def averaged(planes: Tensor) -> Tensor:
            return reduce(torch.add, map(torch.mul, planes, shares))

        wanted = hull(needs[0], needs[-1])
        read, step = runner.input_rows(wanted), self.rows_at_once(source)
        erases = source.model.erases_beads or options.erase_beads
        reader = InputReader(source, runner.device, step, erases, options.num_workers > 0)
        planes, binned = forked(reader.planes(read), lambda one: guard.binned(one).sum(0))
        before, measured = RowBuffer(binned, read.start), None
        if options.strength < 1:
            planes, again = forked(planes, averaged)
            measured = RowBuffer(again, read.start)
        answers = RowBuffer(
            map(averaged, runner.answers(planes, wanted, on_progress)), wanted.start
        )
        for own, rows, following in zip(slabs, needs, [*needs[1:], needs[-1]], strict=True):
            overlap = rows.stop - following.start
            slab = runner.require_finite(answers.slab(rows, overlap))
            after = guard.binned(slab.movedim(1, 0)).movedim(0, 1)
            if measured:  # the filled wedge is not dimmed
                removed = measured.slab(rows, overlap).sub_(slab)
                slab.add_(_measured_part(removed, tomogram.wedge), alpha=1 - options.strength)
                del removed
            for row in rows:  # another thread may be adding later patches
                take = reader.patches.pop if row < following.start else reader.patches.get
                if (patch := take(row, None)) and not options.erase_beads:
                    patch.blend_into(slab[:, row - rows.start])
            slab = slab if options.fill_wedge else _measured_part(slab, source.wedge)
            slab = units.undo(source.undo(slab, rows, own)).cpu()
            if background := tomogram.statistics.background:
                slab += background.at((range(len(slab)), own, range(slab.shape[2])))
            guard.add(before.slab(rows), after)
            _keep_blank_regions(slab, tomogram, own)
            yield slab.neg_() if options.invert_contrast else slab
            del slab


def _measured_part(slab: Tensor, wedge: Wedge | None) -> Tensor:
    return wedge.measured_part(slab) if wedge else slab


def _keep_blank_regions(slab: Tensor, tomogram: Tomogram, rows: range) -> None:
    """What is blank in the input stays so."""
    if tomogram.blank_values:
        (depth, _, width), value = tomogram.shape, tomogram.blank_values[0]
        box = range(depth), range(rows.start - 2, rows.stop + 2), range(width)
        blank = blank_voxels(tomogram.volumes[0].read(box).numpy(), value)
        slab.masked_fill_(torch.from_numpy(blank[:, 2:-2]), value)
