"""The header labels by which a restored volume says what it was made from."""

import hashlib
import json
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from ddw.errors import InputError
from ddw.formats.mrc import HEADER_BYTES, MrcFile
from ddw.storage.remote import Destination
from ddw.volumes.zarr_source import ZarrSource

_RESTORED = re.compile(r"ddw \S+, checkpoint \w+")
_STAMP = re.compile(r"ddw input (\w{16}) (\w{16})((?: \w{16}){1,2})\s*ddw data (\w{16})")


@dataclass(frozen=True)
class Stamp:
    """Each part is a hash. The stamp is written with the voxels, so it cannot lag behind them."""

    place: str  # where the input files lay
    fingerprint: str  # their sizes and dates; while these stay, `digests` need no new reading
    digests: tuple[str, ...]  # their voxels
    made_from: str  # all that the volume depends on

    @classmethod
    def on(cls, file: Destination) -> Self | None:
        """None if there is no such file, or if it has no stamp."""
        if found := _STAMP.search(_header_text(file)):
            return cls(found[1], found[2], tuple(found[3].split()), found[4])
        return None

    @property
    def labels(self) -> list[str]:
        inputs = " ".join([self.place, self.fingerprint, *self.digests])
        return [f"ddw input {inputs}", f"ddw data {self.made_from}"]


def hashed(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def is_restored(file: Destination) -> bool:
    """Whether this is a result of ddw, a file that is written beside one, or an export."""
    return bool(_RESTORED.search(_header_text(file)))


def _header_text(file: Destination) -> str:
    with suppress(InputError):
        if file.url:
            return file.head(HEADER_BYTES).decode("latin-1").replace("\0", " ")
        path = file.local
        return "\n".join((ZarrSource.open(path) if path.is_dir() else MrcFile.open(path)).labels)
    return ""
