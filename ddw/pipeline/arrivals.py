"""Watching a folder for tomograms that are whole.

It asks for sizes and dates, since a network disk sends no notice of another node's writes, and it
goes by its own clock, since that disk's may differ.
"""

import math
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from ddw import heartbeat
from ddw.errors import InputError, SettingsError, reading
from ddw.settings.workflows import RunSettings
from ddw.storage.remote import is_remote
from ddw.surveying.discovery import Discovery, Found, discover
from ddw.volumes.source import open_source

_LONGEST_PAUSE = 5.0  # seconds between two looks
# A file that ends in zeros may have been given its full size first, so it must rest longer.
_PATIENCE_WITH_ZEROS = 10

Marks = tuple[tuple[str, int, int], ...]  # the name, size and date of each file


@dataclass
class _Seen:
    found: Found
    marks: Marks
    since: float
    taken: bool = False
    fault: str = ""  # why it cannot be opened as it is
    patience: int = 1


@dataclass
class Arrivals:
    settings: RunSettings
    _seen: dict[str, _Seen] = field(default_factory=dict)
    _unpaired: list[tuple[str, str]] = field(default_factory=list)
    _unpaired_marks: Marks = ()
    _idle_since: float | None = None

    def check(self) -> None:
        """Refuse what cannot be watched."""
        for location in self._locations:
            if is_remote(location):
                raise SettingsError(f"--watch cannot look at {location}. Give a local folder.")
            with reading(location):
                Path(location).stat()

    def wait(self, until: float = math.inf) -> list[str] | None:
        """The next tomograms that are whole: [] at the time `until`, and None after --idle-time."""
        settings = self.settings
        while True:
            if self._look() or self._idle_since is None:
                self._idle_since = time.monotonic()
            if whole := [name for name, seen in self._seen.items() if self._take(seen)]:
                self._idle_since = None  # the time that they take is not idle
                return whole
            resting = any(not (seen.taken or seen.fault) for seen in self._seen.values())
            idle = 0.0 if resting else time.monotonic() - self._idle_since
            if idle > (settings.idle_time or math.inf):
                return None
            if time.monotonic() >= until:
                return []
            heartbeat.beat()
            time.sleep(min(settings.settle_time / 4, settings.stall_timeout / 4, _LONGEST_PAUSE))

    def written_again(self, names: list[str]) -> list[str]:
        """Those that have changed since `wait` gave them."""
        taken = {name: seen for name, seen in self._seen.items() if seen.taken}
        return [n for n in names if n not in taken or self._marks(taken[n].found) != taken[n].marks]

    def never_whole(self) -> list[tuple[str, str]]:
        """Each with the reason."""
        return [(name, s.fault) for name, s in self._seen.items() if s.fault] + self._unpaired

    @property
    def _locations(self) -> list[str]:
        return [location for location in (self.settings.even, self.settings.odd) if location]

    def _look(self) -> bool:
        """Whether anything has changed."""
        discovery, before = Discovery([], []), self._seen
        with suppress(InputError):  # nothing has come yet, or a list is being written
            discovery = discover(*map(Path, self._locations))
        self._seen, changed = {}, False
        for found in discovery.found:
            seen, marks = before.get(found.name), self._marks(found)
            if seen is None or seen.marks != marks:
                seen, changed = _Seen(found, marks, time.monotonic()), True
            self._seen[found.name] = seen
        unpaired = _marks_of([Path(what) for what, _ in discovery.skipped])
        changed |= unpaired != self._unpaired_marks
        self._unpaired, self._unpaired_marks = discovery.skipped, unpaired
        return changed

    def _take(self, seen: _Seen) -> bool:
        rested = (time.monotonic() - seen.since) / self.settings.settle_time
        if seen.taken or seen.fault or rested < seen.patience:
            return False
        try:
            if seen.patience == 1 and any(list(map(_ends_in_zeros, _volumes(seen.found)))):
                seen.patience = _PATIENCE_WITH_ZEROS
        except InputError as error:
            seen.fault = str(error)
            return False
        seen.taken = rested >= seen.patience and self._marks(seen.found) == seen.marks
        return seen.taken

    def _marks(self, found: Found) -> Marks:
        """A list that names all the tomograms changes with each new one, so it does not count."""
        beside = {found.tilt_file, found.ctf_file} - {Path(self.settings.even)}
        return _marks_of([*_volumes(found), *sorted(filter(None, beside))])


def _volumes(found: Found) -> list[Path]:
    return [file for file in (found.tomo0, found.tomo1) if file]


def _marks_of(paths: list[Path]) -> Marks:
    marks = []
    for path in paths:
        with suppress(OSError):
            for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
                status = file.stat()
                marks.append((str(file), status.st_size, status.st_mtime_ns))
    return tuple(marks)


def _ends_in_zeros(file: Path) -> bool:
    """Raises InputError if the file is shorter than its header says."""
    source = open_source(file)
    depth, height, _ = source.shape
    return not source.read([range(depth - 1, depth), range(height - 1, height)]).any()
