"""A project's record of each restored tomogram. Records are added and replaced, never dropped."""

import os
import time
from contextlib import suppress
from pathlib import Path

from pydantic import Field

from ddw.events import warn
from ddw.layout import Project
from ddw.project.stamps import Stamp, hashed
from ddw.storage.remote import Destination, absolute, is_remote
from ddw.storage.versioned import DamagedFile, Record
from ddw.tomograms.record import MadeFrom, TomogramRecord


class Result(Record):
    """`output` and `checkpoint` are stored relative to the project if they lie in it."""

    format_key = "ddw_result_format"
    remedy = "Its tomogram is left out until it is refined again."

    output: str  # a local path
    tomogram: TomogramRecord
    made_from: MadeFrom = Field(default_factory=dict)  # its hash is in the output's `Stamp`
    checkpoint: str  # a path or an address
    checkpoint_digest: str
    seconds: float | None  # that restoring took
    choices: dict[str, bool | float] = Field(default_factory=dict)  # such as invert_contrast
    confidence: str = ""  # the name of its confidence map, which lies beside it
    project: str = ""  # where the project was then
    recorded: float = 0.0  # when a command last made it, or found it up to date

    def files_seen_from(self, project: Project) -> list[str]:
        """Where its tomogram lies if it was moved or copied together with the project."""
        return [_moved(file, self, project) for file in self.tomogram.files]


def record_result(project: Project, result: Result) -> None:
    root = project.root.absolute()
    paths = {name: project.relative(getattr(result, name)) for name in ("output", "checkpoint")}
    stored = result.model_copy(update=paths | {"project": str(root), "recorded": time.time()})
    stored.write(_record_of(project, Path(result.output))[0])


def result_at(project: Project, output: Path) -> Result | None:
    return _record_of(project, output)[1]


def all_results(project: Project) -> list[Result]:
    """Also those that a newer one supersedes, and those whose files are gone."""
    results: list[Result] = []
    for path in project.result_records.glob("*.json"):
        try:
            results += filter(None, [_read(path, project)])
        except DamagedFile as error:
            warn(str(error))
    return results


def read_results(project: Project) -> list[Result]:
    """The newest result of each tomogram and view, of those that are still as they were written."""
    newest, seen = [], set[object]()
    for result in sorted(all_results(project), key=lambda one: (-one.recorded, one.output)):
        one = result.tomogram
        keys = {(*one.files, one.view), (one.short_name, *(one.digests or one.files), one.view)}
        if keys & seen:
            continue
        if fault := _fault(result):
            warn(f"{result.output} {fault}, so it is left out.")
        else:
            newest.append(result)
            seen |= keys
    return sorted(newest, key=lambda result: Path(result.output).name)


def _fault(result: Result) -> str | None:
    if not os.path.exists(result.output):
        return "is gone"
    stamp = Stamp.on(Destination(Path(result.output)))
    if result.made_from and (stamp and stamp.made_from) != hashed(result.made_from):
        return "was replaced after the project recorded it"
    return None


def _record_of(project: Project, output: Path) -> tuple[Path, Result | None]:
    """Where it is or would be stored. Outputs in two folders may have the same name."""
    folder = hashed(project.relative(str(output.parent)))
    free = []
    for name in (output.name, f"{output.name}.{folder[:8]}"):
        path, result = project.result_records / f"{name}.json", None
        with suppress(DamagedFile):
            result = _read(path, project)
        if result and os.path.realpath(result.output) == os.path.realpath(output):
            return path, result
        free += [] if result else [path]
    return [*free, path][0], None


def _read(path: Path, project: Project) -> Result | None:
    if (stored := Result.read(path)) is None:
        return None

    def place(location: str) -> str:
        """A file that is gone may have been moved together with the project."""
        whole = absolute(location, project.root)
        moved = _moved(whole, stored, project)
        return moved if os.path.exists(moved) and not os.path.exists(whole) else whole

    files = list(map(place, stored.tomogram.files))
    places = {"output": place(stored.output), "checkpoint": place(stored.checkpoint)}
    tomogram = stored.tomogram.model_copy(update={"files": files})
    return stored.model_copy(update={**places, "tomogram": tomogram})


def _moved(location: str, result: Result, project: Project) -> str:
    if is_remote(location) or not result.project or "\0" in location + result.project:
        return location
    return os.path.abspath(project.root / os.path.relpath(location, result.project))
