"""A restored tomogram on its way out, and what a program's layout makes of a list of them."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path

from ddw.errors import SettingsError
from ddw.formats.mrc import Placement
from ddw.formats.names import stem_of, tomogram_of
from ddw.project.results import Result
from ddw.volumes.source import VoxelSource

_WARP_SIZE = re.compile(r"_\d+[.,]\d+Apx$")


@dataclass(frozen=True)
class Item:
    result: Result
    source: VoxelSource  # the restored volume
    voxel_size: float  # in Å; 0 if it is not known

    @property
    def name(self) -> str:
        """TS_01 for TS_01_even.mrc and even/TS_01_10.00Apx.mrc; its folder's for even.mrc."""
        first, last = Path(self.result.files[0]), Path(self.result.files[-1])
        if len(self.result.files) == 1:
            name = stem_of(first.name).removeprefix("rec_")
        elif first.name == last.name and tomogram_of(first.name):
            name = stem_of(first.name)
        else:
            name = tomogram_of(first.name) or first.parent.name
        return _WARP_SIZE.sub("", name).strip(".") or "tomogram"

    @property
    def is_inverted(self) -> bool:
        """Against its halves."""
        return bool(self.result.choices.get("invert_contrast"))

    @property
    def placement(self) -> Placement:
        own = self.source.placement
        return replace(own, voxel_size=(self.voxel_size,) * 3) if self.voxel_size else own

    def known_voxel_size(self, program: str) -> float:
        if not self.voxel_size:
            raise SettingsError(
                f"The voxel size of {self.result.output} is not known, and {program} needs it. "
                "Give --voxel-size-angstrom."
            )
        return self.voxel_size


@dataclass(frozen=True)
class Copy:
    item: Item
    path: Path
    placement: Placement
    inverted: bool = False  # against the result


@dataclass(frozen=True)
class Layout:
    copies: list[Copy]
    advice: str  # how to open it
    documents: dict[Path, str] = field(default_factory=dict)  # written after the volumes
