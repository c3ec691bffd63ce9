"""The confidence map: V / (V + E), for a result's variance V and its expected squared error E.

E is a weighted sum of three local powers. One compares the answers to m + a d and m − a d, which
hold the same specimen under other noise. `benchmarks.confidence` fits the weights on lamellae.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from ddw import heartbeat
from ddw.distributed.world import World
from ddw.inference.adapted import AdaptedTomogram
from ddw.inference.blocks import network_answers, spread_boxes
from ddw.inference.inputs import InputReader
from ddw.inference.restorer import Restorer
from ddw.inference.runner import OnProgress, Runner
from ddw.models.model import Model
from ddw.networks.streams import RowBuffer, Rows
from ddw.physics.wedge import Wedge
from ddw.tomograms.cells import local_mean
from ddw.volumes.filtering import widened
from ddw.volumes.volume import hull, needed_for, offsets

WEIGHTS = (12.4, 5.0, 0.4)  # of what noise changes, what was predicted, and all that is shown
_MIX = 0.6
_REACH_ANGSTROM, _MOST_REACH = 20.0, 3
_REACHES, _BACKGROUND_REACH = (1, 2, 1), 3  # in those, for each power and for the local mean
_SAMPLE_EDGE, _SAMPLES = 64, 6


def confidence_slabs(
    restorer: Restorer, source: AdaptedTomogram, world: World, on_progress: OnProgress
) -> Iterator[tuple[int, Tensor]]:
    """This rank's (first row, slab)s of the map, on the tomogram's own grid."""
    model, shape = restorer.model, source.shape
    variance, wedge = result_variance(model, source), source.tomogram.wedge or model.card.wedge
    unfiltered = AdaptedTomogram(source.tomogram, source.scales, source.factor)
    voxel_size = source.tomogram.angstrom_per_voxel * source.factor
    reach = min(max(round(_REACH_ANGSTROM / voxel_size), 1), _MOST_REACH)
    halo = 2 * (max(_REACHES) + _BACKGROUND_REACH) * reach + (wedge.context_rows if wedge else 0)

    def compute(runner: Runner, slabs: list[range]) -> Iterator[Tensor]:
        needs = [needed_for(widened(unfiltered.rows_for(own), halo), shape[1]) for own in slabs]
        wanted, step = hull(needs[0], needs[-1]), restorer.rows_at_once(source)

        def answers(mix: float, progress: OnProgress = lambda _: None) -> Rows:
            reader = InputReader(source, model, wedge, runner.device, step, mix=mix)
            planes = reader.planes(runner.input_rows(wanted))
            return (one.mean(0) for one in runner.answers(planes, wanted, progress))

        changed = RowBuffer(map(torch.sub, answers(_MIX), answers(-_MIX)), wanted.start)
        shown = RowBuffer(answers(0.0, on_progress), wanted.start)
        for own, wide in zip(slabs, needs, strict=True):
            rows = unfiltered.rows_for(own)
            both = (runner.require_finite(one.slab(wide)).cpu() for one in (changed, shown))
            error = _expected_error(next(both).div_(2), next(both), wedge, reach)
            confidence = variance / error[:, offsets(rows, wide)].add_(variance)
            yield unfiltered.undo(confidence, rows, own).clamp_(0, 1)

    return restorer.shared_out(source, world, halo, compute, streams=3)


def _expected_error(changed: Tensor, shown: Tensor, wedge: Wedge | None, reach: int) -> Tensor:
    """Both volumes are used up."""
    parts = (
        changed,
        shown - wedge.measured_part(shown) if wedge else torch.zeros_like(shown),
        shown.sub_(_smoothed(shown, _BACKGROUND_REACH * reach)),
    )
    error = torch.zeros_like(shown)
    for weight, part, times in zip(WEIGHTS, parts, _REACHES, strict=True):
        error.add_(_smoothed(part.square_(), times * reach), alpha=weight)
    return error


def result_variance(model: Model, source: AdaptedTomogram) -> float:
    """From a few blocks on the specimen."""
    edge = round(model.test_edge(_SAMPLE_EDGE) * source.factor)
    blocks = source.blocks(model, spread_boxes(source.tomogram, edge, _SAMPLES))
    shown = (blocks.filtered(model.shown(halves, blocks.wedge)) for halves in blocks.halves)
    variances = [float(network_answers(model, one).mean(0).var()) for one in shown]
    return max(sum(variances) / len(variances), 1e-30)


def _smoothed(volume: Tensor, reach: int) -> Tensor:
    """Twice the mean over `reach` voxels on each side, along each axis."""
    heartbeat.beat()
    return local_mean(local_mean(volume, reach), reach)
