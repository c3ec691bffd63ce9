"""What each recipe's network is shown of a pair: a box that spans the whole XZ plane."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ddw import pulse
from ddw.networks.outliers import MARGIN, streaks_by_row
from ddw.physics.wedge import Wedge, filtered_by_plane
from ddw.tomograms.pair import Pair
from ddw.tomograms.volume import reflected, slabs

_READ_VOXELS = 2**22

Scales = Sequence[tuple[float, float]]


def pooled(scales: Scales) -> tuple[float, float]:
    """One mean and deviation for both halves."""
    means, deviations = zip(*scales, strict=True)
    return sum(means) / len(means), math.hypot(*deviations) / math.sqrt(len(deviations))


def tuned_input(pair: Pair, scales: Scales, box: Sequence[range], wedge: Wedge | None) -> Tensor:
    """The halves' mean, without the streaks of gold beads if the wedge is known."""
    count, (depth, _, width) = len(pair.volumes), pair.shape
    box = box[0], range(box[1].start - MARGIN, box[1].stop + MARGIN), box[2]
    block = torch.zeros([len(span) for span in box])
    for rows, place in _parts(pair, box):
        for index, (mean, _) in enumerate(scales[:count]):
            values = pair.read(index, (box[0], rows, box[2])).sub_(mean)
            block[:, place] += values.div_(count * pooled(scales)[1])
    if wedge:
        inside = block.narrow(0, -box[0].start, depth).narrow(2, -box[2].start, width)
        z, x = reflected(box[0], depth), reflected(box[2], width)
        for row, found in streaks_by_row(inside, wedge):
            block[:, row] -= found[z][:, x]
            pulse.beat()
    return block[:, MARGIN:-MARGIN]


def paper_inputs(pair: Pair, scales: Scales, box: Sequence[range]) -> list[Tensor]:
    """Each half under its wedge."""
    assert pair.wedge is not None
    depth, _, width = pair.shape
    blocks = [torch.zeros([len(span) for span in box]) for _ in pair.volumes]
    z, x = reflected(box[0], depth), reflected(box[2], width)
    for rows, place in _parts(pair, box):
        for index, (mean, deviation) in enumerate(scales[: len(blocks)]):
            values = pair.read(index, (range(depth), rows, range(width))).sub_(mean).div_(deviation)
            masked = filtered_by_plane(values, pair.wedge.mask((depth, 1, width)))
            blocks[index][:, place] = masked[z][..., x]
    return blocks


def _parts(pair: Pair, box: Sequence[range]) -> Iterator[tuple[range, slice]]:
    """The rows of each read, and their place in the box. Costly reads are few and large."""
    compressed = any(volume.file.compressed for volume in pair.volumes)
    costly = pair.ctf or compressed or pair.volumes[0].axes.tilt == 2
    for part in slabs([len(span) for span in box], _READ_VOXELS * (64 if costly else 1)):
        yield box[1][part.start : part.stop], slice(part.start, part.stop)
