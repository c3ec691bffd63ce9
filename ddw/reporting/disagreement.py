"""A volume that shows where the restorations of the two halves differ."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from ddw.distributed.memory import Allowance
from ddw.distributed.world import World
from ddw.inference.restorer import Restorer
from ddw.models.model import Model, TileOptions
from ddw.storage.atomic import check_space
from ddw.tomograms.tomogram import Tomogram
from ddw.version import VERSION
from ddw.volumes.sink import open_sink

_SUBTOMO = 64  # for a checkpoint of DeepDeWedge's, which does not hold its own


def write_disagreement(
    tomogram: Tomogram, name: str, model: Model, allowance: Allowance, folder: Path
) -> Path:
    """|f(a) − f(b)| / 2, in the tomogram's units. One rank does it all."""
    path = folder / f"{Path(name).stem.removesuffix('_refined')}_disagreement.mrc"
    sink = open_sink(path, tomogram.volumes[0], [f"ddw {VERSION}, disagreement of the halves"])
    check_space(folder, sink.size, path.name)
    tiles = TileOptions(model.card.subtomo_size or max(_SUBTOMO, model.unet.stride))
    shared = replace(allowance, slabs=allowance.slabs // 2)
    restorer = Restorer(model, shared, model.tiling(tiles))
    sink.write(_differences(tomogram, restorer), World()).commit()
    return path


def _differences(tomogram: Tomogram, restorer: Restorer) -> Iterator[tuple[int, Tensor]]:
    """Each half is standardized by its own statistics, so a gain on one is no disagreement."""
    halves = [tomogram.half(index) for index in (0, 1)]
    scales = [half.statistics.bulk_scales for half in halves]
    restored = [
        restorer.restored(half, own, World()) for half, own in zip(halves, scales, strict=True)
    ]
    for (row, first), (_, second) in zip(*restored, strict=True):
        difference = scales[0][0].standardize(first).sub_(scales[1][0].standardize(second))
        yield row, difference.abs_().mul_(tomogram.scale.deviation / 2)
