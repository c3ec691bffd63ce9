"""A tomogram's facts, as manifests and results store them.

`open_tomogram` finds the facts, once. `TomogramRecord.of` writes them down, and `reopen` gives the
voxels of a record again.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import astuple
from typing import Any, Self

from pydantic import Field, model_validator

from ddw.formats.mrc import Placement
from ddw.formats.names import short_name_of
from ddw.physics.beads import Bead
from ddw.physics.ctf import Ctf
from ddw.physics.scale import Scale
from ddw.physics.view import View
from ddw.physics.wedge import SAME_DEGREES, Wedge
from ddw.storage.remote import absolute
from ddw.storage.versioned import Stored
from ddw.tomograms.acquisition import differ_in_voxel_size
from ddw.tomograms.slab import Slab
from ddw.tomograms.tomogram import ASSUMED_VOXEL_SIZE, Tomogram
from ddw.volumes.volume import Axes

# What something was made from. Each key is a name that a message can use, such as "voxel size".
MadeFrom = dict[str, Any]


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    return [name for name in {**before, **now} if before.get(name) != now.get(name)]


class TomogramRecord(Stored):
    """`files` and `view` say which voxels are meant, and all else describes those."""

    short_name: str  # such as TS_01
    files: list[str] = Field(min_length=1, max_length=2)  # absolute paths or addresses
    view: View = View()
    digests: list[str] = Field(default_factory=list)  # of each file's voxels; empty: not known
    shape: tuple[int, ...] = ()
    axes: Axes
    placement: Placement = Placement()
    voxel_size: float = Field(ge=0)
    wedge: Wedge | None
    measured_wedge: Wedge | None = None
    ctf: Ctf | None
    sources: dict[str, str] = Field(default_factory=dict)  # where each fact came from
    scale: Scale | None = None  # of the bulk of a half
    beads: list[Bead] = Field(default_factory=list)
    slab: Slab = Slab()
    shared_resolution: float | None = None  # in Å

    @model_validator(mode="before")
    @classmethod
    def _named(cls, fields: Any) -> Any:
        return {"short_name": short_name_of(fields["files"])} | fields

    @model_validator(mode="after")
    def _has_three_axes(self) -> Self:
        if sorted(self.axes.order) != [0, 1, 2]:
            raise ValueError("the axes are not those of a volume")
        return self

    @classmethod
    def of(cls, tomogram: Tomogram, digests: Sequence[str] = ()) -> Self:
        """A tomogram whose `digests` are known need not have been measured."""
        return cls(
            short_name=tomogram.short_name,
            files=[absolute(file) for file in tomogram.files],
            view=tomogram.view,
            digests=list(digests or tomogram.statistics.digests),
            shape=tomogram.shape,
            axes=tomogram.axes,
            placement=tomogram.placement,
            voxel_size=tomogram.voxel_size,
            wedge=tomogram.wedge,
            measured_wedge=tomogram.measured_wedge,
            ctf=tomogram.ctf,
            sources=dict(tomogram.sources),
            scale=None if digests else tomogram.scale,
            beads=[] if digests else list(tomogram.statistics.beads),
            slab=tomogram.slab,
            shared_resolution=tomogram.shared_resolution,
        )

    @property
    def made_from(self) -> MadeFrom:
        """What subtomograms, a fit and a result depend on. Names and dates of files are not."""
        stored = self.model_dump(mode="json", exclude={"beads"})
        return {
            "region": stored["view"]["region"],
            "binning": self.view.factor,
            "voxels": self.digests,
            "axes": stored["axes"],
            "tilts": stored["wedge"],
            "CTF": stored["ctf"],
            "voxel size": self.voxel_size,
        }

    def changes_in(self, tomogram: Tomogram) -> list[str]:
        """The `differences` that matter to a fit. A value that a user has rounded is no change."""
        now = TomogramRecord.of(tomogram)
        sizes = [one.voxel_size or ASSUMED_VOXEL_SIZE for one in (self, now)]
        near_enough = {
            "binning": self.view.samples_like(now.view),
            "voxels": not self.digests and self._has_values_of(tomogram),
            "tilts": self._has_tilts_of(now),
            "CTF": _rounded(self.ctf) == _rounded(now.ctf),
            "voxel size": not differ_in_voxel_size(sizes),
        }
        changed = differences(self.made_from, now.made_from)
        return [fact for fact in changed if not near_enough.get(fact)]

    def found_again_as(self, tomogram: Tomogram) -> Self:
        """For one that has no `changes_in` it, but may have been moved or renamed."""
        now = TomogramRecord.of(tomogram).model_dump(include={"short_name", "files", "digests"})
        return self.model_copy(update=now)

    def _has_values_of(self, tomogram: Tomogram) -> bool:
        """Without digests only the scale can tell, and blank regions leave even that unsure."""
        if not self.scale or tomogram.blank_values or self.view != tomogram.view:
            return True
        (mean, deviation), now = self.scale, tomogram.scale
        alike = self.ctf != tomogram.ctf or math.isclose(deviation, now.deviation, rel_tol=0.2)
        return alike and abs(mean - now.mean) <= 1e-6 * deviation

    def _has_tilts_of(self, now: "TomogramRecord") -> bool:
        """All but a list of tilts and its limits is measured, so it follows from the voxels."""
        if not (self.wedge and now.wedge):
            return False
        if all(one.wedge == one.measured_wedge for one in (self, now)):
            return True
        listed = self.wedge if self.wedge.tilts else now.wedge.with_limits(*self.wedge.limits)
        return listed.distance(now.wedge) <= SAME_DEGREES


def _rounded(ctf: Ctf | None) -> list[float] | None:
    """To the digits that ddw shows, and that a user would type."""
    return None if ctf is None else [round(value, 2) for value in astuple(ctf)]
