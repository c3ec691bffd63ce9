"""A volume that shows where the restorations of the two halves differ."""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from ddw.inference.memory import Allowance
from ddw.inference.model import Model
from ddw.inference.restorer import Restorer
from ddw.parallel.team import Team
from ddw.storage.atomic import check_space
from ddw.tomograms.output import VolumeOutput
from ddw.tomograms.pair import Pair
from ddw.version import VERSION

_CUBE = 64  # for a checkpoint of DeepDeWedge's, which does not hold its own


def write_disagreement(pair: Pair, model: Model, allowance: Allowance, folder: Path) -> Path:
    """|f(a) − f(b)| / 2, in the tomogram's units. One rank does it all."""
    stem = Path(pair.name).stem.removesuffix("_refined")
    source, path = pair.volumes[0], folder / f"{stem}_disagreement.mrc"
    label = f"ddw {VERSION}, disagreement of the halves"
    output = VolumeOutput(path, pair.shape, source.axes, source.file.placement, [label])
    check_space(folder, output.size, path.name)
    cube = model.card.subtomo_size or max(_CUBE, model.unet.stride)
    shared = replace(allowance, slabs=allowance.slabs // 2)
    restorer = Restorer(model, shared, cube, math.ceil(cube / 3))
    output.write(_differences(pair, restorer), Team()).commit()
    return path


def _differences(pair: Pair, restorer: Restorer) -> Iterator[tuple[int, Tensor]]:
    """Each half is standardized by its own statistics, so a gain on one is no disagreement."""
    scales = pair.half_scales
    halves = [
        restorer.restored(
            replace(pair, volumes=(volume,), moments=(moments,)), [scale], Team(), 0, lambda _: None
        )
        for volume, moments, scale in zip(pair.volumes, pair.moments, scales, strict=True)
    ]
    for (row, first), (_, second) in zip(*halves, strict=True):
        for slab, (mean, deviation) in zip((first, second), scales, strict=True):
            slab.sub_(mean).mul_(pair.deviation / deviation / 2)
        yield row, first.sub_(second).abs_()
