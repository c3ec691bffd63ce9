"""Running a model along Y within the memory that there is: as one stream, or else in slabs."""

import copy
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import functional

from ddw import heartbeat
from ddw.distributed.memory import MemoryBudget, freed_memory_limited
from ddw.errors import DdwError
from ddw.events import note
from ddw.models.model import Model, out_of_memory
from ddw.networks.streams import RowBuffer, Rows
from ddw.physics.placing import HOST, uploaded
from ddw.threads import made_ahead
from ddw.volumes.tiling import Tiling, Window, Windows, covered, run_tiles
from ddw.volumes.volume import cut, needed_for, offsets, reflected

_MIN_SLAB_ROWS = 32
_QUEUED_ROWS = 8  # between the halves of a stream, whose coarse levels give rows in bursts
_MAX_TILE_ELEMENTS = 2**31  # cuDNN indexes with 32 bits

OnProgress = Callable[[float], None]


class _Float16Overflow(Exception):
    """float16 ends at 65,504."""


@dataclass
class Runner:
    """For a volume of this `shape`."""

    model: Model
    budget: MemoryBudget
    tiling: Tiling
    batch_size: int | None
    shape: Sequence[int]
    _second_thread: ExitStack = field(default_factory=ExitStack)
    _on_host: bool = False  # whether the device has proved too small for whole planes
    _at_once: int = 0  # voxels in the network, in the last attempt
    _too_much: int = 0  # voxels at once that have run out of memory

    @property
    def device(self) -> torch.device:
        """Of whole planes: the model's, unless it has no room for them."""
        slab = self._bytes_per_row * (self._slab_rows(self.shape[1]) + self.tiling.margin)
        fits = self._in_one_stream or slab <= self.budget.device_slabs
        return self.model.device if fits and not self._on_host else HOST

    def input_rows(self, rows: range) -> range:
        """Those that the answer on `rows` depends on."""
        source = covered(self.tiling.windows(self.shape, rows, self._voxels_at_once)[1])
        if self.model.streams:
            return range(source.start, min(source.stop, self.shape[1]))
        return needed_for(source, self.shape[1])

    def answers(self, planes: Rows, rows: range, on_progress: OnProgress = lambda _: None) -> Rows:
        """On `rows`, from the (inputs, z, x) planes of their `input_rows`."""
        if self._in_one_stream:
            (z,), (y,), (x,) = self.tiling.windows(self.shape, rows, math.inf)
            for index, plane in enumerate(self._streamed(planes, z, y, x), 1):
                on_progress(index / len(rows))
                yield plane[None]
            return
        buffer = RowBuffer(planes, self.input_rows(rows).start)
        parts = cut(rows, self._slab_rows(len(rows)))
        for index, part in enumerate(parts):
            in_pieces = self._in_strips if self.model.streams else self._in_tiles

            def advance(fraction: float, done: int = index) -> None:
                on_progress((done + fraction) / len(parts))

            yield from in_pieces(buffer.rows(self.input_rows(part)), part, advance).unbind(2)

    def require_finite(self, answer: Tensor) -> Tensor:
        if self.model.dtype == torch.float16 and not answer.isfinite().all():
            raise _Float16Overflow
        return answer

    def retrying(
        self, slabs: list[range], compute: Callable[[list[range]], Iterable[Tensor]]
    ) -> Iterator[tuple[int, Tensor]]:
        """Each slab's first row and result. If the device fails, the rest is begun another way."""
        while slabs:
            try:
                with self._second_thread, freed_memory_limited():
                    for result in compute(slabs):
                        yield slabs[0].start, result
                        slabs = slabs[1:]
            except _Float16Overflow:
                self.model = copy.copy(self.model)
                self.model.dtype = torch.float32
            except (RuntimeError, MemoryError) as error:
                if not out_of_memory(error):
                    raise
                self._take_less()
            torch.cuda.empty_cache()

    def _take_less(self) -> None:
        if self.device != HOST:
            note("The GPU is short of memory, so the CPU prepares the slabs. That is slower.")
        elif 0 < self._at_once < (self._too_much or math.inf):
            note("Out of memory; going on with half as much at once.")
            self._too_much = self._at_once
        else:
            raise DdwError(
                f"{self.model.device} has too little memory for one tile. {self.tiling.advice}."
            )
        self._on_host = True

    def _streamed(self, planes: Iterable[Tensor], z: Window, y: Window, x: Window) -> Rows:
        """The kept (z, x) planes of a tile, which holds the mean past the volume's ends."""
        size, device = (len(z.source), len(x.source)), self.model.device
        self._at_once, home = math.prod(size), self.device

        def tile(plane: Tensor) -> Tensor:
            heartbeat.beat()
            part = plane[0, z.source.start : z.source.stop, x.source.start : x.source.stop]
            ends = 0, size[1] - part.shape[1], 0, size[0] - part.shape[0]
            return functional.pad(uploaded(part, device), ends)

        zeros = itertools.repeat(torch.zeros(size, device=device))
        tiles = itertools.islice(itertools.chain(map(tile, planes), zeros), len(y.source))
        answers = self.model.streamed(tiles, size, y.kept.start - y.source.start, self._handed_over)
        for answer in itertools.islice(answers, len(y.kept)):
            heartbeat.beat()
            yield answer[offsets(z.kept, z.source), offsets(x.kept, x.source)].to(home)

    def _handed_over(self, rows: Rows) -> Rows:
        """On the CPU, a stream makes its coarse features in a second thread."""
        if self.model.device != HOST:
            return rows
        self._second_thread.close()  # that of the strip before
        return self._second_thread.enter_context(closing(made_ahead(rows, _QUEUED_ROWS)))

    def _in_strips(self, planes: list[Tensor], rows: range, on_progress: OnProgress) -> Tensor:
        along_z, (y,), along_x = self._windows(rows)
        slab = planes[0].new_empty(1, self.shape[0], len(rows), self.shape[2])
        for index, (z, x) in enumerate(strips := list(itertools.product(along_z, along_x)), 1):
            for row, answer in enumerate(self._streamed(planes, z, y, x)):
                slab[0, z.kept.start : z.kept.stop, row, x.kept.start : x.kept.stop] = answer
            on_progress(index / len(strips))
        return slab

    @torch.no_grad()
    def _in_tiles(self, planes: list[Tensor], rows: range, on_progress: OnProgress) -> Tensor:
        """Past its ends, the volume is reflected."""
        windows, first, count = self._windows(rows), self.input_rows(rows).start, len(planes[0])
        box, tile = list(map(covered, windows)), self.tiling.voxels(windows)
        batch = self._batch(tile)
        self._at_once = batch * tile
        z, x = (reflected(box[axis], self.shape[axis], planes[0].device) for axis in (0, 2))

        def answer(index: int) -> Tensor:
            block = planes[0].new_empty([*map(len, box)])
            for place, row in enumerate(reflected(box[1], self.shape[1]).tolist()):
                block[:, place] = planes[row - first][index].index_select(0, z).index_select(1, x)

            def advance(fraction: float) -> None:
                on_progress((index + fraction) / count)

            return run_tiles(self._network, block, box, windows, batch, advance)

        return torch.stack([*map(answer, range(count))])

    def _network(self, tiles: Tensor) -> Tensor:
        return self.model.answer(tiles.to(self.model.device))

    @property
    def _in_one_stream(self) -> bool:
        needed = self.shape[0] * self.shape[2] * self.model.unet.floats_per_voxel
        return self.model.streams and not self._on_host and 4 * needed <= self.budget.stream

    @property
    def _bytes_per_row(self) -> int:
        """Of a slab: its inputs, their copy for the network, and the answers."""
        return (1 + 3 * self.model.shown_count(2)) * 4 * self.shape[0] * self.shape[2]

    def _slab_rows(self, height: int) -> int:
        """As many as memory allows, in slabs of about one size."""
        most = self.budget.slabs // self._bytes_per_row - self.tiling.margin
        count = math.ceil(height / max(most, _MIN_SLAB_ROWS))
        return self.tiling.step * math.ceil(height / count / self.tiling.step)

    def _windows(self, rows: range) -> Windows:
        batch = 1 if self._too_much or self.model.streams else self.batch_size or 1
        return self.tiling.windows(self.shape, rows, self._voxels_at_once // batch)

    @property
    def _voxels_at_once(self) -> int:
        floats = self.model.unet.floats_per_voxel
        allowed = self.budget.tiles // (floats * self.model.dtype.itemsize + 16)
        return min(allowed, _MAX_TILE_ELEMENTS // floats, self._too_much // 2 or allowed)

    def _batch(self, tile: int) -> int:
        if self.batch_size and not self._too_much:
            return self.batch_size
        gains = self.model.device.type == "cuda" and self.tiling.batches
        return max(1, min(self._voxels_at_once // tile, self.batch_size or (16 if gains else 1)))
