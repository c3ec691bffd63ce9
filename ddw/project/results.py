"""A project's record of each restored tomogram: what it was made from. The report reads these."""

import os
from contextlib import suppress
from pathlib import Path

from pydantic import Field

from ddw.errors import InputError, writing
from ddw.events import warn
from ddw.layout import Project
from ddw.physics.ctf import Ctf
from ddw.physics.view import View
from ddw.physics.wedge import Wedge
from ddw.storage.remote import absolute, is_remote
from ddw.storage.versioned import DamagedFile, Record

_PLACES = ("output", "checkpoint")


class Result(Record):
    format_key = "ddw_result_format"
    remedy = "Its tomogram is left out until it is refined again."

    ddw_result_format: int = 1
    output: str  # a local, absolute path; stored relative to the project if it lies in it
    files: list[str] = Field(min_length=1, max_length=2)  # absolute paths or addresses
    beam_axis: int = Field(ge=0, le=2)
    tilt_axis: int = Field(ge=0, le=2)
    wedge: Wedge | None
    ctf: Ctf | None
    voxel_size: float = Field(ge=0)
    checkpoint: str  # like `output`, or an address
    checkpoint_digest: str
    seconds: float | None  # None if the output was found, not made
    sources: dict[str, str] = Field(default_factory=dict)  # as in `Tomogram`
    choices: dict[str, bool | float] = Field(default_factory=dict)  # such as invert_contrast
    confidence: str = ""  # the name of its confidence map, which lies beside it
    project: str = ""  # where the project was then
    view: View = View()  # of `files`; `ctf` and `voxel_size` are the view's


def record_result(project: Project, result: Result) -> None:
    path, root = (
        project.result_records / f"{Path(result.output).name}.json",
        project.root.absolute(),
    )
    if result.seconds is None:
        with suppress(InputError):
            earlier = Result.read(path)
            result = result.model_copy(update={"seconds": earlier and earlier.seconds})
    inside = {
        name: str(place.relative_to(root))
        for name in _PLACES
        if (place := Path(getattr(result, name))).is_relative_to(root)
    }
    result.model_copy(update=inside | {"project": str(root)}).write(path)


def read_results(project: Project) -> list[Result]:
    """Those whose output is still there."""
    results = []
    for path in sorted(project.result_records.glob("*.json")):
        try:
            stored = Result.read(path)
        except DamagedFile as error:
            warn(str(error))
            continue
        if stored:
            places = {name: _place(getattr(stored, name), stored, project) for name in _PLACES}
            files = [_place(file, stored, project) for file in stored.files]
            if os.path.exists(places["output"]):
                results.append(stored.model_copy(update={**places, "files": files}))
            else:
                warn(f"{places['output']} is gone, so it is left out.")
    return results


def _place(location: str, result: Result, project: Project) -> str:
    """A file that is gone may have been moved, or copied, together with the project."""
    whole = absolute(location, project.root)
    if is_remote(whole) or os.path.exists(whole) or not result.project or "\0" in whole:
        return whole
    moved = os.path.abspath(project.root / os.path.relpath(whole, result.project))
    return moved if os.path.exists(moved) else whole


def restored_inputs(project: Project) -> set[str]:
    """The files that results were made from, as they were named then."""
    files = set()
    for path in project.result_records.glob("*.json"):
        with suppress(InputError):
            if result := Result.read(path):
                files.update(result.files)
    return files


def forget_results(project: Project, keep: set[str]) -> None:
    """Drop the records, but not the files, of outputs whose names are not in `keep`."""
    for path in project.result_records.glob("*.json"):
        if path.stem not in keep:
            with writing(path):
                path.unlink(missing_ok=True)
