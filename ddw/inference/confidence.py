"""The confidence map of a tomogram: a `Judge` of the network's answer, slab by slab."""

from collections.abc import Iterator
from statistics import median

from torch import Tensor

from ddw.inference.adapted import AdaptedTomogram
from ddw.inference.blocks import spread_boxes
from ddw.inference.inputs import InputReader
from ddw.inference.judge import Judge
from ddw.inference.restorer import Restorer
from ddw.inference.runner import OnProgress, Runner
from ddw.networks.streams import RowBuffer, forked
from ddw.volumes.volume import hull, offsets

_SAMPLE_EDGE, _SAMPLES = 64, 6


def confidence_slabs(
    restorer: Restorer, source: AdaptedTomogram, on_progress: OnProgress
) -> Iterator[tuple[int, Tensor]]:
    """This rank's (first row, slab)s of the map, on the tomogram's own grid."""
    unfiltered = AdaptedTomogram(source.tomogram, source.model, source.scales, source.factor)
    judge = Judge(source.voxel_size)
    variance = _input_variance(source, judge)

    def compute(runner: Runner, slabs: list[range], needs: list[range]) -> Iterator[Tensor]:
        wanted = hull(needs[0], needs[-1])
        read = runner.input_rows(wanted)
        reader = InputReader(source, runner.device, restorer.rows_at_once(source))
        planes, means = forked(reader.planes(read), lambda one: one.mean(0).cpu())
        answers = (one.mean(0).cpu() for one in runner.answers(planes, wanted, on_progress))
        results, inputs = RowBuffer(answers, wanted.start), RowBuffer(means, read.start)
        for own, wide in zip(slabs, needs, strict=True):
            rows, result = unfiltered.rows_for(own), runner.require_finite(results.slab(wide))
            within = range(len(wide))[offsets(rows, wide)]
            chances = judge.chances(result, inputs.slab(wide), variance, within)
            yield unfiltered.undo(chances, rows, own).clamp_(0, 1)

    return restorer.shared_out(source, judge.reach, compute)


def _input_variance(source: AdaptedTomogram, judge: Judge) -> float:
    edge = round(_SAMPLE_EDGE * source.factor)
    blocks = source.blocks(spread_boxes(source.tomogram, edge, _SAMPLES))
    means = (blocks.filtered(halves.mean(0)) for halves in blocks.halves)
    return max(median(map(judge.variance, means)), 1e-30)
