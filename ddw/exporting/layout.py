"""What a program's layout makes of a project's results."""

from dataclasses import dataclass, field
from pathlib import Path

from ddw.errors import SettingsError
from ddw.formats.mrc import Placement
from ddw.formats.names import without_voxel_size
from ddw.project.results import Result


@dataclass(frozen=True)
class Copy:
    result: Result
    path: Path
    placement: Placement | None = None  # None: the result's own
    inverted: bool = False  # against the result


@dataclass(frozen=True)
class Layout:
    copies: list[Copy]
    advice: str  # how to open it
    documents: dict[Path, str] = field(default_factory=dict)  # written after the volumes


def series_name(result: Result) -> str:
    """Without what its producer added: TS_01 for rec_TS_01 and for TS_01_10.00Apx."""
    name = result.tomogram.short_name
    name = name.removeprefix("rec_") if len(result.tomogram.files) == 1 else name
    return without_voxel_size(name).strip(".") or "tomogram"


def known_voxel_size(result: Result, program: str) -> float:
    if not result.tomogram.voxel_size:
        raise SettingsError(
            f"The voxel size of {result.output} is not known, and {program} needs it. "
            "Give --voxel-size-angstrom."
        )
    return result.tomogram.voxel_size
