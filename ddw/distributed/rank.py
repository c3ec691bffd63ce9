"""Being one rank of a job: take a device, join the others, run the stage, fail together."""

import json
import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

import psutil
import torch
import torch.distributed as dist

from ddw.distributed import failures, gpus, signals
from ddw.distributed.job import Job
from ddw.distributed.memory import share_freed_memory, warn_if_short
from ddw.distributed.topology import RankInfo, threads_for
from ddw.distributed.watchdog import Abort, Watchdog
from ddw.distributed.world import COLLECTIVE_TIMEOUT, World
from ddw.errors import DdwError, Interrupted, SettingsError
from ddw.events import listening

_MIN_JOIN_SECONDS = 120.0


@dataclass(frozen=True)
class Rank:
    job: Job
    info: RankInfo
    meeting: Path | None = None  # the supervisor's folder, if one started this rank

    def run(self, abort: Abort | None) -> Any:
        """The stage's result. With `abort`, a stall or a peer's failure ends the process."""
        if abort:  # a caller's own process is left as it is
            share_freed_memory()
        module, _, name = self.job.stage.partition(":")
        with signals.interruptible():
            stage: Callable[[Any, World], Any] = getattr(import_module(module), name)
            quiet = self.info.rank > 0 or not self.job.settings.verbose
            with (
                self._joined() as world,
                listening(self.job.listener(quiet)),
                self._watched(world, abort),
            ):
                try:
                    with signals.interruptible():
                        _require_one_job(self.job, world)
                        _take_gpus(world, self.job.exclusive)
                        _share_cores(world)
                        return stage(self.job.settings, world)
                except Interrupted as error:
                    raise Interrupted(f"{error} {self.job.again}") from None

    @contextmanager
    def _watched(self, world: World, abort: Abort | None) -> Iterator[None]:
        if abort is None:
            yield
            return
        address = self.info.address or "127.0.0.1"
        with self._meeting():
            watchdog = Watchdog.connect(world, address, self.job.settings.stall_timeout, abort)
        try:
            yield
            world.barrier()
        except BaseException as error:
            if world.size > 1:
                watchdog.fail(error)
            raise
        finally:
            watchdog.close()

    @contextmanager
    def _joined(self) -> Iterator[World]:
        info = self.info
        on_gpu = self.job.computes and info.gpu is not None
        device = torch.device(f"cuda:{info.gpu}" if on_gpu else "cpu")
        world = World(info.rank, info.size, device, info.local_size, self.job.started)
        if info.size == 1:
            yield world
            return
        with self._meeting():
            if interface := _interface(info):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            dist.init_process_group(
                "gloo",
                store=self._store(),
                rank=info.rank,
                world_size=info.size,
                timeout=COLLECTIVE_TIMEOUT,
            )
        try:
            yield world
        finally:
            dist.destroy_process_group()

    @contextmanager
    def _meeting(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, OSError) as error:
            raise failures.RankCrashed(
                f"The {self.info.size} ranks could not meet on {self.info.address or 'this node'} "
                f"({str(error).partition(chr(10))[0]}). Check that all were started, or set "
                "MASTER_ADDR, MASTER_PORT and GLOO_SOCKET_IFNAME."
            ) from error

    def _store(self) -> dist.Store:
        """Returns once all ranks are there, so that a missing one cannot hang the rest."""
        info = self.info
        patience = timedelta(seconds=max(self.job.settings.stall_timeout, _MIN_JOIN_SECONDS))
        store: dist.Store
        if info.address is None:
            store = dist.FileStore(f"{self.meeting}/store", info.size)
        else:
            hosts = info.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
            store = dist.TCPStore(
                info.address,
                info.port,
                None,
                hosts,
                patience,
                wait_for_workers=False,
                multi_tenant=True,
            )
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        meetings = store.add(f"ddw/{attempt}/meetings/{info.rank}", 1)
        store = dist.PrefixStore(f"ddw/{attempt}/{meetings}", store)
        store.set(f"here/{info.rank}", "1")
        store.wait([f"here/{rank}" for rank in range(info.size)], patience)
        return store


def _interface(info: RankInfo) -> str | None:
    """The network that leads to rank 0. Left to itself, gloo takes that of the host's name."""
    own = "127.0.0.1"
    if info.size > info.local_size:
        with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
            probe.connect((info.address, info.port))  # chooses a route, and sends nothing
            own = probe.getsockname()[0]
        if own.startswith("127."):
            return None
    cards = psutil.net_if_addrs().items()
    return next((name for name, entries in cards if own in (e.address for e in entries)), None)


def _require_one_job(job: Job, world: World) -> None:
    if len(set(world.all_gather(job.stage + job.settings.model_dump_json(exclude={"gpu"})))) > 1:
        raise SettingsError(
            "The tasks of one srun or torchrun work together, but these were given different "
            "commands. Give all the same, or start each with its own `srun --ntasks=1`."
        )
    if len(set(world.all_gather(world.device.type))) > 1:
        raise SettingsError(
            "Some tasks have a GPU and others have none. Ask for a GPU for each task "
            "(--gpus-per-task=1), or for the same GPUs on each node (--gres=gpu:4)."
        )


def _take_gpus(world: World, exclusive: bool) -> None:
    if world.device.type != "cuda":
        return
    world.on_every_rank(lambda: gpus.take(world.device))
    warn_if_short(world)
    cards = world.all_gather(gpus.identity(world.device.index))
    if exclusive and len(set(cards)) < len(cards):
        raise SettingsError(
            f"{len(cards)} ranks were given only {len(set(cards))} GPU(s). Start one task "
            "for each GPU (--ntasks-per-node), and name them all in --gpu."
        )


def _share_cores(world: World) -> None:
    if world.size == 1:
        return
    affinity = getattr(os, "sched_getaffinity", lambda _: range(os.cpu_count() or 1))
    cores = world.all_gather((socket.gethostname(), frozenset(affinity(0))))
    if "OMP_NUM_THREADS" not in os.environ:  # without it, Lightning would choose a count itself
        os.environ["OMP_NUM_THREADS"] = str(threads_for(world.rank, cores, os.environ))
        torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))


def show_and_exit(job: Job, error: DdwError, shows: bool) -> NoReturn:
    """How a rank ends that has no supervisor of ours."""
    if shows:
        job.show_error(error)
    else:
        time.sleep(0.5)  # the launcher ends all ranks with the first, so let the one that shows go
    if path := os.environ.get("TORCHELASTIC_ERROR_FILE"):  # torchrun prints this last
        details = {"py_callstack": str(error), "timestamp": str(int(time.time()))}
        with suppress(OSError):
            Path(path).write_text(
                json.dumps({"message": {"message": str(error), "extraInfo": details}})
            )
    os._exit(error.exit_code)
