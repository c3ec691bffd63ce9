"""The ranks of one command: their shares of the work, and every collective between them."""

import os
import secrets
import shutil
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ddw import heartbeat
from ddw.distributed import gpus
from ddw.distributed.loader import UnpaddedSampler, partitioned_loader
from ddw.errors import DdwError, StorageError
from ddw.events import note, warn
from ddw.storage.atomic import make_folder, write_file
from ddw.threads import read_ahead

T = TypeVar("T")
R = TypeVar("R")

# The watchdog decides when a job has stalled; a collective may wait for as long as others work.
COLLECTIVE_TIMEOUT = timedelta(days=7)
VISIBILITY_SECONDS = 70.0  # NFS may remember for a minute that a file was absent
_NCCL_SHARED_BYTES = 2**29


@dataclass(frozen=True)
class World:
    """Collectives run over gloo on the CPU whatever the device; only gradients use NCCL.

    Every rank must call the methods from `barrier` on in the same order.
    """

    rank: int = 0
    size: int = 1
    device: torch.device = torch.device("cpu")  # noqa: RUF009
    local_size: int = 1  # ranks on this node
    started: float = field(default_factory=time.time)  # when the user gave the command
    _groups: dict[str, Any] = field(default_factory=dict, compare=False)

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def written_meanwhile(self, path: Path) -> bool:
        """Whether a command that ran beside this one wrote the file."""
        return path.exists() and path.stat().st_mtime >= self.started

    def warn_of_idle_gpus(self) -> None:
        if self.is_rank_zero and self.device.type == "cpu" and torch.cuda.is_available():
            warn("A GPU is visible, but this runs on the CPU. Give --gpu 0 to use it.")

    def share(self, items: Sequence[T]) -> list[T]:
        return [items[index] for index in UnpaddedSampler(len(items), self.rank, self.size)]

    def loader(self, items: Sequence[T], read: Callable[[T], R], threads: int = 0) -> Iterator[R]:
        """Read this rank's share of the items. All work that writes goes through here."""
        for result in read_ahead(partitioned_loader(items, self.rank, self.size), read, threads):
            heartbeat.beat()
            yield result

    def barrier(self) -> None:
        if self.size > 1:
            dist.barrier()

    def all_reduce(self, values: Sequence[float]) -> list[float]:
        """The sums over all ranks, in float64."""
        total = torch.tensor(values, dtype=torch.float64, device="cpu")
        if self.size > 1:
            dist.all_reduce(total)
        return total.tolist()

    def all_gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def broadcast(self, value: Any) -> Any:
        """Rank 0's value, on every rank."""
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values)
        return values[0]

    def on_every_rank(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result. If one meets a DdwError, all raise it, and so stay in step."""
        return [_unwrapped(outcome) for outcome in self.all_gather(_outcome(work))]

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        """Rank 0 works, and every rank gets its result or its DdwError."""
        return _unwrapped(self.broadcast(_outcome(work) if self.is_rank_zero else None))

    def map_partitioned(
        self, items: Sequence[T], work: Callable[[T], R], threads: int = 0
    ) -> list[R]:
        """`work` on each item by one rank; all the results, in order, on every rank."""
        shares = self.on_every_rank(lambda: list(self.loader(items, work, threads)))
        return [shares[index % self.size][index // self.size] for index in range(len(items))]

    @contextmanager
    def holding(self, make: Callable[[], AbstractContextManager[T]]) -> Iterator[T | None]:
        """Rank 0 enters a context, such as a lease, for all ranks."""
        with ExitStack() as stack:
            held: list[T] = []
            self.on_rank_zero(lambda: held.append(stack.enter_context(make())))
            yield held[0] if held else None
            self.barrier()

    def require_shared(self, folder: Path, option: str) -> None:
        """Refuse a folder that is not the same one for every rank."""
        if self.size == 1:
            return
        probe = folder / self.on_rank_zero(lambda: f".ddw-probe-{secrets.token_hex(8)}")
        self.on_rank_zero(lambda: write_file(make_folder(folder) / probe.name, b""))

        def look() -> None:
            if not (folder.is_dir() and await_file(probe)):
                raise _not_shared(folder, option)

        try:
            self.on_every_rank(look)
        finally:
            if self.is_rank_zero:
                probe.unlink()

    def require_same(self, look: Callable[[], str], folder: Path, option: str) -> None:
        """Refuse a folder, perhaps a read-only one, in which the ranks find different things."""

        def attempt() -> str | None:
            with suppress(DdwError):
                return look()
            return None

        if self.size > 1 and len(set(self.all_gather(attempt()))) > 1:
            raise _not_shared(folder, option)

    def gradient_group(self, backend: str) -> Any:
        """NCCL's group, tried once; None stands for gloo."""
        if self.size == 1 or self.device.type != "cuda" or backend != "nccl":
            return None
        if backend not in self._groups:
            self._groups[backend] = None if self._gpus_are_isolated() else self._nccl_group()
        return self._groups[backend]

    def _gpus_are_isolated(self) -> bool:
        """NCCL fails on a GPU of its own node that a cgroup hides from it."""
        host, seen = socket.gethostname(), gpus.visible()
        cards = self.all_gather((host, gpus.identity(self.device.index)))
        hidden = any(other == host and card not in seen for other, card in cards)
        if isolated := any(self.all_gather(hidden)):
            note(
                "The tasks cannot see each other's GPUs, so gradients go through gloo. "
                "NCCL is faster: ask for --gres=gpu:N instead of --gpus-per-task."
            )
        return isolated

    def _nccl_group(self) -> Any:
        if any(self.all_gather(shutil.disk_usage("/dev/shm").free < _NCCL_SHARED_BYTES)):
            os.environ.setdefault("NCCL_SHM_DISABLE", "1")  # Docker gives 64 MB
        try:
            group = dist.new_group(backend="nccl", timeout=COLLECTIVE_TIMEOUT)
            probe = torch.ones(1, device=self.device)
            dist.all_reduce(probe, group=group)  # NCCL connects only now
            float(probe)
        except RuntimeError as error:
            cause = str(error).strip().splitlines()[-1]
            raise DdwError(
                f"NCCL cannot connect the GPUs ({cause}). Give --distributed-backend gloo, or "
                "set NCCL_DEBUG=INFO to see why."
            ) from error
        return group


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
        heartbeat.beat()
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
