"""SIGTERM, SIGUSR1, SIGHUP and Ctrl-C: end the command at once, or ask a fit to save and stop."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ddw.errors import Interrupted

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)


@contextmanager
def handled(handler: Callable[[int], None]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    stops = [stop for stop in STOP_SIGNALS if not (nohup and stop == signal.SIGHUP)]
    before = [signal.signal(stop, lambda number, _: handler(number)) for stop in stops]
    try:
        yield
    finally:
        for stop, previous in zip(stops, before, strict=True):
            signal.signal(stop, signal.SIG_DFL if previous is None else previous)


class _Signalled(BaseException):
    """Not an Exception, so that nothing on its way out takes it for a damaged file."""


def stopped_by(number: int) -> Interrupted:
    return Interrupted(f"Stopped by {signal.Signals(number).name}.")


def _interrupt(number: int) -> None:
    raise _Signalled(number)


@contextmanager
def interruptible() -> Iterator[None]:
    """A stop signal ends the block with Interrupted."""
    try:
        with handled(_interrupt):
            yield
    except _Signalled as signalled:
        raise stopped_by(*signalled.args) from None


class StopRequest:
    """A flag for a handler to set. Ctrl-C a second time does not wait."""

    def __init__(self) -> None:
        self.signal = 0
        self._since = 0.0

    def set(self, number: int) -> None:
        # One Ctrl-C arrives twice, from the terminal and from the launcher.
        if self.signal and number == signal.SIGINT and time.monotonic() - self._since > 2:
            _interrupt(number)
        if not self.signal:
            self.signal, self._since = number, time.monotonic()
