"""What may happen to a file that lies where a result is to go. No result is ever lost."""

import itertools
import os
import shutil

from ddw.errors import writing
from ddw.layout import Project
from ddw.project.results import result_at
from ddw.project.stamps import Stamp, hashed
from ddw.storage.remote import Destination
from ddw.tomograms.record import TomogramRecord


def place_of(files: list[str]) -> str:
    return hashed([os.path.normpath(file) for file in files])


def belongs_to_another(
    file: Destination, tomogram: TomogramRecord, project: Project | None
) -> bool:
    """Whether the file is the result of a tomogram with other voxels and in another place."""
    stamp, result = Stamp.on(file), project and result_at(project, file.local)
    place = place_of(tomogram.files)
    if stamp and (stamp.place == place or list(stamp.digests) == tomogram.digests):
        return False
    if not (project and result and file.local.exists()):
        return stamp is not None
    files = result.tomogram.files
    if place in map(place_of, (files, result.files_seen_from(project))):
        return False
    # Without a stamp, files that are gone may be these very ones, which have moved.
    return bool(stamp) or os.path.exists(files[0])


def free_backup_name(folder: Destination, name: str, tomogram: TomogramRecord) -> None:
    """Before NAME becomes NAME~. An earlier NAME~ that cannot be made again becomes NAME.~1~."""
    names = folder.names()
    if not {name, f"{name}~"} <= names:
        return
    stamp = Stamp.on(folder / f"{name}~")
    if not (stamp and list(stamp.digests) == tomogram.digests):
        numbered = (f"{name}.~{number}~" for number in itertools.count(1))
        _rename(folder, f"{name}~", next(one for one in numbered if one not in names))


def set_aside(folder: Destination, name: str, tomogram: TomogramRecord) -> None:
    free_backup_name(folder, name, tomogram)
    _rename(folder, name, f"{name}~")


def _rename(folder: Destination, name: str, new_name: str) -> None:
    old, new = folder / name, folder / new_name
    if old.retrieve(fresh=True):
        with writing(new.local):
            if new.local.is_dir():
                shutil.rmtree(new.local)
            os.replace(old.local, new.local)
        new.publish()
        old.remove()
