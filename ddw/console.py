"""Prints a command's events. Answers go to standard output, and all else to standard error."""

import os
import sys
import time
from contextlib import suppress
from typing import TextIO

from tqdm import tqdm

from ddw.errors import DdwError, Interrupted
from ddw.events import Advance, Event

LOG_LINE_SECONDS = 30.0


class Console:
    """A listener that shows each warning once. `silent` hides notes and progress."""

    def __init__(self, silent: bool = False) -> None:
        self._silent = silent
        self._warned: set[str] = set()
        self._meters: dict[int, _Meter] = {}

    def __call__(self, event: Event) -> None:
        if isinstance(event, Advance):
            if not self._silent:
                self._advance(event)
        elif event.kind == "answer":
            _write(event.text, sys.stdout)
        elif event.kind == "warning" and event.text not in self._warned:
            self._warned.add(event.text)
            _write(f"Warning: {event.text}", sys.stderr)
        elif event.kind == "note" and not self._silent:
            _write(event.text, sys.stderr)

    def _advance(self, event: Advance) -> None:
        if event.fraction is None:
            self._meters.pop(event.work).close()
        elif event.work in self._meters:
            self._meters[event.work].show(event.fraction, event.detail)
        else:
            self._meters[event.work] = _Meter(event.title, event.fraction)


def show_error(error: DdwError) -> None:
    """A command's last words."""
    _write(str(error) if isinstance(error, Interrupted) else f"Error: {error}", sys.stderr)


def printable(text: str) -> str:
    """The text with control characters escaped, so that a file name cannot steer a terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def _write(text: str, stream: TextIO | None) -> None:
    """A closed pipe or a lost terminal ends the messages, and not the work."""
    if stream is None:  # it was closed before the command started
        return
    try:
        tqdm.write(printable(text), file=stream)
        stream.flush()
    except OSError:
        with open(os.devnull, "w") as nowhere, suppress(OSError):
            os.dup2(nowhere.fileno(), stream.fileno())


class _Meter:
    """A bar with the time left on a terminal or in a notebook; periodic lines in a log file."""

    def __init__(self, title: str, fraction: float) -> None:
        self._title, self._first_fraction = printable(title), fraction
        self._started = self._printed = time.monotonic()
        self._bar = None
        if (sys.stderr and sys.stderr.isatty()) or "ipykernel" in sys.modules:
            layout = self._title.replace("{", "{{").replace("}", "}}")
            layout += " {percentage:3.0f}%|{bar}| {desc}"
            self._bar = tqdm(total=1.0, bar_format=layout, leave=False, dynamic_ncols=True)

    def show(self, fraction: float, detail: str) -> None:
        now, done = time.monotonic(), fraction - self._first_fraction
        left = tqdm.format_interval((now - self._started) * (1 - fraction) / done) if done else "?"
        status = f"{left} left" + (f", {detail}" if detail else "")
        if self._bar is not None:
            self._bar.set_description_str(status, refresh=False)
            self._bar.update(fraction - self._bar.n)
        elif now - self._printed >= LOG_LINE_SECONDS:
            self._printed = now
            _write(f"{self._title}: {fraction:.0%}, {status}", sys.stderr)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
