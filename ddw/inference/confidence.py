"""The confidence map: V / (V + E), for a result's variance V and its expected squared error E.

E is a weighted sum of three local powers. One compares the answers to m + a d and m − a d, which
hold the same specimen under other noise. `benchmarks.confidence` fits the weights on lamellae.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from ddw import heartbeat
from ddw.distributed.memory import return_freed_memory
from ddw.distributed.world import World
from ddw.inference.adapted import AdaptedTomogram
from ddw.inference.blocks import network_answers, spread_boxes
from ddw.inference.inputs import InputReader
from ddw.inference.restorer import OnProgress, Restorer
from ddw.models.model import Model
from ddw.physics.placing import HOST
from ddw.volumes.filtering import widened
from ddw.volumes.volume import cut, needed_for, offsets

WEIGHTS = (12.4, 5.0, 0.4)  # of what noise changes, what was predicted, and all that is shown
_MIX = 0.6
_REACH_ANGSTROM, _MOST_REACH = 20.0, 3
_REACHES, _BACKGROUND_REACH = (1, 2, 1), 3  # in those, for each power and for the local mean
_SAMPLE_EDGE, _SAMPLES = 64, 6
_FEWEST_ROWS = 96


def confidence_slabs(
    restorer: Restorer, source: AdaptedTomogram, world: World, on_progress: OnProgress
) -> Iterator[tuple[int, Tensor]]:
    """This rank's (first row, slab)s of the map, on the tomogram's own grid."""
    variance, height = result_variance(restorer.model, source), source.tomogram.shape[1]
    unfiltered = AdaptedTomogram(source.tomogram, source.scales, source.factor)
    # This holds about three times as many volumes at once as restoring does.
    step = max(len(restorer.slab_rows(source, world.size)[0]) // 3, _FEWEST_ROWS)

    def confidence(own: range) -> tuple[range, Tensor]:
        rows = unfiltered.rows_for(own)
        error = torch.tensordot(torch.tensor(WEIGHTS), local_powers(restorer, source, rows), 1)
        return own, unfiltered.undo(variance / error.add_(variance), rows, own).clamp_(0, 1)

    for own, slab in world.loader(cut(height, step), confidence, 0):
        yield own.start, slab
        on_progress(own.stop / height)
        return_freed_memory()


def local_powers(restorer: Restorer, source: AdaptedTomogram, rows: range) -> Tensor:
    """(3, z, rows, x), in the order of `WEIGHTS`."""
    shape, wedge = source.shape, source.tomogram.wedge or restorer.model.card.wedge
    voxel_size = source.tomogram.angstrom_per_voxel * source.factor
    reach = min(max(round(_REACH_ANGSTROM / voxel_size), 1), _MOST_REACH)
    halo = 2 * (max(_REACHES) + _BACKGROUND_REACH) * reach + (wedge.context_rows if wedge else 0)
    wide = needed_for(widened(rows, halo), shape[1])

    def answer(mix: float) -> Tensor:
        reader = InputReader(source, restorer.model, wedge, True, HOST, mix)
        inputs, _ = reader.read(restorer.source_box(shape, wide))
        return torch.stack([restorer.network_output(one, shape, wide) for one in inputs]).mean(0)

    changed, shown = answer(_MIX).sub_(answer(-_MIX)).div_(2), answer(0.0)
    powers = torch.empty(3, shape[0], len(rows), shape[2])
    parts = (
        changed,
        shown - wedge.measured_part(shown) if wedge else torch.zeros_like(shown),
        shown.sub_(_smoothed(shown, _BACKGROUND_REACH * reach)),
    )
    for power, part, times in zip(powers, parts, _REACHES, strict=True):
        power.copy_(_smoothed(part.square_(), times * reach)[:, offsets(rows, wide)])
    return powers


def result_variance(model: Model, source: AdaptedTomogram) -> float:
    """From a few blocks on the specimen."""
    edge = round(model.test_edge(_SAMPLE_EDGE) * source.factor)
    blocks = source.blocks(model, spread_boxes(source.tomogram, edge, _SAMPLES))
    shown = (blocks.filtered(model.shown(halves, blocks.wedge)) for halves in blocks.halves)
    variances = [float(network_answers(model, one).mean(0).var()) for one in shown]
    return max(sum(variances) / len(variances), 1e-30)


def _smoothed(volume: Tensor, reach: int) -> Tensor:
    """Twice the mean over `reach` voxels on each side, along each axis."""
    for axis in (0, 0, 1, 1, 2, 2):
        lines = volume.movedim(axis, -1)
        volume = functional.avg_pool1d(lines, 2 * reach + 1, 1, reach, count_include_pad=False)
        volume = volume.movedim(-1, axis)
        heartbeat.beat()
    return volume
