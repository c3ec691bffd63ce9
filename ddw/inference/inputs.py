"""Reading what a recipe shows its network, for a slab of whole XZ planes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ddw.physics.beads import CONTEXT_ROWS, Patch, erase_beads
from ddw.physics.scale import Scale
from ddw.physics.wedge import Wedge
from ddw.recipes.base import Recipe
from ddw.tomograms.tomogram import Tomogram
from ddw.volumes.volume import mirrored, reflected, slabs

_READ_VOXELS = 2**21


def read_standardized(tomogram: Tomogram, scales: Sequence[Scale], box: Sequence[range]) -> Tensor:
    """(volumes, z, y, x)."""
    return torch.stack(
        [scales[i].standardize(tomogram.read(i, box)) for i in range(len(tomogram.volumes))]
    )


def read_inputs(
    tomogram: Tomogram,
    recipe: Recipe,
    scales: Sequence[Scale],
    box: Sequence[range],
    wedge: Wedge | None,
    without_beads: bool,
) -> tuple[list[Tensor], dict[int, Patch]]:
    """The inputs over `box`, and by the tomogram's row what was taken from the last of them."""
    depth, height, width = tomogram.shape
    wanted = reflected(box[1], height)
    first = max(int(wanted.min()) - CONTEXT_ROWS, 0)
    rows = range(first, min(int(wanted.max()) + 1 + CONTEXT_ROWS, height))
    held = range(depth), rows, range(width)
    count = recipe.shown_count(len(tomogram.volumes))
    blocks = [torch.empty(depth, len(rows), width) for _ in range(count)]
    for part in slabs(blocks[0].shape, _READ_VOXELS * (48 if _is_costly(tomogram) else 1)):
        halves = read_standardized(
            tomogram, scales, (held[0], rows[part.start : part.stop], held[2])
        )
        for block, shown in zip(blocks, recipe.shown(halves, wedge), strict=True):
            block[:, part.start : part.stop] = shown
    beads = [bead.seen_from((0, first, 0)) for bead in tomogram.statistics.beads]
    patches = {
        patch.row + first: patch
        for block in (blocks if without_beads else [])
        for patch in erase_beads(block, beads, wedge)
    }
    return [mirrored(blocks.pop(0), held, box, tomogram.shape) for _ in range(count)], patches


def _is_costly(tomogram: Tomogram) -> bool:
    """Then reads are few and large."""
    compressed = any(volume.source.compressed for volume in tomogram.volumes)
    return bool(tomogram.ctf or compressed or tomogram.axes.tilt == 2)
