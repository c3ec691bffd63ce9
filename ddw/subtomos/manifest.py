"""What a folder of cubes says of itself. Writing this file is what makes the folder count."""

import json
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from ddw.errors import InputError, reading
from ddw.physics.ctf import Ctf
from ddw.physics.wedge import Wedge

MANIFEST = "manifest.json"
SUBTOMO_FORMAT = 1

Split = Literal["fitting", "val"]
SPLITS: tuple[Split, Split] = ("fitting", "val")


class Origin(BaseModel, frozen=True):
    """A tomogram that cubes were cut from. `mean` and `deviation` are in the cubes' units."""

    files: list[str]
    shape: list[int]
    beam_axis: str
    tilt_axis: str
    voxel_size: float
    wedge: Wedge | None
    measured_wedge: Wedge | None
    ctf: Ctf | None
    mean: float
    deviation: float


class Manifest(BaseModel, frozen=True):
    ddw_subtomo_format: int = SUBTOMO_FORMAT
    request: str  # a hash of the inputs and options
    seed: int
    subtomo_size: int
    stored_edge: int
    val_split: str
    standardized: bool
    tomograms: list[Origin]
    cubes: dict[Split, list[tuple[int, int, int, int]]]  # each cube's tomogram and zyx corner

    @property
    def identity(self) -> str:
        return f"{self.request}-{self.seed}"


def read_manifest(folder: Path) -> Manifest | None:
    """None for a folder without one, as DeepDeWedge makes them."""
    path = folder / MANIFEST
    if not path.exists():
        return None
    try:
        with reading(path):
            document = json.loads(path.read_bytes())
        if document["ddw_subtomo_format"] <= SUBTOMO_FORMAT:
            return Manifest.model_validate(document)
    except (ValueError, KeyError, TypeError, ValidationError) as error:
        raise InputError(
            f"{path} is damaged, or is not ddw's. Move it away, and run prepare-data --overwrite."
        ) from error
    raise InputError(f"{path} was written by a newer ddw. Upgrade ddw.")
