"""What the user sees: notes, warnings and progress. All of it goes to standard error."""

import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from types import TracebackType
from typing import Self

from tqdm import tqdm

LOG_LINE_SECONDS = 30.0

_silent: ContextVar[bool] = ContextVar("silent", default=False)
_warned: set[str] = set()


@contextmanager
def command(silent: bool) -> Iterator[None]:
    """Within one command each warning is shown once. `silent` hides notes and progress."""
    token = _silent.set(silent)
    try:
        yield
    finally:
        _silent.reset(token)
        _warned.clear()


def note(message: str) -> None:
    if not _silent.get():
        _write(message)


def warn(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        _write(f"Warning: {message}")


def _write(message: str) -> None:
    tqdm.write(printable(message), file=sys.stderr)
    sys.stderr.flush()


def printable(text: str) -> str:
    """The text with control characters escaped, so that a file name cannot steer a terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def size_text(count: float) -> str:
    return str(tqdm.format_sizeof(count, "B"))


class Progress:
    """A bar with the time left on a terminal or in a notebook; periodic lines in a log file."""

    def __init__(self, title: str, fraction: float = 0.0) -> None:
        self._title = printable(title)
        self._first_fraction = fraction
        self._started = self._printed = time.monotonic()
        self._bar = None
        if not _silent.get() and (sys.stderr.isatty() or "ipykernel" in sys.modules):
            layout = self._title.replace("{", "{{").replace("}", "}}")
            layout += " {percentage:3.0f}%|{bar}| {desc}"
            self._bar = tqdm(total=1.0, bar_format=layout, leave=False, dynamic_ncols=True)

    def show(self, fraction: float, detail: str = "") -> None:
        now, fraction = time.monotonic(), min(fraction, 1.0)
        done = fraction - self._first_fraction
        left = tqdm.format_interval((now - self._started) * (1 - fraction) / done) if done else "?"
        status = f"{left} left" + (f", {detail}" if detail else "")
        if self._bar is not None:
            self._bar.set_description_str(status, refresh=False)
            self._bar.update(fraction - self._bar.n)
        elif now - self._printed >= LOG_LINE_SECONDS:
            self._printed = now
            note(f"{self._title}: {fraction:.0%}, {status}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: object, trace: TracebackType | None) -> None:
        if self._bar is not None:
            self._bar.close()


def ending(error: Exception, stopped: bool = False) -> str:
    """A command's last words."""
    return printable(str(error) if stopped else f"Error: {error}")
