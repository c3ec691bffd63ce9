"""OME-Zarr as output, laid out as in copick and the cryoET Data Portal: OME 0.4 in Zarr 2."""

import itertools
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ddw import heartbeat
from ddw.distributed.world import World
from ddw.errors import writing
from ddw.formats.mrc import MrcFile, Placement
from ddw.storage.extras import require_extra
from ddw.storage.folders import FolderDraft
from ddw.volumes.mrc_sink import MrcSink, Slabs
from ddw.volumes.volume import Box, cut, slices, whole_box
from ddw.volumes.zarr_source import LABELS_KEY

CHUNK_EDGE = 256
LEVELS = 3

Read = Callable[[Box], np.ndarray]


@dataclass(frozen=True)
class ZarrSink:
    """The ranks' slabs do not end where chunks do, so they first go into one plain file."""

    plain: MrcSink

    @property
    def size(self) -> int:
        return math.ceil(2.2 * self.plain.size)

    def write(self, slabs: Slabs, world: World, workspace: Path | None = None) -> FolderDraft:
        plain = self.plain
        require_extra("zarr", str(plain.path))
        draft = plain.write(slabs, world, workspace)

        def convert() -> FolderDraft:
            with draft:
                file = MrcFile.open(draft.temporary)
                return _pyramid(plain, file.read, file.shape, workspace)

        return world.on_rank_zero(convert)


def _pyramid(
    like: MrcSink, read: Read, shape: Sequence[int], workspace: Path | None
) -> FolderDraft:
    """Each level holds the means of 2 × 2 × 2 voxels of the one before."""
    draft = FolderDraft.begin(like.path, workspace)
    attributes = {
        "multiscales": [_image(like.placement)],
        LABELS_KEY: {"labels": like.labels},
    }
    try:
        with writing(like.path):
            (draft.temporary / ".zgroup").write_text(json.dumps({"zarr_format": 2}))
            (draft.temporary / ".zattrs").write_text(json.dumps(attributes, indent=1))
            for level in range(LEVELS):
                array = _new_array(draft.temporary / str(level), shape, like.dtype)
                for box in itertools.product(*(cut(range(n), CHUNK_EDGE) for n in shape)):
                    array[slices(box, whole_box(shape))] = read(box)
                    heartbeat.beat()
                read, shape = _halved(array), [math.ceil(length / 2) for length in shape]
    except BaseException:
        draft.discard()
        raise
    return draft


def _new_array(path: Path, shape: Sequence[int], dtype: str) -> Any:
    """Absent chunks read as NaN, so that an incomplete copy cannot pass for a tomogram."""
    import numcodecs
    import zarr

    version: Any = {} if zarr.__version__.startswith("2.") else {"zarr_format": 2}
    return zarr.open_array(
        store=str(path.absolute()),
        mode="w",
        shape=tuple(shape),
        chunks=tuple(min(length, CHUNK_EDGE) for length in shape),
        dtype=dtype,
        fill_value=math.nan,
        compressor=numcodecs.Blosc(),
        dimension_separator="/",
        **version,
    )


def _halved(array: Any) -> Read:
    """Reads one chunk at a time. The last voxel of an odd edge is its own mean."""

    def read(box: Box) -> np.ndarray:
        means = np.empty([*map(len, box)], np.float32)
        for spans in itertools.product(*(cut(span, CHUNK_EDGE // 2) for span in box)):
            block = array[tuple(slice(2 * span.start, 2 * span.stop) for span in spans)]
            block = np.pad(block, [(0, length % 2) for length in block.shape], "edge")
            pairs = block.reshape([n for span in spans for n in (len(span), 2)])
            means[slices(spans, box)] = pairs.sum(1, np.float32).sum(2).sum(3) / 8
        return means

    return read


def _image(placement: Placement) -> dict[str, Any]:
    """A translation is the middle of a level's first voxel."""
    stored = [axis - 1 for axis in placement.axis_map[::-1]]
    known = all(size not in (0, 1) for size in placement.voxel_size)
    sizes = [float(f"{placement.voxel_size[axis] or 1:.7g}") for axis in stored]
    origin = [placement.origin[axis] for axis in stored]
    if not any(origin):
        origin = [start * size for start, size in zip(placement.start[::-1], sizes, strict=True)]

    def level(index: int) -> dict[str, Any]:
        shift = [at + (2**index - 1) / 2 * size for at, size in zip(origin, sizes, strict=True)]
        steps = [
            {"type": "scale", "scale": [size * 2**index for size in sizes]},
            {"type": "translation", "translation": shift},
        ]
        return {"path": str(index), "coordinateTransformations": steps}

    unit = {"unit": "angstrom"} if known else {}
    return {
        "version": "0.4",
        "name": "tomogram",
        "axes": [{"name": "xyz"[axis], "type": "space", **unit} for axis in stored],
        "datasets": [level(index) for index in range(LEVELS)],
        "type": "mean",
    }
