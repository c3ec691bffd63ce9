"""The confidence map: V / (V + E), for a result's variance V and its expected squared error E.

E is a weighted sum of three local powers. One compares the answers to m + a d and m − a d, which
hold the same specimen under other noise. `benchmarks.confidence` fits the weights on lamellae.
"""

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from ddw import heartbeat
from ddw.distributed.memory import return_freed_memory
from ddw.distributed.world import World
from ddw.inference.evidence import answers
from ddw.inference.inputs import InputReader, read_without_beads
from ddw.inference.restorer import OnProgress, Restorer
from ddw.physics.placing import HOST
from ddw.physics.scale import Scale
from ddw.physics.wedge import Wedge
from ddw.tomograms.tomogram import Tomogram
from ddw.volumes.volume import cut, offsets

WEIGHTS = (12.4, 5.0, 0.4)  # of what noise changes, what was predicted, and all that is shown
_MIX = 0.6
_REACH_ANGSTROM, _MOST_REACH = 20.0, 3
_REACHES, _BACKGROUND_REACH = (1, 2, 1), 3  # in those, for each power and for the local mean
_SAMPLE_EDGE, _SAMPLES_ACROSS = 64, 3
_FEWEST_ROWS = 96


def confidence_slabs(
    restorer: Restorer,
    tomogram: Tomogram,
    scales: Sequence[Scale],
    world: World,
    on_progress: OnProgress,
) -> Iterator[tuple[int, Tensor]]:
    """This rank's (first row, slab)s of the map."""
    variance = result_variance(restorer, tomogram, scales)
    # This holds about three times as many volumes at once as restoring does.
    rows = max(len(restorer.slab_rows(tomogram.shape, world.size)[0]) // 3, _FEWEST_ROWS)
    slabs = cut(tomogram.shape[1], rows)

    def errors(part: range) -> tuple[range, Tensor]:
        powers = local_powers(restorer, tomogram, scales, part)
        return part, torch.tensordot(torch.tensor(WEIGHTS), powers, 1)

    for part, error in world.loader(slabs, errors, 0):
        yield part.start, variance / error.add_(variance)
        on_progress(part.stop / tomogram.shape[1])
        return_freed_memory()


def local_powers(
    restorer: Restorer, tomogram: Tomogram, scales: Sequence[Scale], rows: range
) -> Tensor:
    """(3, z, rows, x), in the order of `WEIGHTS`."""
    shape, wedge = tomogram.shape, tomogram.wedge or restorer.model.card.wedge
    reach = min(max(round(_REACH_ANGSTROM / tomogram.angstrom_per_voxel), 1), _MOST_REACH)
    halo = 2 * (max(_REACHES) + _BACKGROUND_REACH) * reach + (wedge.context_rows if wedge else 0)
    wide = range(max(rows.start - halo, 0), min(rows.stop + halo, shape[1]))

    def answer(mix: float) -> Tensor:
        reader = InputReader(tomogram, restorer.model, scales, wedge, True, HOST, mix)
        inputs, _ = reader.read(restorer.source_box(shape, wide))
        return torch.stack([restorer.network_output(one, shape, wide) for one in inputs]).mean(0)

    changed, shown = answer(_MIX).sub_(answer(-_MIX)).div_(2), answer(0.0)
    powers = torch.empty(3, shape[0], len(rows), shape[2])
    parts = (
        changed,
        _predicted(shown, wedge),
        shown.sub_(_smoothed(shown, _BACKGROUND_REACH * reach)),
    )
    for power, part, times in zip(powers, parts, _REACHES, strict=True):
        power.copy_(_smoothed(part.square_(), times * reach)[:, offsets(rows, wide)])
    return powers


@torch.no_grad()
def result_variance(restorer: Restorer, tomogram: Tomogram, scales: Sequence[Scale]) -> float:
    """From a grid of blocks at half depth. The emptier half of them is left out."""
    model, variances = restorer.model, []
    edges = [restorer.model.test_edge(min(_SAMPLE_EDGE, length)) for length in tomogram.shape]
    places = [(index + 0.5) / _SAMPLES_ACROSS for index in range(_SAMPLES_ACROSS)]
    for shares in itertools.product([0.5], places, places):
        spans = zip(shares, tomogram.shape, edges, strict=True)
        corner = [max(int(share * (length - edge)), 0) for share, length, edge in spans]
        box = [range(at, at + edge) for at, edge in zip(corner, edges, strict=True)]
        halves = read_without_beads(tomogram, scales, box)
        shown = restorer.model.shown(halves.to(model.device), tomogram.wedge or model.card.wedge)
        variances.append(float(answers(model, shown).mean(0).var()))
    fuller = sorted(variances)[len(variances) // 2 :]
    return max(sum(fuller) / len(fuller), 1e-30)


def _predicted(slab: Tensor, wedge: Wedge | None) -> Tensor:
    if wedge is None:
        return torch.zeros_like(slab)
    return slab - wedge.measured_part(slab)


def _smoothed(volume: Tensor, reach: int) -> Tensor:
    """Twice the mean over `reach` voxels on each side, along each axis."""
    for axis in (0, 0, 1, 1, 2, 2):
        lines = volume.movedim(axis, -1)
        volume = functional.avg_pool1d(lines, 2 * reach + 1, 1, reach, count_include_pad=False)
        volume = volume.movedim(-1, axis)
        heartbeat.beat()
    return volume
