"""A project's note of each restored tomogram: what it was made from. The report reads these."""

import json
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from ddw.console import warn
from ddw.errors import InputError
from ddw.physics.ctf import Ctf
from ddw.physics.wedge import Wedge
from ddw.storage.atomic import make_folder, write_file
from ddw.storage.remote import absolute

RESULT_FORMAT = 1


class Result(BaseModel, frozen=True):
    ddw_result_format: int = RESULT_FORMAT
    output: str  # a local, absolute path; stored relative to the project if it lies in it
    files: list[str]  # the halves, or the one tomogram: absolute paths or addresses
    beam_axis: int
    tilt_axis: int
    wedge: Wedge | None
    ctf: Ctf | None
    voxel_size: float
    checkpoint: str  # like `output`, or an address
    checkpoint_digest: str
    seconds: float | None  # None if the output was found, not made


def _folder(project: Path) -> Path:
    return project / ".ddw" / "results"


def record_result(project: Path, result: Result) -> None:
    path = make_folder(_folder(project)) / f"{Path(result.output).name}.json"
    if result.seconds is None:
        with suppress(ValueError, OSError):
            earlier = Result.model_validate_json(path.read_bytes())
            result = result.model_copy(update={"seconds": earlier.seconds})
    inside = {
        name: str(place.relative_to(project.absolute()))
        for name in ("output", "checkpoint")
        if (place := Path(getattr(result, name))).is_relative_to(project.absolute())
    }
    write_file(path, result.model_copy(update=inside).model_dump_json().encode())


def read_results(project: Path) -> list[Result]:
    """Those whose output is still there."""
    results = []
    for path in sorted(_folder(project).glob("*.json")):
        result = _read(path, project)
        if result and Path(result.output).exists():
            results.append(result)
        elif result:
            warn(f"{result.output} is gone, so it is left out.")
    return results


def _read(path: Path, project: Path) -> Result | None:
    try:
        document = json.loads(path.read_bytes())
        if document["ddw_result_format"] <= RESULT_FORMAT:
            places = {name: absolute(document[name], project) for name in ("output", "checkpoint")}
            return Result.model_validate(document | places)
    except (ValueError, KeyError, TypeError, OSError):
        warn(f"{path} is damaged, so its tomogram is left out. Refine again with --resume.")
        return None
    raise InputError(f"{path} was written by a newer ddw. Upgrade ddw.")


def forget_results(project: Path, keep: set[str]) -> None:
    """Drop the notes, but not the files, of outputs whose names are not in `keep`."""
    for path in _folder(project).glob("*.json"):
        if path.stem not in keep:
            path.unlink(missing_ok=True)
