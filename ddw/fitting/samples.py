"""The cubes as a fit reads them. Reading is all that a loader does; the rest runs on the device."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from ddw.errors import InputError, SettingsError
from ddw.networks.outliers import remove_streaks
from ddw.parallel.team import await_file
from ddw.physics.ctf import Ctf
from ddw.physics.fourier import radii
from ddw.physics.wedge import Wedge
from ddw.settings.groups import check_per_pair
from ddw.settings.stages import FitSettings
from ddw.subtomos.folder import Cube, CubeFolder, read_cube
from ddw.tomograms.acquisition import stated_wedge, warn_if_contradicted

_GENERATION_REMEDY = "Run the command again with --resume, which makes it anew."


@dataclass(frozen=True)
class Sample:
    """A stored cube of both halves, standardized. `filled` is its latest wedge update."""

    halves: Tensor
    filled: Tensor | None
    wedge: Wedge
    ctf: Ctf | None

    def to(self, device: torch.device) -> "Sample":
        filled = None if self.filled is None else self.filled.to(device)
        return Sample(self.halves.to(device), filled, self.wedge, self.ctf)


@dataclass(frozen=True)
class Dataset:
    """The cubes under one normalization and one generation. Neither ever changes in place."""

    folder: CubeFolder
    wedges: Sequence[Wedge]
    scales: Sequence[tuple[float, float]] = ()  # each tomogram's mean and deviation
    generation: Path | None = None
    without_streaks: bool = False  # of the gold beads within a cube; a filled cube has none

    def scale_of(self, cube: Cube) -> tuple[float, float]:
        return self.scales[self.folder.tomogram_of(cube)]

    def read(self, cube: Cube) -> Sample:
        tomogram, (mean, deviation) = self.folder.tomogram_of(cube), self.scale_of(cube)
        halves = torch.stack([self.folder.read(cube, half) for half in (0, 1)])
        halves, filled = halves.sub_(mean).div_(deviation), None
        if self.generation is not None:
            path = filled_path(self.generation, cube)
            if not (self.generation.is_dir() and await_file(path)):
                raise InputError(f"{path} was removed during the fit. {_GENERATION_REMEDY}")
            filled = (
                read_cube(path, self.folder.edge, _GENERATION_REMEDY).sub_(mean).div_(deviation)
            )
        elif self.without_streaks:
            remove_streaks(halves, self.wedges[tomogram])
        ctf = self.folder.manifest.tomograms[tomogram].ctf if self.folder.manifest else None
        return Sample(halves, filled, self.wedges[tomogram], ctf)


def filled_path(generation: Path, cube: Cube) -> Path:
    return generation / f"{cube.split}-{cube.number}.pt"


def as_recorded(volumes: Tensor, samples: Sequence[Sample]) -> Tensor:
    """Spectra of CTF-free volumes, as each sample's cubes would show them."""
    if not any(sample.ctf for sample in samples):
        return volumes
    radius = radii((volumes.shape[1],) * 3, volumes.device)
    gains = [s.ctf.remainder(radius) if s.ctf else torch.ones_like(radius) for s in samples]
    return volumes * torch.stack(gains)


def wedges_of(folder: CubeFolder, settings: FitSettings) -> list[Wedge]:
    """Each tomogram's wedge: as the options state it, or else as prepare-data recorded it."""
    origins = folder.manifest.tomograms if folder.manifest else [None]
    try:
        check_per_pair(settings, len(origins))
    except ValueError as error:
        raise SettingsError(f"{error}.") from None
    wedges = []
    for index, origin in enumerate(origins):
        name = origin.files[0] if origin else str(folder.root)
        measured, recorded = (origin.measured_wedge, origin.wedge) if origin else (None, None)
        stated = stated_wedge(settings, index, name, measured, settings.staging_dir)
        if stated and stated != recorded:
            warn_if_contradicted(stated, measured, name)
        if (wedge := stated or recorded) is None:
            raise SettingsError(
                f"The missing wedge of {name} is not known. Give --mw-angle, --tilt-range or "
                "--tilt-files."
            )
        wedges.append(wedge)
    return wedges
