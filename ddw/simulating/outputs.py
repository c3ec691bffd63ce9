"""The folder that simulate and make-halves write."""

from collections.abc import Sequence
from pathlib import Path

from ddw.errors import SettingsError
from ddw.storage.atomic import check_space, write_file

ANGLES = "angles.tlt"


def claim_outputs(folder: Path, names: Sequence[str], voxels: int, overwrite: bool) -> None:
    for path in (folder / f"{name}.mrc" for name in names):
        if path.exists() and not overwrite:
            raise SettingsError(f"{path} exists. Give --overwrite, or another folder.")
    check_space(folder, 4 * voxels * len(names), "the volumes")


def write_angles(folder: Path, tilts: Sequence[float]) -> None:
    write_file(folder / ANGLES, "".join(f"{tilt:7.2f}\n" for tilt in tilts).encode())
