"""Reading a folder of cubes, ours or DeepDeWedge's."""

import hashlib
import io
import os
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ddw.errors import InputError, reading
from ddw.storage.archive import verified
from ddw.storage.atomic import write_file
from ddw.subtomos.custody import half_folder
from ddw.subtomos.manifest import SPLITS, Manifest, Split, read_manifest

_REMEDY = "Run prepare-data with --overwrite."


class Cube(NamedTuple):
    split: Split
    number: int


@dataclass(frozen=True)
class CubeFolder:
    root: Path
    manifest: Manifest | None
    counts: dict[Split, int]
    edge: int
    identity: str  # changes when the cubes do

    @classmethod
    def open(cls, root: Path) -> Self:
        manifest = read_manifest(root)
        counts = {split: _count(root, split, manifest) for split in SPLITS}
        if not counts["fitting"]:
            raise InputError(
                f"{root} holds no fitting cubes. Run prepare-data, or check --subtomo-dir."
            )
        if manifest:
            return cls(root, manifest, counts, manifest.stored_edge, manifest.identity)
        first = read_cube(half_folder(root, "fitting", 1) / "0.pt")
        digest = hashlib.sha256(first.numpy().tobytes() + repr(counts).encode())
        return cls(root, None, counts, len(first), digest.hexdigest()[:16])

    def cubes(self, split: Split, at_most: int | None = None) -> list[Cube]:
        """All the cubes of a split, or some that are spread evenly over it."""
        count = self.counts[split]
        taken = min(count, at_most or count)
        return [Cube(split, index * count // taken) for index in range(taken)]

    def tomogram_of(self, cube: Cube) -> int:
        return self.manifest.cubes[cube.split][cube.number][0] if self.manifest else 0

    def read(self, cube: Cube, half: int) -> Tensor:
        return read_cube(half_folder(self.root, cube.split, half) / f"{cube.number}.pt", self.edge)


def write_cube(path: Path, cube: Tensor) -> None:
    buffer = io.BytesIO()
    torch.save(cube.clone(memory_format=torch.contiguous_format), buffer)
    write_file(path, buffer.getbuffer())


def read_cube(path: Path, edge: int | None = None, remedy: str = _REMEDY) -> Tensor:
    with reading(path):
        content = path.read_bytes()
    try:
        cube = torch.load(verified(content), map_location="cpu", weights_only=True).float()
        whole = cube.shape == (edge or len(cube),) * 3 and bool(cube.sum().isfinite())
    except Exception:  # torch.load names no error types
        whole = False
    if not whole:
        raise InputError(f"{path} is damaged: it is not a whole cube of finite values. {remedy}")
    return cube


def _count(root: Path, split: Split, manifest: Manifest | None) -> int:
    """How many cubes a split has, once both halves of each are seen to be there."""
    folders = [half_folder(root, split, half) for half in (0, 1)]
    with reading(root):
        listings = [
            {name for name in os.listdir(folder) if name.endswith(".pt") and name[0].isdigit()}
            if folder.is_dir()
            else set()
            for folder in folders
        ]
    count = len(manifest.cubes[split]) if manifest else max(map(len, listings))
    for folder, names in zip(folders, listings, strict=True):
        for number in range(count):
            if f"{number}.pt" not in names:
                raise InputError(f"{folder}/{number}.pt is missing. {_REMEDY}")
    return count
