"""A count of this process's progress. Whatever works or waits on purpose beats; a stall doesn't."""

_beats = 0


def beat() -> None:
    global _beats
    _beats += 1


def count() -> int:
    return _beats
