"""A project's note of each restored tomogram: what it was made from. The report reads these."""

from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from ddw.physics.ctf import Ctf
from ddw.physics.wedge import Wedge
from ddw.storage.atomic import make_folder, write_file

RESULT_FORMAT = 1


class Result(BaseModel, frozen=True):
    ddw_result_format: int = RESULT_FORMAT
    output: str  # a local, absolute path, like each of `files`
    files: list[str]  # the halves, or the one tomogram
    beam_axis: int
    tilt_axis: int
    wedge: Wedge | None
    ctf: Ctf | None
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
    write_file(path, result.model_dump_json().encode())


def read_results(project: Path) -> list[Result]:
    """Those whose output is still there."""
    results = []
    for path in sorted(_folder(project).glob("*.json")):
        with suppress(ValueError, OSError):
            results.append(Result.model_validate_json(path.read_bytes()))
    return [r for r in results if r.ddw_result_format <= RESULT_FORMAT and Path(r.output).exists()]


def forget_results(project: Path, keep: set[str]) -> None:
    """Drop the notes, but not the files, of outputs whose names are not in `keep`."""
    for path in _folder(project).glob("*.json"):
        if path.stem not in keep:
            path.unlink(missing_ok=True)
