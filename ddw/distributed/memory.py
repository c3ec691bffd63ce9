"""How much memory a rank may use for tiles, slabs and subtomograms."""

import ctypes
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from threading import Event, Thread
from typing import Self

import psutil
import torch

from ddw.distributed.world import World
from ddw.events import warn

# On a CPU, larger tiles than this gain little, and cost the other users of a shared node.
_CPU_TILE_BYTES = 640 * 2**20
_CPU_SLAB_BYTES = 640 * 2**20
_GPU_SLAB_BYTES = 4 * 2**30
_CPU_RESIDENT_BYTES = 2**30
_PROGRAM_BYTES = 400 * 2**20
_CUDA_PROGRAM_BYTES = 3 * 2**30  # with the libraries of CUDA and NCCL; an estimate
_LARGE_PROCESS_BYTES, _MOST_GROWTH = 1400 * 2**20, 64 * 2**20
_WATCH_SECONDS = 0.02  # a stream of large planes touches up to 1 GiB of freed blocks a second
_M_ARENA_MAX = -8  # as in malloc.h
_ROWS_HELD = 700  # by a stream through the general model, and by its reading and writing


def peak_host_bytes(shape: Sequence[int], device_type: str) -> int:
    """About the most that one process holds while it restores a volume in one stream."""
    if device_type == "cuda":
        return _CUDA_PROGRAM_BYTES + min(_GPU_SLAB_BYTES, 16 * math.prod(shape))
    return 2 * _PROGRAM_BYTES + 4 * _ROWS_HELD * shape[0] * shape[2]


def warn_if_short(world: World) -> None:
    """A job that passes its limit is killed without a word, so say so beforehand."""
    if (limit := _limit()) < world.local_size * _CUDA_PROGRAM_BYTES:
        wanted = (_CUDA_PROGRAM_BYTES + _GPU_SLAB_BYTES) // 2**30 + 1
        warn(
            f"This job may use {limit / 2**30:.1f} GiB of memory for {world.local_size} GPU(s) on "
            f"this node, which may be too little. Ask for more, such as --mem-per-gpu={wanted}G."
        )


@dataclass(frozen=True)
class MemoryBudget:
    """In bytes: for the network's work on the device, for slabs, and the most of those on a GPU.

    Filtering a slab takes up to twice as much again, so it gets a small share of a GPU.
    """

    tiles: int
    slabs: int
    device_slabs: int = 0
    stream: int = 0  # on the device, for a stream of whole planes, which needs none of the others

    @classmethod
    def of(cls, world: World) -> Self:
        """The least that any rank has, so that all cut a volume alike."""
        cuda = world.device.type == "cuda"
        programs = world.local_size * _CUDA_PROGRAM_BYTES if cuda else 0
        host = _free_on_host(programs) // (2 * world.local_size)
        if cuda:
            free = torch.cuda.mem_get_info(world.device)[0]
            own = free // 2, min(host, _GPU_SLAB_BYTES, free // 8), free // 7, free * 3 // 4
        else:
            own = min(host // 2, _CPU_TILE_BYTES), min(host, _CPU_SLAB_BYTES), 0, host * 3 // 2
        return cls(*map(min, zip(*world.all_gather(own), strict=True)))


def resident_bytes(world: World) -> int:
    """How much of the device's memory a fit may fill with subtomograms."""
    if world.device.type == "cuda":
        return torch.cuda.mem_get_info(world.device)[0] // 3
    return min(_free_on_host() // (4 * world.local_size), _CPU_RESIDENT_BYTES)


def share_freed_memory() -> None:
    """Among this process's threads. glibc would keep the freed blocks of each thread apart."""
    with suppress(AttributeError):
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


@contextmanager
def freed_memory_limited() -> Iterator[None]:
    """glibc keeps freed blocks, and those of many sizes add up to most of a GiB.

    A thread gives them back whenever the process is large and has grown, though that slows it down.
    """
    process, ended = psutil.Process(), Event()

    def watch() -> None:
        needed = 0
        while not ended.wait(_WATCH_SECONDS):
            if process.memory_info().rss > max(needed + _MOST_GROWTH, _LARGE_PROCESS_BYTES):
                with suppress(AttributeError):
                    ctypes.CDLL(None).malloc_trim(0)
                needed = process.memory_info().rss

    Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        ended.set()


def _free_on_host(programs: int = 0) -> int:
    """What is available, within a limit that the `programs` themselves count against."""
    return max(0, min(int(psutil.virtual_memory().available), _limit() - programs))


def _limit() -> int:
    """The machine's memory, or what SLURM or a container allows of it."""
    limits = [int(psutil.virtual_memory().total)]
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            group = Path(line.split(":", 2)[2].lstrip("/"))
            for folder in (group, *group.parents):
                for file in (folder / "memory.max", "memory" / folder / "memory.limit_in_bytes"):
                    with suppress(OSError, ValueError):
                        limits.append(int(Path("/sys/fs/cgroup", file).read_text()))
    return min(limits)
