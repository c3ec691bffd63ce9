"""Reading a folder of subtomograms, ours or DeepDeWedge's."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ddw.archives import archived, unarchived
from ddw.errors import InputError, reading
from ddw.physics.beads import Bead
from ddw.physics.ctf import Remainder
from ddw.physics.resampling import resampling_matrix
from ddw.storage.atomic import write_file
from ddw.subtomos.manifest import SPLITS, Manifest, Split, read_manifest
from ddw.subtomos.ownership import half_folder

_REMEDY = "Run prepare-data with --overwrite."
_ROOMY_EDGE = 80


class SubtomoId(NamedTuple):
    split: Split
    number: int


@dataclass(frozen=True)
class SubtomoFolder:
    root: Path
    manifest: Manifest | None
    counts: dict[Split, int]
    edge: int  # of `halves`
    identity: str  # changes when the subtomograms do
    factors: tuple[float, ...] = ()  # by which `halves` resamples each tomogram, if any

    @classmethod
    def open(cls, root: Path) -> Self:
        manifest = read_manifest(root)
        counts = {split: _count(root, split, manifest) for split in SPLITS}
        if not counts["fitting"]:
            raise InputError(
                f"{root} holds no fitting subtomograms. Run prepare-data, or check --subtomo-dir."
            )
        if manifest:
            return cls(root, manifest, counts, manifest.stored_edge, manifest.identity)
        first = read_subtomo(half_folder(root, "fitting", 1) / "0.pt")
        digest = hashlib.sha256(first.numpy().tobytes() + repr(counts).encode())
        return cls(root, None, counts, len(first), digest.hexdigest()[:16])

    def resampled(self, factors: Sequence[float]) -> Self:
        """With voxels that many times as large. Cubes that would grow large keep their middle."""
        if set(factors) <= {1}:
            return self
        edge = min(int((self.edge - 1) / max(factors)) + 1, max(self.edge, _ROOMY_EDGE))
        return replace(self, edge=edge, factors=tuple(factors))

    def voxel_size(self, tomogram: int = 0) -> float:
        """Of that tomogram's `halves`; 0 if it is not known."""
        stored = self.manifest.tomograms[tomogram].voxel_size if self.manifest else 0.0
        return stored * self._factor(tomogram)

    def ctf(self, tomogram: int) -> Remainder | None:
        """What its correction has left in that tomogram's `halves`."""
        stored = self.manifest.tomograms[tomogram].ctf if self.manifest else None
        return Remainder(stored, self._factor(tomogram)) if stored else None

    def subtomos(self, split: Split, at_most: int | None = None) -> list[SubtomoId]:
        """All the subtomograms of a split, or some that are spread evenly over it."""
        count = self.counts[split]
        taken = min(count, at_most or count)
        return [SubtomoId(split, index * count // taken) for index in range(taken)]

    def tomogram_of(self, subtomo: SubtomoId) -> int:
        return self.manifest.subtomos[subtomo.split][subtomo.number][0] if self.manifest else 0

    def beads_around(self, subtomo: SubtomoId) -> list[Bead]:
        """Those of its tomogram, placed relative to its corner."""
        if self.manifest is None:
            return []
        tomogram, *corner = self.manifest.subtomos[subtomo.split][subtomo.number]
        beads, factor = self.manifest.tomograms[tomogram].beads, self._factor(tomogram)
        first = [at + self._first_place(tomogram) for at in corner]
        return [bead.seen_from(first).resampled(factor) for bead in beads]

    def read(self, subtomo: SubtomoId, half: int) -> Tensor:
        """As it is stored."""
        path = half_folder(self.root, subtomo.split, half) / f"{subtomo.number}.pt"
        return read_subtomo(path, self.manifest.stored_edge if self.manifest else self.edge)

    def halves(self, subtomo: SubtomoId) -> Tensor:
        stored = torch.stack([self.read(subtomo, half) for half in (0, 1)])
        if not self.factors:
            return stored
        tomogram = self.tomogram_of(subtomo)
        grid = self.edge, self._factor(tomogram), self._first_place(tomogram)
        matrix = torch.from_numpy(resampling_matrix(stored.shape[-1], *grid))
        for _ in range(3):
            stored = torch.tensordot(stored, matrix, ([1], [1]))
        return stored

    def _factor(self, tomogram: int) -> float:
        return self.factors[tomogram] if self.factors else 1.0

    def _first_place(self, tomogram: int) -> float:
        """Of `halves`, in stored voxels."""
        assert self.manifest
        return (self.manifest.stored_edge - 1 - (self.edge - 1) * self._factor(tomogram)) / 2


def write_subtomo(path: Path, subtomo: Tensor) -> None:
    write_file(path, archived(subtomo.clone(memory_format=torch.contiguous_format)))


def read_subtomo(path: Path, edge: int | None = None, remedy: str = _REMEDY) -> Tensor:
    with reading(path):
        content = path.read_bytes()
    try:
        subtomo = unarchived(content)
        whole = subtomo.shape == (edge or len(subtomo),) * 3 and not subtomo.is_complex()
        whole = whole and bool((subtomo := subtomo.float()).sum().isfinite())
    except Exception:
        whole = False
    if not whole:
        raise InputError(
            f"{path} is damaged: it is not a whole subtomogram of finite values. {remedy}"
        )
    return subtomo


def _count(root: Path, split: Split, manifest: Manifest | None) -> int:
    """How many subtomograms a split has, once both halves of each are seen to be there."""
    folders = [half_folder(root, split, half) for half in (0, 1)]
    with reading(root):
        listings = [
            {name for name in os.listdir(folder) if name.endswith(".pt") and name[0].isdigit()}
            if folder.is_dir()
            else set()
            for folder in folders
        ]
    count = len(manifest.subtomos[split]) if manifest else max(map(len, listings))
    for folder, names in zip(folders, listings, strict=True):
        for number in range(count):
            if f"{number}.pt" not in names:
                raise InputError(f"{folder}/{number}.pt is missing. {_REMEDY}")
    return count
