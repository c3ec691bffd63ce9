"""Being one rank of a job: take a device, join the others, run the stage, fail together."""

import json
import os
import socket
import sys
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

from ddw import console
from ddw.errors import DdwError, Interrupted, SettingsError
from ddw.parallel import failures, signals
from ddw.parallel.job import Job
from ddw.parallel.lifeline import Abort, Lifeline
from ddw.parallel.team import COLLECTIVE_TIMEOUT, Team
from ddw.parallel.topology import Seat

_MIN_JOIN_SECONDS = 120.0


@dataclass(frozen=True)
class Rank:
    job: Job
    seat: Seat
    meeting: Path | None = None  # the supervisor's folder, if one started this rank

    def run(self, abort: Abort | None) -> Any:
        """The stage's result. With `abort`, a stall or a peer's failure ends the process."""
        module, _, name = self.job.stage.partition(":")
        with signals.interruptible():
            stage: Callable[[Any, Team], Any] = getattr(import_module(module), name)
            quiet = self.seat.rank > 0 or not self.job.settings.verbose
            with self._joined() as team, console.command(quiet), self._watched(team, abort):
                try:
                    with signals.interruptible():
                        _require_one_job(self.job, team)
                        return stage(self.job.settings, team)
                except Interrupted as error:
                    raise Interrupted(f"{error} {self.job.again}") from None

    @contextmanager
    def _watched(self, team: Team, abort: Abort | None) -> Iterator[None]:
        if abort is None:
            yield
            return
        address = self.seat.address or "127.0.0.1"
        with self._meeting():
            lifeline = Lifeline.connect(team, address, self.job.settings.stall_timeout, abort)
        try:
            yield
            team.barrier()
        except BaseException as error:
            if team.size > 1:
                lifeline.fail(error)
            raise
        finally:
            lifeline.close()

    @contextmanager
    def _joined(self) -> Iterator[Team]:
        seat = self.seat
        device = _device(seat.gpu if self.job.computes else None)
        team = Team(seat.rank, seat.size, device, seat.local_size, self.job.started)
        if seat.size == 1:
            yield team
            return
        if (
            "OMP_NUM_THREADS" not in os.environ
        ):  # without it, Lightning would give each rank all cores
            os.environ["OMP_NUM_THREADS"] = str(_threads(seat))
            torch.set_num_threads(_threads(seat))
        with self._meeting():
            if interface := _interface(seat):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            dist.init_process_group(
                "gloo",
                store=self._store(),
                rank=seat.rank,
                world_size=seat.size,
                timeout=COLLECTIVE_TIMEOUT,
            )
        try:
            yield team
        finally:
            dist.destroy_process_group()

    @contextmanager
    def _meeting(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, OSError) as error:
            raise failures.RankCrashed(
                f"The {self.seat.size} ranks could not meet on {self.seat.address or 'this node'} "
                f"({str(error).partition(chr(10))[0]}). Check that all were started, or set "
                "MASTER_ADDR, MASTER_PORT and GLOO_SOCKET_IFNAME."
            ) from error

    def _store(self) -> dist.Store:
        """Returns once all ranks are there, so that a missing one cannot hang the rest."""
        seat = self.seat
        patience = timedelta(seconds=max(self.job.settings.stall_timeout, _MIN_JOIN_SECONDS))
        store: dist.Store
        if seat.address is None:
            store = dist.FileStore(f"{self.meeting}/store", seat.size)
        else:
            hosts = seat.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
            store = dist.TCPStore(
                seat.address,
                seat.port,
                None,
                hosts,
                patience,
                wait_for_workers=False,
                multi_tenant=True,
            )
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        meetings = store.add(f"ddw/{attempt}/meetings/{seat.rank}", 1)
        store = dist.PrefixStore(f"ddw/{attempt}/{meetings}", store)
        store.set(f"here/{seat.rank}", "1")
        store.wait([f"here/{rank}" for rank in range(seat.size)], patience)
        return store


def _interface(seat: Seat) -> str | None:
    """The network that leads to rank 0. Left to itself, gloo takes that of the host's name."""
    own = "127.0.0.1"
    if seat.size > seat.local_size:
        with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
            probe.connect((seat.address, seat.port))  # chooses a route, and sends nothing
            own = probe.getsockname()[0]
        if own.startswith("127."):
            return None
    cards = psutil.net_if_addrs().items()
    return next((name for name, entries in cards if own in (e.address for e in entries)), None)


def _device(gpu: int | None) -> torch.device:
    if gpu is None:
        return torch.device("cpu")
    if gpu >= (count := torch.cuda.device_count()):
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        seen = f"{count} GPU(s) on {socket.gethostname()}"
        seen += f" (CUDA_VISIBLE_DEVICES={visible})" if visible is not None else ""
        fix = f"Give ids from 0 to {count - 1}" if count else "Leave it out to use the CPU"
        raise SettingsError(
            f"--gpu names GPU {gpu}, but torch {torch.__version__} sees {seen}. {fix}, or ask "
            f"your scheduler for more (--gres=gpu:{gpu + 1})."
        )
    torch.cuda.set_device(gpu)
    return torch.device("cuda", gpu)


def _require_one_job(job: Job, team: Team) -> None:
    if len(set(team.gather(job.stage + job.settings.model_dump_json(exclude={"gpu"})))) > 1:
        raise SettingsError(
            "The tasks of one srun or torchrun work together, but these were given different "
            "commands. Give all the same, or start each with its own `srun --ntasks=1`."
        )
    if job.exclusive and team.device.type == "cuda":
        cards = team.gather(str(torch.cuda.get_device_properties(team.device).uuid))
        if len(set(cards)) < len(cards):
            raise SettingsError(
                f"{len(cards)} ranks were given only {len(set(cards))} GPU(s). Start one task "
                "for each GPU (--ntasks-per-node), and name them all in --gpu."
            )


def _threads(seat: Seat) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, (cores or 1) // seat.local_size)


def show_and_exit(error: DdwError, shows: bool) -> NoReturn:
    """How a rank ends that has no supervisor of ours."""
    if shows:
        print(console.ending(error, isinstance(error, Interrupted)), file=sys.stderr, flush=True)
    else:
        time.sleep(0.5)  # the launcher ends all ranks with the first, so let the one that shows go
    if path := os.environ.get("TORCHELASTIC_ERROR_FILE"):  # torchrun prints this last
        details = {"py_callstack": str(error), "timestamp": str(int(time.time()))}
        with suppress(OSError):
            Path(path).write_text(
                json.dumps({"message": {"message": str(error), "extraInfo": details}})
            )
    os._exit(error.exit_code)
