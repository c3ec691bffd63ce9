"""The confidence map of a tomogram: a `Judge` of the network's answer, slab by slab."""

from collections.abc import Iterator
from statistics import median

from torch import Tensor

from ddw.distributed.world import World
from ddw.inference.adapted import AdaptedTomogram
from ddw.inference.blocks import spread_boxes
from ddw.inference.inputs import InputReader
from ddw.inference.judge import Judge
from ddw.inference.restorer import Restorer
from ddw.inference.runner import OnProgress, Runner
from ddw.models.model import Model
from ddw.networks.streams import RowBuffer, forked
from ddw.volumes.filtering import widened
from ddw.volumes.volume import hull, needed_for, offsets

_SAMPLE_EDGE, _SAMPLES = 64, 6


def confidence_slabs(
    restorer: Restorer, source: AdaptedTomogram, world: World, on_progress: OnProgress
) -> Iterator[tuple[int, Tensor]]:
    """This rank's (first row, slab)s of the map, on the tomogram's own grid."""
    model, height = restorer.model, source.shape[1]
    wedge = source.tomogram.wedge or model.card.wedge
    unfiltered = AdaptedTomogram(source.tomogram, source.scales, source.factor)
    judge = Judge(source.tomogram.angstrom_per_voxel * source.factor)
    variance = _input_variance(model, source, judge)

    def compute(runner: Runner, slabs: list[range]) -> Iterator[Tensor]:
        needs = [
            needed_for(widened(unfiltered.rows_for(own), judge.reach), height) for own in slabs
        ]
        wanted = hull(needs[0], needs[-1])
        read, step = runner.input_rows(wanted), restorer.rows_at_once(source)
        reader = InputReader(source, model, wedge, runner.device, step)
        planes, means = forked(reader.planes(read), lambda one: one.mean(0).cpu())
        answers = (one.mean(0).cpu() for one in runner.answers(planes, wanted, on_progress))
        results, inputs = RowBuffer(answers, wanted.start), RowBuffer(means, read.start)
        for own, wide in zip(slabs, needs, strict=True):
            rows, result = unfiltered.rows_for(own), runner.require_finite(results.slab(wide))
            within = range(len(wide))[offsets(rows, wide)]
            chances = judge.chances(result, inputs.slab(wide), variance, within)
            yield unfiltered.undo(chances, rows, own).clamp_(0, 1)

    return restorer.shared_out(source, world, judge.reach, compute)


def _input_variance(model: Model, source: AdaptedTomogram, judge: Judge) -> float:
    edge = round(_SAMPLE_EDGE * source.factor)
    blocks = source.blocks(model, spread_boxes(source.tomogram, edge, _SAMPLES))
    means = (blocks.filtered(halves.mean(0)) for halves in blocks.halves)
    return max(median(map(judge.variance, means)), 1e-30)
