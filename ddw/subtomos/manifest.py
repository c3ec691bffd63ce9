"""What a folder of subtomograms says of itself. The folder counts once this file is written."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, model_validator

from ddw.physics.scale import Scale
from ddw.storage.versioned import Record
from ddw.tomograms.record import TomogramRecord
from ddw.tomograms.tomogram import Tomogram

MANIFEST = "manifest.json"

Split = Literal["fitting", "val"]
SPLITS: tuple[Split, Split] = ("fitting", "val")


class Manifest(Record):
    format_key = "ddw_subtomo_format"
    remedy = "Run prepare-data with --overwrite."
    max_bytes = 2**28  # five million subtomograms take a third of this

    request: str  # a hash of the inputs and options
    seed: int
    subtomo_size: int
    stored_edge: int = Field(ge=1)
    val_split: str
    standardized: bool
    tomograms: list[TomogramRecord]
    scales: list[Scale]  # of each tomogram, in the units of its subtomograms
    # Each subtomogram's tomogram and zyx corner.
    subtomos: dict[Split, list[tuple[int, int, int, int]]] = Field(alias="cubes")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.subtomos.keys() != set(SPLITS):
            raise ValueError("a split is missing")
        used = {place[0] for split in SPLITS for place in self.subtomos[split]}
        if not used <= set(range(len(self.tomograms))) or len(self.scales) != len(self.tomograms):
            raise ValueError("a subtomogram has no tomogram")
        if not all(scale.deviation > 0 for scale in self.scales):
            raise ValueError("a tomogram has no scale")
        return self

    def has_effect_of(self, other: "Manifest", tomograms: Sequence[Tomogram]) -> bool:
        """Whether cutting `other` from these tomograms would give the same subtomograms."""
        cutting = {"subtomo_size", "stored_edge", "val_split", "standardized", "subtomos"}
        return (
            self.model_dump(include=cutting) == other.model_dump(include=cutting)
            and len(self.tomograms) == len(other.tomograms)
            and not any(map(TomogramRecord.changes_in, self.tomograms, tomograms))
        )

    @property
    def identity(self) -> str:
        return f"{self.request}-{self.seed}"


def read_manifest(folder: Path) -> Manifest | None:
    """None for a folder without one, as DeepDeWedge makes them."""
    return Manifest.read(folder / MANIFEST)
