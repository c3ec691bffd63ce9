"""What a folder of subtomograms says of itself. The folder counts once this file is written."""

import math
from collections.abc import Sequence
from dataclasses import astuple
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, model_validator

from ddw.physics.beads import Bead
from ddw.physics.ctf import Ctf
from ddw.physics.scale import Scale
from ddw.physics.view import View
from ddw.physics.wedge import Wedge
from ddw.storage.remote import absolute
from ddw.storage.versioned import Record, Stored
from ddw.tomograms.acquisition import differ_in_voxel_size
from ddw.tomograms.tomogram import ASSUMED_VOXEL_SIZE, Tomogram
from ddw.volumes.volume import AXIS_NAMES

MANIFEST = "manifest.json"
_SAME_TILTS_DEGREES = 2.0  # less than a tilt step

Split = Literal["fitting", "val"]
Fact = Literal["voxels", "axes", "tilts", "CTF", "voxel size", "region", "binning"]
SPLITS: tuple[Split, Split] = ("fitting", "val")


class Origin(Stored):
    """A tomogram that subtomograms were cut from. `mean` and `deviation` are in their units."""

    files: list[str]
    shape: list[int]
    beam_axis: Literal["z", "y", "x"]
    tilt_axis: Literal["z", "y", "x"]
    voxel_size: float
    wedge: Wedge | None
    measured_wedge: Wedge | None
    ctf: Ctf | None
    mean: float
    deviation: float = Field(gt=0)
    digests: list[str] = Field(default_factory=list)  # of each file's voxels; from version 2
    beads: list[Bead] = Field(default_factory=list)  # from version 2
    view: View = View()  # of `files`; all else describes the view

    @classmethod
    def of(cls, tomogram: Tomogram, standardized: bool) -> Self:
        scale, found = tomogram.scale, tomogram.statistics
        return cls(
            files=[absolute(file) for file in tomogram.files],
            shape=list(tomogram.shape),
            beam_axis=AXIS_NAMES[tomogram.axes.beam],
            tilt_axis=AXIS_NAMES[tomogram.axes.tilt],
            voxel_size=tomogram.voxel_size,
            wedge=tomogram.wedge,
            measured_wedge=tomogram.measured_wedge,
            ctf=tomogram.ctf,
            mean=0.0 if standardized else scale.mean,
            deviation=scale.deviation / (found.plain_scales[0].deviation if standardized else 1.0),
            digests=list(found.digests),
            beads=list(found.beads),
            view=tomogram.view,
        )

    @property
    def scale(self) -> Scale:
        return Scale(self.mean, self.deviation)

    def changes_in(self, tomogram: Tomogram, standardized: bool = False) -> list[Fact]:
        """What would give other subtomograms, or another fit. Names and dates of files do not."""
        other = Origin.of(tomogram, standardized)
        if self.view.region != other.view.region:
            return ["region"]
        if not self.view.samples_like(other.view):
            return ["binning"]
        # Another CPU may round resampled voxels otherwise.
        slack = 1e-6 if self.view.resamples else 1e-9
        if self.digests and (self.digests == other.digests or not self.view.resamples):
            voxels = self.digests != other.digests
        else:  # a change in any voxel moves the mean; version 1 counted blank voxels in it
            mean = other.mean if self.digests or standardized else _mean_of_all(tomogram)
            offset = abs(self.mean - mean) > slack * self.deviation + 1e-12 * abs(self.mean)
            as_stored = not (tomogram.blank_values or tomogram.statistics.second_half)
            comparable = as_stored and (self.ctf, self.shape) == (other.ctf, other.shape)
            gain = not math.isclose(self.deviation, other.deviation, rel_tol=1e-4)
            voxels = sorted(self.shape) != sorted(other.shape) or offset or (comparable and gain)
        differs: dict[Fact, bool] = {
            "voxels": voxels,
            "axes": (self.beam_axis, self.tilt_axis) != (other.beam_axis, other.tilt_axis),
            "tilts": not self._has_tilts_of(other),
            "CTF": _rounded(self.ctf) != _rounded(other.ctf),
            "voxel size": differ_in_voxel_size(
                [one.voxel_size or ASSUMED_VOXEL_SIZE for one in (self, other)]
            ),
        }
        return [fact for fact, differing in differs.items() if differing]

    def _has_tilts_of(self, other: "Origin") -> bool:
        """Measured tilts follow from the voxels, although another release may measure otherwise."""
        if self.wedge and all(one.wedge == one.measured_wedge for one in (self, other)):
            return True
        if self.wedge and other.wedge:
            return self.wedge.distance(other.wedge) <= _SAME_TILTS_DEGREES
        return self.wedge == other.wedge


def _mean_of_all(tomogram: Tomogram) -> float:
    """Of the voxels as they are stored, blank ones included."""
    count, found = math.prod(tomogram.shape), tomogram.statistics.moments
    blanks = tomogram.blank_values or (0.0,) * len(found)
    sums = (m.mean * m.count + b * (count - m.count) for m, b in zip(found, blanks, strict=True))
    return sum(sums) / count / len(found)


def _rounded(ctf: Ctf | None) -> list[float] | None:
    """To the digits that ddw shows, and that a user would type."""
    return None if ctf is None else [round(value, 2) for value in astuple(ctf)]


class Manifest(Record):
    format_key = "ddw_subtomo_format"
    remedy = "Run prepare-data with --overwrite."
    max_bytes = 2**28  # five million subtomograms take a third of this

    ddw_subtomo_format: int = 2
    request: str  # a hash of the inputs and options
    seed: int
    subtomo_size: int
    stored_edge: int = Field(ge=1)
    val_split: str
    standardized: bool
    tomograms: list[Origin]
    # Each subtomogram's tomogram and zyx corner.
    subtomos: dict[Split, list[tuple[int, int, int, int]]] = Field(alias="cubes")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.subtomos.keys() != set(SPLITS):
            raise ValueError("a split is missing")
        used = {place[0] for split in SPLITS for place in self.subtomos[split]}
        if not (used <= set(range(len(self.tomograms))) and all(t.files for t in self.tomograms)):
            raise ValueError("a subtomogram has no tomogram")
        return self

    def has_effect_of(self, other: "Manifest", tomograms: Sequence[Tomogram]) -> bool:
        """Whether cutting `other` from these tomograms would give the same subtomograms."""
        cutting = {"subtomo_size", "stored_edge", "val_split", "standardized", "subtomos"}
        return (
            self.model_dump(include=cutting) == other.model_dump(include=cutting)
            and len(self.tomograms) == len(other.tomograms)
            and not any(
                origin.changes_in(tomogram, self.standardized)
                for origin, tomogram in zip(self.tomograms, tomograms, strict=True)
            )
        )

    @property
    def identity(self) -> str:
        return f"{self.request}-{self.seed}"


def read_manifest(folder: Path) -> Manifest | None:
    """None for a folder without one, as DeepDeWedge makes them."""
    return Manifest.read(folder / MANIFEST)
