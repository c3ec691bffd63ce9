"""IMOD's conventions: for bytes and origins in an MRC header, and for the names of its files."""

import re
from collections.abc import Callable

import numpy as np

_STAMP = 1146047817
_SIGNED_BYTES, _STANDARD_ORIGIN = 1, 4  # flags
_STEP = re.compile(r"(^|_)(preali|(ctfcorr_|erase_|filt_)?ali|orig|fixed|full(_rec)?)$")


def bytes_are_signed(header: np.recarray, sample: Callable[[], bytes]) -> bool:
    """By IMOD's flag, or else by the header's range. If that says nothing, by a `sample`."""
    if (flags := _flags(header)) is not None:
        return bool(flags & _SIGNED_BYTES)
    low, high = float(header.dmin), float(header.dmax)
    if low <= high and (low < 0 or high >= 128):
        return low < 0 and (high < 128 or -low > high - 128)
    content = sample() or b"\0"  # read the wrong way, values wrap around and so spread out
    signed, unsigned = (np.frombuffer(content, kind).std() for kind in (np.int8, np.uint8))
    return bool(signed <= unsigned)


def origin_sign(header: np.recarray) -> int:
    """What turns the header's origin into MRC2014's. Before 4.7, IMOD stored its negative."""
    flags, standard = _flags(header), 20140 <= header.nversion < 21000
    return 1 if flags is None or flags & _STANDARD_ORIGIN or standard else -1


def _flags(header: np.recarray) -> int | None:
    stamp, flags = np.frombuffer(header.extra2.tobytes(), header.nx.dtype, 2, offset=40)
    return int(flags) if stamp == _STAMP else None


def says_phase_flipped(labels: tuple[str, ...]) -> bool:
    return any(label.lower().startswith("ctfphaseflip") for label in labels)


def dataset_of(stem: str) -> str:
    """TS_1 for TS_1, TS_1_ali and TS_1_full_rec, which are steps on the way to TS_1_rec."""
    return _STEP.sub("", stem)
