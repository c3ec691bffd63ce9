"""Cutting from where the automatic mask finds the specimen, but never from just a handful."""

import hashlib
from collections.abc import Collection
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import torch

from ddw.distributed.world import World
from ddw.errors import InputError
from ddw.events import warn
from ddw.preparing.stage import Candidates, candidates_in, corners_in
from ddw.settings.stages import Cutting
from ddw.storage.atomic import Draft, check_space, first_free
from ddw.tomograms.mask import SpecimenMask
from ddw.tomograms.tomogram import Tomogram
from ddw.volumes.mrc_sink import MrcSink
from ddw.volumes.source import VoxelSource, open_source
from ddw.volumes.volume import SLAB_VOXELS, cut, slabs

_ENOUGH = 16  # subtomograms, or half of all that there is room for
_LABEL = "ddw mask"
_WHERE = {"slab": "the whole slab that holds the specimen", "everything": "the whole volume"}


def candidates_in_specimen(
    tomogram: Tomogram, settings: Cutting, folder: Path, replaceable: Collection[str]
) -> tuple[Candidates, str, str]:
    """With the name and the digest of the mask that was used, which is left in `folder`."""
    own = tomogram.statistics.mask
    enough = min(_ENOUGH, len(corners_in(tomogram, settings)) / 2)
    everything = SpecimenMask(torch.ones_like(own.cells), own.edge, "everything")
    with ExitStack() as stack:
        for mask in (own, own.as_slab(), everything):
            draft = stack.enter_context(_drafted(tomogram, mask, folder))
            found = candidates_in(tomogram, open_source(draft.temporary), settings)
            if len(found.corners) >= enough:
                break
        digest = mask_digest(open_source(draft.temporary))
        name = first_free(draft.path, lambda path: _is_ours(path, {digest, *replaceable})).name
        draft.commit(name=name)
    if mask.extent != "specimen":
        why = "is too faint to be outlined" if mask is own else "leaves too few subtomograms"
        warn(f"The specimen in {tomogram.name} {why}, so the fit uses {_WHERE[mask.extent]}.")
    return found, name, digest


def _drafted(tomogram: Tomogram, mask: SpecimenMask, folder: Path) -> Draft:
    """A 0/1 volume, stored like the tomogram."""
    path, labels = folder / f"{tomogram.short_name}.mrc", [f"{_LABEL} {mask.extent}"]
    sink = MrcSink(path, tomogram.shape, tomogram.axes, tomogram.placement, labels, "int8")
    check_space(folder, sink.size, "a mask")
    z, _, x = map(range, tomogram.shape)
    parts = ((y.start, mask.read((z, y, x)).to(torch.int8)) for y in slabs(tomogram.shape))
    return sink.write(parts, World())


def _is_ours(path: Path, digests: Collection[str]) -> bool:
    """A mask may be replaced if ddw wrote it, and nobody has drawn on it since."""
    with suppress(InputError):
        there = open_source(path)
        return "".join(there.labels).startswith(_LABEL) and mask_digest(there) in digests
    return False


def mask_digest(mask: VoxelSource) -> str:
    """Equal for two files that mark the same voxels."""
    (depth, height, width), digest = mask.shape, hashlib.sha256(repr(mask.shape).encode())
    for sections in cut(range(depth), max(SLAB_VOXELS // (height * width), 1)):
        digest.update(np.packbits(mask.read([sections]) != 0, axis=-1).tobytes())
    return digest.hexdigest()[:16]
