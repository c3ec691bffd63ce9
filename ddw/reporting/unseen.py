"""What a fit saw of a tomogram, and where the tomogram has room for blocks that it did not see."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from ddw.inference.blocks import FULL_ENOUGH, MOST_PLACES, best_boxes, box_at, meet, scattered
from ddw.subtomos.folder import SubtomoFolder, SubtomoId
from ddw.subtomos.manifest import SPLITS
from ddw.tomograms.record import TomogramRecord
from ddw.tomograms.tomogram import Tomogram
from ddw.volumes.source import VoxelSource
from ddw.volumes.views import Nearest
from ddw.volumes.volume import Box, Volume

_GROWTH = 8  # voxels at a time
_LEAST_CORRELATION, _CLEAR = 0.05, 8.0  # of two views of the same voxels; standard errors


@dataclass(frozen=True)
class Footprint:
    """The (n, 2, 3) first and last corners of subtomograms, in a tomogram's own voxels."""

    fitting: np.ndarray
    val: np.ndarray

    def touches(self, box: Box) -> bool:
        """Whether a fitting subtomogram holds a voxel of the box."""
        low, high = np.array([(span.start, span.stop) for span in box]).T
        return bool(((self.fitting[:, 0] < high) & (self.fitting[:, 1] > low)).all(axis=1).any())


def find_footprint(tomogram: Tomogram, subtomos: SubtomoFolder) -> Footprint | None:
    """None if none was cut from its files. They may have been cut from another --region of them."""
    manifest = subtomos.manifest
    assert manifest is not None
    fitting, val = (np.array(manifest.subtomos[split], int).reshape(-1, 4) for split in SPLITS)
    found: list[list[np.ndarray]] = []
    for index, number in zip(*np.unique(fitting[:, 0], return_index=True), strict=True):
        record, corner = manifest.tomograms[index], fitting[number, 1:].tolist()
        if _was_cut_from(tomogram, record, subtomos, int(number), corner):
            corners = (rows[rows[:, 0] == index, 1:] for rows in (fitting, val))
            found.append([_placed(one, subtomos.edge, record, tomogram) for one in corners])
    return Footprint(*map(np.concatenate, zip(*found, strict=True))) if found else None


def unseen_boxes(tomogram: Tomogram, footprint: Footprint, edge: int, count: int) -> list[Box]:
    """Boxes that share no voxel with a fitting subtomogram, as large as there is room for."""
    shape, mask, clear = tomogram.shape, tomogram.statistics.mask, []
    stored = int(np.diff(footprint.val, axis=1).min(initial=edge))
    for size in sorted({edge, 3 * edge // 4, edge // 2, stored}, reverse=True):
        ys, xs = (
            np.linspace(0, max(n - size, 0), min(4 * n // size + 1, MOST_PLACES), dtype=int)
            for n in shape[1:]
        )
        places = scattered([(y, x) for y in ys for x in xs])
        # Validation takes one corner of XY, so more blocks may lie above and below the first.
        zs = (mask.depth + halves * size // 2 for halves in (-1, 0, -2, 1, -3))
        corners = footprint.val[:, 0].tolist() + [(z, y, x) for z in zs for y, x in places]
        boxes = dict.fromkeys(box_at(corner, size, shape) for corner in corners)
        clear += [box for box in boxes if not footprint.touches(box)]
    return best_boxes(clear, mask.fullness, count)


def grown(
    boxes: Sequence[Box], tomogram: Tomogram, footprint: Footprint, longest: int, voxels: int
) -> list[Box]:
    """Few boxes take in the unseen specimen around them, up to `voxels` in all."""
    boxes, fullness = list(boxes), tomogram.statistics.mask.fullness
    least = FULL_ENOUGH * max(map(fullness, boxes), default=0)
    for _, index, axis, side in itertools.product(
        range(longest // _GROWTH), range(len(boxes)), range(3), (0, 1)
    ):
        span, others = boxes[index][axis], boxes[:index] + boxes[index + 1 :]
        wider = range(span.start - _GROWTH * (1 - side), span.stop + _GROWTH * side)
        box = (*boxes[index][:axis], wider, *boxes[index][axis + 1 :])
        if (
            wider.start >= 0
            and wider.stop <= tomogram.shape[axis]
            and len(wider) <= longest
            and sum(math.prod(map(len, one)) for one in (box, *others)) <= voxels
            and not (footprint.touches(box) or any(meet(box, one) for one in others))
            and fullness(box) >= least
        ):
            boxes[index] = box
    return boxes


def _was_cut_from(
    tomogram: Tomogram,
    record: TomogramRecord,
    subtomos: SubtomoFolder,
    number: int,
    corner: Sequence[int],
) -> bool:
    """Files are renamed and rescaled, so the fine detail of one subtomogram is compared."""
    files, view = _files_of(tomogram), record.view
    inside = all(
        s.stop <= n for s, n in zip(view.spans(files[0].shape), files[0].shape, strict=True)
    )
    volumes = [Volume(Nearest(file, view, file.placement), record.axes) for file in files]
    if not (inside and volumes[0].shape == record.shape):
        return False
    if record.digests == list(tomogram.statistics.digests):
        return True
    box = [range(at, at + subtomos.edge) for at in corner]
    stored = [subtomos.read(SubtomoId("fitting", number), half) for half in (0, 1)]
    means = [
        torch.stack(both).double().mean(0) for both in (stored, [v.read(box) for v in volumes])
    ]
    correlation = torch.corrcoef(torch.stack(means).diff(dim=2).flatten(1))[0, 1].nan_to_num(1.0)
    return bool(correlation.abs() > _LEAST_CORRELATION + _CLEAR / subtomos.edge**1.5)


def _placed(corners: np.ndarray, edge: int, record: TomogramRecord, own: Tomogram) -> np.ndarray:
    """From the record's view, through the voxels of the file, to the tomogram's view."""
    stops = corners + edge
    starts = np.minimum(corners, 2 * np.array(record.shape) - 1 - stops)  # the ends are reflected
    shape = _files_of(own)[0].shape
    then, now = ([span.start for span in view.spans(shape)] for view in (record.view, own.view))
    in_file = np.stack([starts, stops], 1)[..., record.axes.inverse] * record.view.factor + then
    return ((in_file - now) / own.view.factor)[..., own.axes.order]


def _files_of(tomogram: Tomogram) -> list[VoxelSource]:
    sources = (volume.source for volume in tomogram.volumes)
    return [one.source if isinstance(one, Nearest) else one for one in sources]
