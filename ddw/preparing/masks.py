"""Cutting from where the automatic mask finds the specimen, but never from just a handful."""

import hashlib
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch

from ddw.distributed.world import World
from ddw.errors import InputError
from ddw.events import warn
from ddw.preparing.selection import grid_corners
from ddw.preparing.stage import Candidates, candidates_in
from ddw.settings.stages import Cutting
from ddw.storage.atomic import check_space
from ddw.tomograms.mask import SpecimenMask
from ddw.tomograms.tomogram import Tomogram
from ddw.volumes.sink import open_sink
from ddw.volumes.source import VoxelSource, open_source
from ddw.volumes.volume import SLAB_VOXELS, cut, slabs

_ENOUGH = 16  # subtomograms, or half of all that there is room for
_WHERE = {"slab": "the whole slab that holds the specimen", "everything": "the whole volume"}


def candidates_in_specimen(tomogram: Tomogram, path: Path, settings: Cutting) -> Candidates:
    """The mask that was used is left at `path`."""
    own = tomogram.statistics.mask
    enough = min(_ENOUGH, len(grid_corners(tomogram.shape, settings, tomogram.name)) / 2)
    everything = SpecimenMask(torch.ones_like(own.cells), own.edge, "everything")
    for mask in (own, own.as_slab(), everything):
        write_mask(tomogram, mask, path)
        found = candidates_in(tomogram, open_source(path), settings)
        if len(found.corners) >= enough:
            break
    if mask.extent != "specimen":
        why = "is too faint to be outlined" if mask is own else "leaves too few subtomograms"
        warn(f"The specimen in {tomogram.name} {why}, so the fit uses {_WHERE[mask.extent]}.")
    return found


def write_mask(tomogram: Tomogram, mask: SpecimenMask, path: Path) -> None:
    """A 0/1 volume, stored like the tomogram. The same one is not written again."""
    stamp = f"ddw mask {mask.extent} {mask.share:.6f} {' '.join(tomogram.statistics.digests)}"
    with suppress(InputError):
        if stamp in open_source(path).labels:
            return
    sink, (z, _, x) = (
        open_sink(path, tomogram.volumes[0], [stamp], "int8"),
        map(range, tomogram.shape),
    )
    check_space(path.parent, sink.size, "a mask")
    parts = ((y.start, mask.read((z, y, x)).to(torch.int8)) for y in slabs(tomogram.shape))
    sink.write(parts, World()).commit(keep_old=True)


def mask_digest(mask: VoxelSource) -> str:
    """Equal for two files that mark the same voxels."""
    (depth, height, width), digest = mask.shape, hashlib.sha256(repr(mask.shape).encode())
    for sections in cut(depth, max(SLAB_VOXELS // (height * width), 1)):
        block = mask.read((slice(sections.start, sections.stop), slice(None), slice(None)))
        digest.update(np.packbits(block != 0, axis=-1).tobytes())
    return digest.hexdigest()[:16]
