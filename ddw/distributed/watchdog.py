"""Failing together: a socket from each rank to rank 0, watched by a thread.

A rank that raises sends its error, one that is killed closes its socket, and one that works
sends a heartbeat. Rank 0 passes the first failure on to all. None of this waits on a collective, so
it works while the main threads are stuck in one.
"""

import secrets
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import NoReturn, Self

from ddw import heartbeat
from ddw.distributed import failures
from ddw.distributed.world import World
from ddw.errors import DdwError

_TICK_SECONDS = 0.25
_GRACE_SECONDS = 3.0
_WORKING, _IDLE, _DONE = b"working", b"idle", b"done"

# Ends this process over an error; the flag tells whether it is this rank's turn to show it.
Abort = Callable[[DdwError, bool], NoReturn]


class Watchdog:
    def __init__(
        self, rank: int, peers: dict[Connection, int], timeout: float, abort: Abort
    ) -> None:
        self._rank, self._peers, self._timeout, self._abort = rank, peers, timeout, abort
        self._own_failure: bytes | None = None
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    @classmethod
    def connect(cls, world: World, address: str, timeout: float, abort: Abort) -> Self:
        if world.size == 1:
            return cls(0, {}, timeout, abort)
        if not world.is_rank_zero:
            port, secret = world.all_gather((0, b""))[0]
            line = socket.create_connection((address, port))
            line.sendall(secret + world.rank.to_bytes(4))
            return cls(world.rank, {Connection(line.detach()): 0}, timeout, abort)
        secret, peers = secrets.token_bytes(16), dict[Connection, int]()
        local = address == "127.0.0.1"
        dual = socket.has_dualstack_ipv6() and not local
        family = socket.AF_INET6 if dual else socket.AF_INET
        where = (address if local else "", 0)
        with socket.create_server(where, family=family, dualstack_ipv6=dual) as server:
            server.settimeout(timeout)
            world.all_gather((server.getsockname()[1], secret))
            while len(peers) < world.size - 1:
                with server.accept()[0] as line, suppress(TimeoutError):
                    line.settimeout(30)
                    greeting = line.recv(20, socket.MSG_WAITALL)
                    if secrets.compare_digest(greeting[:16], secret):
                        line.setblocking(True)
                        peers[Connection(line.detach())] = int.from_bytes(greeting[16:])
        return cls(0, peers, timeout, abort)

    def fail(self, error: BaseException) -> None:
        """End every rank, with this error unless another came first."""
        if not isinstance(error, DdwError):
            time.sleep(4 * _TICK_SECONDS)  # a broken collective is the echo of another's death
        self._own_failure = failures.encoded(error, self._rank)
        self._thread.join()

    def close(self) -> None:
        self._closing.set()
        self._thread.join()

    def _watch(self) -> None:
        # Time is counted in ticks, so that a job that was suspended as a whole has not stalled.
        beats, idle_ticks, waited_ticks = heartbeat.count(), 0, 0
        heard = dict.fromkeys(self._peers.values(), 0)
        while not self._closing.wait(_TICK_SECONDS):
            working, beats = heartbeat.count() != beats, heartbeat.count()
            others_working = self._listen(heard)
            idle_ticks = 0 if working or others_working else idle_ticks + 1
            if self._own_failure is not None:
                if self._rank == 0 or waited_ticks * _TICK_SECONDS > _GRACE_SECONDS:
                    self._end(self._own_failure, shows=True)
                waited_ticks += 1
                self._send(self._own_failure)
            elif idle_ticks * _TICK_SECONDS > self._timeout + (self._rank > 0) * _GRACE_SECONDS:
                silent = [rank for rank, ticks in heard.items() if ticks > 4]
                detail = f", and rank {silent[0]} does not answer" if silent else ""
                self._end(failures.encoded(failures.stalled(self._timeout, detail), 0), shows=True)
            else:
                self._send(
                    _WORKING if working or (others_working and self._rank == 0) else _IDLE, heard
                )
        self._send(_DONE)

    def _listen(self, silent_ticks: dict[int, int]) -> bool:
        working = False
        for rank in silent_ticks:
            silent_ticks[rank] += 1
        while self._peers and (ready := wait(list(self._peers), 0)):
            for line in ready:
                assert isinstance(line, Connection)
                rank = self._peers[line]
                try:
                    message = line.recv_bytes()
                except (EOFError, OSError):
                    self._end(failures.encoded(failures.vanished(rank), rank), self._rank <= 1)
                silent_ticks[rank] = 0
                working |= message == _WORKING
                if message == _DONE:
                    del self._peers[line]
                elif message not in (_WORKING, _IDLE):
                    self._end(message, shows=self._rank == 0)
        return working

    def _send(self, message: bytes, silent_ticks: dict[int, int] | None = None) -> None:
        for line, rank in self._peers.items():
            if silent_ticks is None or silent_ticks[rank] < 100:  # or its buffer would fill
                with suppress(OSError):
                    line.send_bytes(message)

    def _end(self, failure: bytes, shows: bool) -> NoReturn:
        if self._rank == 0:
            self._send(failure)
        self._abort(failures.decoded(failure), shows)
