"""The subtomograms as a fit reads them: standardized, on its device, with their filled wedges."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.data import Dataset

from ddw.distributed.world import await_file
from ddw.errors import InputError
from ddw.physics.beads import erase_from_halves
from ddw.physics.ctf import Remainder
from ddw.physics.placing import HOST, uploaded
from ddw.physics.scale import Scale
from ddw.physics.wedge import Wedge
from ddw.subtomos.folder import SubtomoFolder, SubtomoId, read_subtomo
from ddw.tomograms.tomogram import ASSUMED_VOXEL_SIZE

_GENERATION_REMEDY = "To make it anew, run the command again; to fit-model, add --resume."


class Imaging(NamedTuple):
    """How one tomogram's subtomograms show their specimen."""

    wedge: Wedge
    ctf: Remainder | None = None
    voxel_size: float = ASSUMED_VOXEL_SIZE


@dataclass(frozen=True)
class Subtomo:
    """Standardized (2, z, y, x) halves. `filled` is their latest wedge update. Both are shared."""

    halves: Tensor
    filled: Tensor | None
    imaging: Imaging
    tomogram: int = 0

    @property
    def wedge(self) -> Wedge:
        return self.imaging.wedge


@dataclass(frozen=True)
class SubtomoDataset(Dataset[Subtomo]):
    """The subtomograms under one normalization and one generation of filled wedges.

    Neither ever changes in place. A `resident` dataset reads each file once, and keeps it.
    """

    folder: SubtomoFolder
    wedges: Sequence[Wedge]  # of each tomogram
    scales: Sequence[Scale] = ()  # of each tomogram
    generation: Path | None = None
    erases_beads: bool = False
    device: torch.device = HOST
    resident: bool = False
    _halves: dict[SubtomoId, Tensor] = field(default_factory=dict)
    _filled: dict[SubtomoId, Tensor] = field(default_factory=dict)

    def __getitem__(self, subtomo: SubtomoId) -> Subtomo:
        tomogram = self.folder.tomogram_of(subtomo)
        filled = self._read_filled(subtomo, self.generation) if self.generation else None
        return Subtomo(self._read_halves(subtomo), filled, self.imaging(tomogram), tomogram)

    def imaging(self, tomogram: int) -> Imaging:
        voxel_size = self.folder.voxel_size(tomogram) or ASSUMED_VOXEL_SIZE
        return Imaging(self.wedges[tomogram], self.folder.ctf(tomogram), voxel_size)

    def scale_of(self, subtomo: SubtomoId) -> Scale:
        return self.scales[self.folder.tomogram_of(subtomo)]

    def as_stored(self) -> "SubtomoDataset":
        """In the units of the files, beads and all."""
        return SubtomoDataset(self.folder, self.wedges, [Scale()] * len(self.wedges))

    def with_scales(self, scales: Sequence[Scale]) -> "SubtomoDataset":
        return (
            self if scales == self.scales else replace(self, scales=scales, _halves={}, _filled={})
        )

    def with_generation(self, generation: Path | None) -> "SubtomoDataset":
        """None gives the prepared subtomograms alone."""
        return replace(self, generation=generation, _filled={})

    def _read_halves(self, subtomo: SubtomoId) -> Tensor:
        if subtomo in self._halves:
            return self._halves[subtomo]
        halves = self.folder.halves(subtomo)
        self.scale_of(subtomo).standardize(halves)
        if self.erases_beads:
            wedge = self.wedges[self.folder.tomogram_of(subtomo)]
            erase_from_halves(halves, self.folder.beads_around(subtomo), wedge)
        return self._placed(halves, self._halves, subtomo)

    def _read_filled(self, subtomo: SubtomoId, generation: Path) -> Tensor:
        if subtomo in self._filled:
            return self._filled[subtomo]
        path = filled_path(generation, subtomo)
        if not (generation.is_dir() and await_file(path)):
            raise InputError(f"{path} was removed during the fit. {_GENERATION_REMEDY}")
        filled = read_subtomo(path, self.folder.edge, _GENERATION_REMEDY)
        return self._placed(self.scale_of(subtomo).standardize(filled), self._filled, subtomo)

    def _placed(self, values: Tensor, kept: dict[SubtomoId, Tensor], subtomo: SubtomoId) -> Tensor:
        values = uploaded(values, self.device)
        return kept.setdefault(subtomo, values) if self.resident else values


def filled_path(generation: Path, subtomo: SubtomoId) -> Path:
    return generation / f"{subtomo.split}-{subtomo.number}.pt"
