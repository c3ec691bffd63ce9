"""The confidence map: the chance that a feature of the result is real.

Its odds rise with the result's local contrast. They fall with the speckled part of that contrast,
and with what more noise changes around it. `benchmarks.confidence` fits the weights on simulations.
"""

import math
from collections.abc import Iterator
from functools import reduce
from statistics import median

from torch import Tensor

from ddw import heartbeat
from ddw.distributed.world import World
from ddw.inference.adapted import AdaptedTomogram
from ddw.inference.blocks import spread_boxes
from ddw.inference.inputs import InputReader
from ddw.inference.restorer import Restorer
from ddw.inference.runner import OnProgress, Runner
from ddw.models.model import Model
from ddw.networks.streams import RowBuffer, Rows
from ddw.tomograms.cells import local_mean
from ddw.volumes.filtering import widened
from ddw.volumes.volume import hull, needed_for, offsets

WEIGHTS = (2.1, -0.25, -0.93, -3.25)  # in the log odds: of log contrast, speckle, change, and 1
_MIXES = (0.6, -0.6)  # of half the halves' difference
_FLOOR = 0.01  # of the input's variance, so that halves without noise do not make all certain
_REACH_ANGSTROM, _MOST_REACH = 20.0, 3
_CHANGE_REACH, _BACKGROUND_REACH = 2, 3  # in those
_SAMPLE_EDGE, _SAMPLES = 64, 6


def confidence_slabs(
    restorer: Restorer, source: AdaptedTomogram, world: World, on_progress: OnProgress
) -> Iterator[tuple[int, Tensor]]:
    """This rank's (first row, slab)s of the map, on the tomogram's own grid."""
    model, shape = restorer.model, source.shape
    wedge = source.tomogram.wedge or model.card.wedge
    unfiltered = AdaptedTomogram(source.tomogram, source.scales, source.factor)
    voxel_size = source.tomogram.angstrom_per_voxel * source.factor
    reach = min(max(round(_REACH_ANGSTROM / voxel_size), 1), _MOST_REACH)
    variance = _input_variance(model, source, reach)
    halo = 2 * (_CHANGE_REACH + _BACKGROUND_REACH) * reach

    def compute(runner: Runner, slabs: list[range]) -> Iterator[Tensor]:
        needs = [needed_for(widened(unfiltered.rows_for(own), halo), shape[1]) for own in slabs]
        wanted, step = hull(needs[0], needs[-1]), restorer.rows_at_once(source)

        def answers(mix: float, progress: OnProgress = lambda _: None) -> Rows:
            reader = InputReader(source, model, wedge, runner.device, step, mix=mix)
            planes = reader.planes(runner.input_rows(wanted))
            return (one.mean(0) for one in runner.answers(planes, wanted, progress))

        streams = [answers(0.0, on_progress), *map(answers, _MIXES)]
        buffers = [RowBuffer(stream, wanted.start) for stream in streams]
        for own, wide in zip(slabs, needs, strict=True):
            rows = unfiltered.rows_for(own)
            shown, *noisier = (runner.require_finite(one.slab(wide)).cpu() for one in buffers)
            confidence = _confidence(shown, noisier, variance, reach)[:, offsets(rows, wide)]
            yield unfiltered.undo(confidence, rows, own).clamp_(0, 1)

    return restorer.shared_out(source, world, halo, compute, streams=1 + len(_MIXES))


def _confidence(shown: Tensor, noisier: list[Tensor], variance: float, reach: int) -> Tensor:
    """The volumes are used up."""

    def log_power(squares: Tensor, reach: int) -> Tensor:
        return _smoothed(squares, reach).div_(variance).add_(_FLOOR).log_()

    changes = reduce(Tensor.add_, (_detail(one.sub_(shown), reach).square_() for one in noisier))
    odds = log_power(changes, _CHANGE_REACH * reach).mul_(WEIGHTS[2]).add_(WEIGHTS[3])
    detail = _detail(shown, reach)
    speckle = _smoothed(detail, math.ceil(reach / 2)).sub_(detail)
    odds.add_(log_power(speckle.square_(), reach), alpha=WEIGHTS[1])
    return odds.add_(log_power(detail.square_(), reach), alpha=WEIGHTS[0]).sigmoid_()


def _input_variance(model: Model, source: AdaptedTomogram, reach: int) -> float:
    """Of the input's coarse detail. It holds the noise, so what is made of noise alone is faint."""
    edge = round(_SAMPLE_EDGE * source.factor)
    blocks = source.blocks(model, spread_boxes(source.tomogram, edge, _SAMPLES))
    means = (blocks.filtered(halves.mean(0)) for halves in blocks.halves)
    variances = [float(_detail(_smoothed(mean, reach), reach).var()) for mean in means]
    return max(median(variances), 1e-30)


def _detail(volume: Tensor, reach: int) -> Tensor:
    """Takes the background out of the volume."""
    return volume.sub_(_smoothed(volume, _BACKGROUND_REACH * reach))


def _smoothed(volume: Tensor, reach: int) -> Tensor:
    """Twice the mean over `reach` voxels on each side, along each axis."""
    heartbeat.beat()
    return local_mean(local_mean(volume, reach), reach)
