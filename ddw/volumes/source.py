"""Where voxels come from. A new input format is a `VoxelSource`, and a line in `open_source`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from ddw.formats.mrc import MrcFile, Placement
from ddw.formats.names import is_zarr
from ddw.storage.remote import fetched
from ddw.volumes.zarr_source import ZarrSource


class VoxelSource(Protocol):
    """A volume in the axis order in which it is stored. It is sent between ranks by pickle."""

    @property
    def path(self) -> Path:
        """What messages call it."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def placement(self) -> Placement: ...

    @property
    def labels(self) -> tuple[str, ...]:
        """The notes in its header."""

    @property
    def voxel_size(self) -> float:
        """In ångström; 0 if it is not known."""

    @property
    def compressed(self) -> bool:
        """Whether any read is costly, so that reads should be few and large."""

    def read(self, box: Sequence[range] = ()) -> np.ndarray:
        """A new float32 array of the finite voxels in `box`. An axis that it lacks is whole."""

    def fingerprint(self) -> str:
        """Quick to get. The voxels are the same for as long as this is."""


def open_source(location: str | Path, staging: Path = Path()) -> VoxelSource:
    path = fetched(str(location), staging)
    return ZarrSource.open(path) if is_zarr(path.name) else MrcFile.open(path)
