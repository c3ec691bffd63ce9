"""Sources that show a region of another source, or show it at another voxel size."""

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ddw.distributed.world import World
from ddw.events import note
from ddw.formats.mrc import MrcFile, Placement, write_volume
from ddw.physics.resampling import resampling_matrix
from ddw.physics.view import View
from ddw.storage.atomic import check_space
from ddw.storage.lease import leased
from ddw.volumes.mrc_sink import MrcSink
from ddw.volumes.source import VoxelSource
from ddw.volumes.volume import SLAB_VOXELS, Axes, cut, slabs

_COPY_FORMAT = 2  # in each copy's name, so that a copy of another layout is made again


def placement_of(view: View, source: VoxelSource, voxel_size: float = 0.0) -> Placement:
    """What puts the view where it lies in the source. `voxel_size` beats the header's."""
    own = source.placement.with_voxel_size(voxel_size)
    sizes = [size or 1.0 for size in own.voxel_size]
    origin = list(own.origin)
    # As in viewers, the start indices count only where there is no origin.
    starts = (0, 0, 0) if any(own.origin) else own.start
    for axis, start, span in zip(own.axis_map, starts, view.spans(source.shape)[::-1], strict=True):
        origin[axis - 1] += (start + span.start) * sizes[axis - 1]
    scaled = tuple(size * view.factor for size in sizes)
    return Placement(scaled, tuple(origin), (0, 0, 0), own.axis_map)


@dataclass(frozen=True)
class Nearest:
    """The source's nearest voxels: all that a region needs, and what keeps a mask at 0 and 1."""

    source: VoxelSource
    view: View
    placement: Placement

    @property
    def path(self) -> Path:
        return self.source.path

    @property
    def shape(self) -> tuple[int, ...]:
        return self.view.shape(self.source.shape)

    @property
    def labels(self) -> tuple[str, ...]:
        return self.source.labels

    @property
    def voxel_size(self) -> float:
        return self.source.voxel_size * self.view.factor

    @property
    def compressed(self) -> bool:
        return self.source.compressed

    def read(self, box: Sequence[range] = ()) -> np.ndarray:
        box = *box, *map(range, self.shape[len(box) :])
        spans = self.view.spans(self.source.shape)
        if not self.view.resamples:
            pairs = zip(spans, box, strict=True)
            return self.source.read([span[own.start : own.stop : own.step] for span, own in pairs])
        axes = zip(spans, box, self._picks, strict=True)
        z, y, x = (span.start + picks[own] for span, own, picks in axes)
        area = range(y[0], y[-1] + 1), range(x[0], x[-1] + 1)
        block = np.empty((len(z), len(y), len(x)), np.float32)
        for section, at in zip(block, z, strict=True):
            section[:] = self.source.read([range(at, at + 1), *area])[0][np.ix_(y - y[0], x - x[0])]
        return block

    def fingerprint(self) -> str:
        facts = self.source.fingerprint(), self.view.region, self.view.factor, _COPY_FORMAT
        return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]

    @property
    def _picks(self) -> list[np.ndarray]:
        """Along each axis, the nearest voxels, counted from the region's start."""
        return [
            np.rint(np.arange(count) * self.view.factor).astype(int).clip(max=len(span) - 1)
            for count, span in zip(self.shape, self.view.spans(self.source.shape), strict=True)
        ]


@dataclass(frozen=True)
class Blank:
    value: float
    find: Callable[[np.ndarray, float], np.ndarray]  # where in a block that value means "no data"


@dataclass(frozen=True)
class Resampled(Nearest):
    """Fourier-cropped. Each voxel depends on the whole source, so the first read writes a copy.

    That takes two passes of bounded memory: within each section, and then across the sections.
    """

    staging: Path
    blank: Blank | None = None

    @property
    def compressed(self) -> bool:
        return False

    def read(self, box: Sequence[range] = ()) -> np.ndarray:
        return self._copy.read(box)

    @property
    def digest(self) -> str:
        """Of the source's voxels in the region. Another CPU may round the new ones otherwise."""
        return self._copy.labels[0]

    @cached_property
    def _copy(self) -> MrcFile:
        folder = self.staging / "resampled"
        path = folder / f"{self.fingerprint()}.mrc"
        if not path.exists():
            with leased(folder / ".claims" / path.stem, str(self.path)) as lease:
                if not path.exists():
                    note(f"Resampling {self.path} into {folder}.")
                    self._write(path, lease.folder)
        return MrcFile.open(path)

    def _write(self, path: Path, workspace: Path) -> None:
        region = Nearest(self.source, View(self.view.region), self.placement)
        z, y, x = (
            torch.from_numpy(resampling_matrix(length, count, self.view.factor))
            for length, count in zip(region.shape, self.shape, strict=True)
        )
        between = (region.shape[0], *self.shape[1:])
        needed = 4 * (math.prod(between) + math.prod(self.shape))
        check_space(workspace, needed, f"a resampled copy of {self.path} (see --scratch-dir)")
        mean, picks = self._mean(region), self._picks
        blanks: dict[int, np.ndarray] = {}  # by the region's section, a bit for each new voxel
        digest = hashlib.sha256(repr(region.shape).encode())

        def within_sections() -> Iterator[np.ndarray]:
            voxels = SLAB_VOXELS * (4 if region.compressed else 1)
            for part in cut(range(between[0]), max(1, voxels // math.prod(region.shape[1:]))):
                for at, section in zip(part, region.read([part]), strict=True):
                    digest.update(hashlib.sha256(section.data).digest())
                    if self.blank:  # a step down to the blank value would ring into the data
                        blank = self.blank.find(section, self.blank.value)
                        section[blank] = mean
                        blanks[at] = np.packbits(blank[np.ix_(*picks[1:])], axis=1)
                    yield (y @ torch.from_numpy(section - mean) @ x.T).numpy()

        def across_sections(file: MrcFile) -> Iterator[tuple[int, Tensor]]:
            for rows in slabs((max(between[0], self.shape[0]), *between[1:])):
                block = torch.from_numpy(file.read([range(between[0]), rows]))
                slab = torch.tensordot(z, block, 1).add_(mean)
                if self.blank:
                    bits = np.stack([blanks[at][rows] for at in picks[0]])
                    blank = np.unpackbits(bits, axis=2, count=self.shape[2]).view(bool)
                    slab.masked_fill_(torch.from_numpy(blank), self.blank.value)
                yield rows.start, slab

        write_volume(sections := workspace / "sections.mrc", within_sections(), self.placement)
        sink = MrcSink(path, self.shape, Axes(), self.placement, [digest.hexdigest()[:16]])
        sink.write(across_sections(MrcFile.open(sections)), World(), workspace).commit()

    def _mean(self, region: Nearest) -> float:
        """Near enough: it only keeps the sums small, and fills the blank regions."""
        depth = region.shape[0]
        values = region.read([range(depth // 6, depth, depth // 3 + 1)])
        if self.blank and not (blank := self.blank.find(values, self.blank.value)).all():
            values = values[~blank]
        return float(np.float32(values.mean(dtype=np.float64)))
