"""The ranks of one command: their shares of the work, and every collective between them."""

import os
import secrets
import shutil
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.utils.data import DistributedSampler

from ddw import pulse
from ddw.console import warn
from ddw.errors import DdwError, StorageError
from ddw.storage.atomic import make_folder, write_file

T = TypeVar("T")
R = TypeVar("R")

# The lifeline decides when a job has stalled; a collective may wait for as long as others work.
COLLECTIVE_TIMEOUT = timedelta(days=7)
VISIBILITY_SECONDS = 70.0  # NFS may remember for a minute that a file was absent
_NCCL_SHARED_BYTES = 2**29


class Share(DistributedSampler):
    """A rank's indices, without padding: every index belongs to exactly one rank."""

    def __init__(self, count: int, rank: int, size: int) -> None:
        super().__init__(range(count), size, rank, shuffle=False)  # type: ignore[arg-type]
        self._indices = range(rank, count, size)

    def __iter__(self) -> Iterator[int]:
        return iter(self._indices)

    def __len__(self) -> int:
        return len(self._indices)


def read_ahead(items: Iterable[T], read: Callable[[T], R], threads: int) -> Iterator[R]:
    """`read` of each item, in order.

    Threads rather than worker processes: they need no shared memory, and cannot outlive the rank.
    """
    if threads == 0:
        yield from map(read, items)
        return
    pending: deque[Future[R]] = deque()
    pool = ThreadPoolExecutor(threads)
    try:
        for item in items:
            pending.append(pool.submit(read, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


@dataclass(frozen=True)
class Team:
    """Collectives run over gloo on the CPU whatever the device; only gradients use NCCL.

    Every rank must call the methods from `barrier` on in the same order.
    """

    rank: int = 0
    size: int = 1
    device: torch.device = torch.device("cpu")  # noqa: RUF009
    local_size: int = 1  # ranks on this node
    started: float = field(default_factory=time.time)  # when the user gave the command

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def written_meanwhile(self, path: Path) -> bool:
        """Whether a command that ran beside this one wrote the file."""
        return path.exists() and path.stat().st_mtime >= self.started

    def warn_of_idle_gpus(self) -> None:
        if self.leads and self.device.type == "cpu" and torch.cuda.is_available():
            warn("A GPU is visible, but this runs on the CPU. Give --gpu 0 to use it.")

    def share(self, items: Sequence[T]) -> list[T]:
        return [items[index] for index in Share(len(items), self.rank, self.size)]

    def loader(self, items: Sequence[T], read: Callable[[T], R], threads: int = 0) -> Iterator[R]:
        """Read this rank's share of the items. All work that writes goes through here."""
        for result in read_ahead(self.share(items), read, threads):
            pulse.beat()
            yield result

    def barrier(self) -> None:
        if self.size > 1:
            dist.barrier()

    def sum(self, values: Sequence[float]) -> list[float]:
        """All-reduce in float64."""
        total = torch.tensor(values, dtype=torch.float64, device="cpu")
        if self.size > 1:
            dist.all_reduce(total)
        return total.tolist()

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def tell(self, value: Any) -> Any:
        """The leader's value, on every rank."""
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values)
        return values[0]

    def each(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result. If one meets a DdwError, all raise it, and so stay in step."""
        return [_unwrapped(outcome) for outcome in self.gather(_outcome(work))]

    def lead(self, work: Callable[[], T]) -> T:
        """The leader works, and every rank gets its result or its DdwError."""
        return _unwrapped(self.tell(_outcome(work) if self.leads else None))

    def spread(self, items: Sequence[T], work: Callable[[T], R]) -> list[R]:
        """`work` on each item by one rank; all the results, in order, on every rank."""
        shares = self.each(lambda: list(self.loader(items, work)))
        return [shares[index % self.size][index // self.size] for index in range(len(items))]

    @contextmanager
    def holding(self, make: Callable[[], AbstractContextManager[T]]) -> Iterator[T | None]:
        """The leader enters a context, such as a lease, for the whole team."""
        with ExitStack() as stack:
            held: list[T] = []
            self.lead(lambda: held.append(stack.enter_context(make())))
            yield held[0] if held else None
            self.barrier()

    def require_shared(self, folder: Path, option: str) -> None:
        """Refuse a folder that is not the same one for every rank."""
        if self.size == 1:
            return
        probe = folder / self.lead(lambda: f".ddw-probe-{secrets.token_hex(8)}")
        self.lead(lambda: write_file(make_folder(folder) / probe.name, b""))

        def look() -> None:
            if not (folder.is_dir() and await_file(probe)):
                raise _not_shared(folder, option)

        try:
            self.each(look)
        finally:
            if self.leads:
                probe.unlink()

    def require_same(self, look: Callable[[], str], folder: Path, option: str) -> None:
        """Refuse a folder, perhaps a read-only one, in which the ranks find different things."""

        def attempt() -> str | None:
            with suppress(DdwError):
                return look()
            return None

        if self.size > 1 and len(set(self.gather(attempt()))) > 1:
            raise _not_shared(folder, option)

    def gradient_group(self, backend: str) -> Any:
        nccl = self.device.type == "cuda" and backend == "nccl"
        if not nccl:
            return None
        if any(self.gather(shutil.disk_usage("/dev/shm").free < _NCCL_SHARED_BYTES)):
            os.environ.setdefault("NCCL_SHM_DISABLE", "1")  # Docker gives 64 MB
        return dist.new_group(backend="nccl", timeout=COLLECTIVE_TIMEOUT)


def _outcome(work: Callable[[], T]) -> T | DdwError:
    try:
        return work()
    except DdwError as error:
        return error


def _unwrapped(outcome: T | DdwError) -> T:
    if isinstance(outcome, DdwError):
        raise outcome
    return outcome


def _not_shared(folder: Path, option: str) -> StorageError:
    return StorageError(
        f"The ranks do not all see the same {folder}. "
        f"Set {option} to a folder that all nodes share."
    )


def await_file(path: Path) -> bool:
    """Wait for a file that another node has written."""
    deadline = time.monotonic() + VISIBILITY_SECONDS
    while not path.exists():
        if time.monotonic() > deadline:
            return False
        pulse.beat()
        time.sleep(0.2)
        list(path.parent.glob(path.name + "*"))  # a listing renews NFS's view of the folder
    return True


def average_in_float64(_: Any, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """A DDP hook whose result does not depend on how gradients fall into buckets.

    DDP regroups them after a process's first step, which would make a resumed fit round
    differently from an unbroken one.
    """
    work = dist.all_reduce(bucket.buffer().double(), async_op=True)
    assert work is not None
    return work.get_future().then(lambda done: (done.value()[0] / dist.get_world_size()).float())
