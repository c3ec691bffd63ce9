"""A rank's error, in a form that can be sent to another process and shown there."""

import json
import traceback

from ddw import errors
from ddw.errors import DdwError


class RankCrashed(DdwError):
    """A rank met a fault of the program or of the machine, not of the input."""


def encoded(error: BaseException, rank: int) -> bytes:
    if isinstance(error, DdwError):
        kind = next(kind for kind in type(error).__mro__ if hasattr(errors, kind.__name__))
        return json.dumps([kind.__name__, str(error)]).encode()
    trace = "".join(traceback.format_exception(error)).rstrip()
    return encoded(RankCrashed(f"Rank {rank} crashed.\n{trace}"), rank)


def decoded(message: bytes) -> DdwError:
    kind, text = json.loads(message)
    error: DdwError = getattr(errors, kind)(text)
    return error


def stalled(seconds: float, detail: str = "") -> RankCrashed:
    return RankCrashed(
        f"Nothing has made progress for {seconds:g} s{detail}. Check the device and the file "
        "system and run the command again, or raise --stall-timeout."
    )


def vanished(rank: int, how: str = "was killed") -> RankCrashed:
    return RankCrashed(
        f"Rank {rank} {how}. If nobody ended it, it may have run out of memory. "
        "Run the command again; to fit-model, add --resume."
    )
