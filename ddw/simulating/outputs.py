"""The folder that simulate and make-halves write."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ddw.errors import InputError, SettingsError
from ddw.formats.tilts import read_tilts
from ddw.storage.atomic import check_space, write_file

_ANGLES = "angles.tlt"


def check_outputs(
    folder: Path, names: Sequence[str], voxels: int, tilts: Sequence[float], overwrite: bool
) -> None:
    angles = [] if _holds(folder, tilts) else [_ANGLES]
    for path in (folder / name for name in (*(f"{one}.mrc" for one in names), *angles)):
        if path.exists() and not overwrite:
            raise SettingsError(f"{path} exists. Give --overwrite, or another folder.")
    check_space(folder, 4 * voxels * len(names), "the volumes")


def write_angles(folder: Path, tilts: Sequence[float]) -> None:
    if not _holds(folder, tilts):
        write_file(folder / _ANGLES, _text(tilts).encode())


def _holds(folder: Path, tilts: Sequence[float]) -> bool:
    """Whether it has a file of these angles already, such as the one that make-halves was given."""
    with suppress(InputError):
        return _text(read_tilts(folder / _ANGLES)) == _text(tilts)
    return False


def _text(tilts: Sequence[float]) -> str:
    return "".join(f"{tilt:7.2f}\n" for tilt in tilts)
