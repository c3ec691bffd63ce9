"""MRC as output."""

import math
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from torch import Tensor

from ddw.distributed.world import World, await_file
from ddw.errors import DdwError, StorageError
from ddw.formats.mrc import HEADER_BYTES, Moments, Placement, byte_ranges, header_bytes
from ddw.storage.atomic import Draft
from ddw.volumes.volume import Axes

# Below this deviation, typical float16 values are subnormal and lose their digits.
_FLOAT16_MIN_DEVIATION = 2.0**-14
_FLOAT16_MAX_OFFSET = 100  # deviations; there, float16's steps are a tenth of a deviation


Slabs = Iterable[tuple[int, Tensor]]  # each with its first row of y


@dataclass(frozen=True)
class MrcSink:
    path: Path
    shape: Sequence[int]  # zyx, as the slabs are
    axes: Axes
    placement: Placement
    labels: list[str]
    dtype: str = "float32"

    @property
    def size(self) -> int:
        return HEADER_BYTES + math.prod(self.shape) * np.dtype(self.dtype).itemsize

    def write(self, slabs: Slabs, world: World, workspace: Path | None = None) -> Draft:
        """Each rank writes its own bytes of one file."""
        draft = world.on_rank_zero(lambda: Draft.begin(self.path, workspace))
        try:
            values = sum(world.on_every_rank(lambda: self._write_slabs(draft, slabs)), Moments())
            check_precision(self.dtype, values, self.path)
            header = header_bytes(
                self._file_shape, np.dtype(self.dtype), self.placement, values, self.labels
            )
            world.on_rank_zero(lambda: draft.write([(0, header)]))
        except BaseException:
            if world.is_rank_zero:
                draft.discard()
            raise
        return draft

    @property
    def _file_shape(self) -> list[int]:
        return [self.shape[axis] for axis in self.axes.inverse]

    def _write_slabs(self, draft: Draft, slabs: Slabs) -> Moments:
        if not await_file(draft.temporary):
            raise StorageError(f"Not every node sees {self.path.parent}. Choose a shared folder.")
        values = Moments()
        writing: Future[Moments] | None = None
        with ThreadPoolExecutor(1) as writer:
            for row, slab in slabs:
                values += writing.result() if writing else Moments()
                writing = writer.submit(self._write_slab, draft, row, slab)
                del slab
        return values + (writing.result() if writing else Moments())

    def _write_slab(self, draft: Draft, row: int, slab: Tensor) -> Moments:
        block = slab.permute(self.axes.inverse).numpy()
        values = Moments.of(block)
        if not math.isfinite(values.squares):
            raise DdwError(
                f"{self.path} would hold voxels that are not finite. Try --precision float32, or "
                "another checkpoint."
            )
        if self.dtype == "float16":
            if max(-values.low, values.high) > float(np.finfo(np.float16).max):
                raise _unfit(self.path, f"from {values.low:.3g} to {values.high:.3g}")
            block = block.astype(np.float16)
            values = Moments.of(block)
        corner = [row if axis == self.axes.tilt else 0 for axis in range(3)]
        draft.write((at, run.data) for at, run in byte_ranges(self._file_shape, corner, block))
        return values


def check_precision(dtype: str, values: Moments, name: Path | str) -> None:
    least = max(_FLOAT16_MIN_DEVIATION, abs(values.mean) / _FLOAT16_MAX_OFFSET)
    if dtype == "float16" and values.deviation < least:
        raise _unfit(name, f"mean {values.mean:.3g}, deviation {values.deviation:.3g}")


def _unfit(name: Path | str, values: str) -> DdwError:
    return DdwError(
        f"float16 cannot hold the values of {name} ({values}). Use --output-dtype float32."
    )
