"""Where voxels go, a slab at a time and from any number of ranks, in their source's axis order.

A new output format is a `VoxelSink`, and a line in `sink_at`.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ddw.distributed.world import World
from ddw.formats.mrc import Placement
from ddw.formats.names import is_zarr
from ddw.volumes.mrc_sink import MrcSink, Slabs
from ddw.volumes.volume import Axes
from ddw.volumes.zarr_sink import ZarrSink

# Each has a `size` in bytes. Every rank gives `write` its slabs, and rank 0 commits the draft.
VoxelSink = MrcSink | ZarrSink


def sink_at(
    path: Path,
    shape: Sequence[int],
    axes: Axes,
    placement: Placement,
    labels: list[str],
    dtype: str = "float32",
) -> VoxelSink:
    """The name chooses the format."""
    plain = MrcSink(path, shape, axes, placement, labels, dtype)
    return ZarrSink(plain) if is_zarr(path.name) else plain


def gathered(slabs: Slabs, axes: Axes, world: World) -> np.ndarray:
    """The whole volume in memory, on every rank."""
    shares = world.on_every_rank(lambda: {row: slab.numpy() for row, slab in slabs})
    parts = {row: slab for share in shares for row, slab in share.items()}
    volume = np.concatenate([parts[row] for row in sorted(parts)], axis=1)
    return np.ascontiguousarray(volume.transpose(axes.inverse))
