"""The files of one result, and what happens to those that lie in their place. None is ever lost."""

import itertools
import os
import shutil
from dataclasses import dataclass
from typing import get_args

from ddw.errors import writing
from ddw.events import note
from ddw.layout import Project
from ddw.project.reports import mark_outdated
from ddw.project.results import Result, result_at
from ddw.project.stamps import Stamp, hashed, is_restored
from ddw.refining.naming import Part, part_name
from ddw.storage.remote import Destination
from ddw.tomograms.record import MadeFrom, TomogramRecord, differences


@dataclass(frozen=True)
class ResultFiles:
    folder: Destination
    name: str
    tomogram: TomogramRecord
    made_from: MadeFrom
    project: Project | None

    def file(self, part: Part = "result") -> Destination:
        return self.folder / part_name(self.name, part)

    def stamp(self, fingerprint: str) -> Stamp:
        place, digests = _place_of(self.tomogram.files), tuple(self.tomogram.digests)
        return Stamp(place, fingerprint, digests, hashed(self.made_from))

    def is_current(self, part: Part) -> bool:
        stamp = Stamp.on(self.file(part))
        return stamp is not None and stamp.made_from == hashed(self.made_from)

    def earlier_result(self) -> Result | None:
        return result_at(self.project, self.file().local) if self.project else None

    def belong_to_another(self) -> bool:
        """Whether the name is taken by a tomogram with other voxels and in another place."""
        stamp, result = Stamp.on(self.file()), self.earlier_result()
        place = _place_of(self.tomogram.files)
        if stamp and (stamp.place == place or list(stamp.digests) == self.tomogram.digests):
            return False
        if not (self.project and result and self.file().local.exists()):
            return stamp is not None
        files = result.tomogram.files
        if place in map(_place_of, (files, result.files_seen_from(self.project))):
            return False
        # Without a stamp, files that are gone may be these very ones, which have moved.
        return bool(stamp) or os.path.exists(files[0])

    def clear_away(self) -> None:
        """Set aside what went with the result that is about to be replaced."""
        there = self.folder.names()
        for part in get_args(Part)[1:]:
            name = part_name(self.name, part)
            if name in there and is_restored(self.file(part)) and not self.is_current(part):
                self.free_backup_name(name)
                self._rename(name, f"{name}~")
        if self.project:
            mark_outdated(self.project)
            before = (earlier := self.earlier_result()) and earlier.made_from
            if before and (changes := differences(before, self.made_from)):
                note(f"{self.name} is replaced, for a change in: {', '.join(changes)}.")

    def free_backup_name(self, name: str) -> None:
        """Before NAME becomes NAME~. An older NAME~ that cannot be made again becomes NAME.~1~."""
        there = self.folder.names()
        if not {name, f"{name}~"} <= there:
            return
        stamp = Stamp.on(self.folder / f"{name}~")
        if not (stamp and list(stamp.digests) == self.tomogram.digests):
            numbered = (f"{name}.~{number}~" for number in itertools.count(1))
            self._rename(f"{name}~", next(one for one in numbered if one not in there))

    def _rename(self, name: str, new_name: str) -> None:
        old, new = self.folder / name, self.folder / new_name
        if old.retrieve(fresh=True):
            with writing(new.local):
                if new.local.is_dir():
                    shutil.rmtree(new.local)
                os.replace(old.local, new.local)
            new.publish()
            old.remove()


def _place_of(files: list[str]) -> str:
    return hashed([os.path.normpath(file) for file in files])
