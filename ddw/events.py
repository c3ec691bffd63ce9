"""What a stage has to say. Stages emit events, and whoever started them decides what to show."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, Self


@dataclass(frozen=True)
class Message:
    """An `answer` is what the command was asked for, such as the findings of `inspect`."""

    kind: Literal["note", "warning", "answer"]
    text: str


@dataclass(frozen=True)
class Advance:
    """How far a piece of work has come. `fraction` is None once the work has ended."""

    work: int
    title: str
    fraction: float | None
    detail: str = ""


Event = Message | Advance
Listener = Callable[[Event], None]

_listeners: list[Listener] = []
_work_numbers = itertools.count()


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Within the block, the events of every thread go to this listener alone."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


def emit(event: Event) -> None:
    for listener in _listeners[-1:]:
        listener(event)


def note(text: str) -> None:
    emit(Message("note", text))


def warn(text: str) -> None:
    emit(Message("warning", text))


def answer(text: str) -> None:
    emit(Message("answer", text))


class Progress:
    """A context that emits the `Advance` events of one piece of work."""

    def __init__(self, title: str, fraction: float = 0.0) -> None:
        self._work, self._title = next(_work_numbers), title
        self.show(fraction)

    def show(self, fraction: float, detail: str = "") -> None:
        emit(Advance(self._work, self._title, min(fraction, 1.0), detail))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        emit(Advance(self._work, self._title, None))
