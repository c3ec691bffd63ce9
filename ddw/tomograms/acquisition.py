"""What the user says of a tomogram's acquisition, set against what its data shows."""

import re
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from ddw.errors import InputError, SettingsError
from ddw.events import warn
from ddw.formats.optics import Optics, read_optics
from ddw.formats.tilts import read_tilts
from ddw.physics.coverage import Coverage
from ddw.physics.ctf import Ctf
from ddw.physics.wedge import Wedge
from ddw.settings.groups import Acquisition, Wedges, for_pair
from ddw.storage.remote import fetched
from ddw.volumes.source import VoxelSource
from ddw.volumes.volume import AXIS_NAMES, Axes

CONTRADICTION_DEGREES = 5.0
_FLIPPED_BY_DEFAULT = r"(/reconstruction/(even/|odd/)?[^/]+|_Vol\.[^/]+)$"


def choose_axes(settings: Acquisition, coverage: Coverage | None, half: VoxelSource) -> Axes:
    """As the options say; what they leave open, as the data shows; or else the usual z and y."""
    found = Axes(coverage.beam_axis, coverage.tilt_axis) if coverage else Axes()
    beams = (
        [AXIS_NAMES.index(settings.beam_axis)] if settings.beam_axis else [found.beam, found.tilt]
    )
    tilts = (
        [AXIS_NAMES.index(settings.tilt_axis)] if settings.tilt_axis else [found.tilt, found.beam]
    )
    axes = next(Axes(beam, tilt) for beam in beams for tilt in tilts if beam != tilt)
    if coverage and axes != found:
        warn(f"{half.path}: the options say {axes}, but the data shows {found}.")
    if not (coverage or settings.beam_axis):
        warn(
            f"{half.path}: the data does not show its axes, so taking {axes}. "
            + (
                "z is not its thin axis: "
                if half.shape[0] > 1.5 * min(half.shape)
                else "If that is wrong, "
            )
            + "give --beam-axis and --tilt-axis."
        )
    return axes


def stated_wedge(
    settings: Wedges, index: int, name: str, measured: Wedge | None, staging: Path
) -> Wedge | None:
    """The wedge that the options give a pair, if they give one."""
    if file := for_pair(settings.tilt_files, index):
        tilts = read_tilts(fetched(file, staging), name)
        return _leaning_as_measured(Wedge(min(tilts), max(tilts)), measured, file)
    if settings.tilt_range:
        return Wedge(
            for_pair(settings.tilt_range[::2], index), for_pair(settings.tilt_range[1::2], index)
        )
    return Wedge.of_width(settings.mw_angle) if settings.mw_angle else None


def contradicts(stated: Wedge, measured: Wedge | None) -> bool:
    return measured is not None and wedge_distance(stated, measured) > CONTRADICTION_DEGREES


def warn_if_contradicted(stated: Wedge, measured: Wedge | None, name: str) -> None:
    if contradicts(stated, measured):
        warn(
            f"{name}: the stated tilts are {stated}, but the data shows {measured}. "
            "Going on with the stated ones."
        )


def _leaning_as_measured(wedge: Wedge, measured: Wedge | None, file: str) -> Wedge:
    """Programs disagree on the sign of a tilt, so only the data says which way a wedge leans."""
    if measured:
        return min(wedge, wedge.mirrored(), key=lambda option: wedge_distance(option, measured))
    if contradicts(wedge, wedge.mirrored()):
        warn(f"The data cannot confirm the sign of the tilts in {file}; taking {wedge}.")
    return wedge


def wedge_distance(first: Wedge, second: Wedge) -> float:
    return max(abs(a - b) for a, b in zip(first.limits, second.limits, strict=True))


def choose_ctf(settings: Acquisition, index: int, half: VoxelSource, staging: Path) -> Ctf | None:
    """Options beat metadata, which beats the defaults."""
    file = for_pair(settings.ctf_files, index)
    optics = asdict(read_optics(fetched(file, staging), str(half.path)) if file else Optics())
    given = {name: getattr(settings, name) for name in optics}
    given["defocus_um"] = for_pair(settings.defocus_um, index)
    values = {k: v for source in (optics, given) for k, v in source.items() if v is not None}
    if "defocus_um" not in values:
        if file:
            raise InputError(f"{file} holds no defocus for {half.path}. Give --defocus-um.")
        return None
    if "phase_flipped" not in values and re.search(_FLIPPED_BY_DEFAULT, str(half.path.absolute())):
        raise SettingsError(
            f"{half.path} looks like Warp's or AreTomo3's, which flip the phases by default. "
            "Give --phase-flipped or --no-phase-flipped."
        )
    if not (voxel_size := voxel_size_of(settings, half)):
        raise SettingsError(
            f"The header of {half.path} has no voxel size, which the CTF depends on. "
            "Give --voxel-size-angstrom."
        )
    return Ctf(voxel_size=voxel_size, **values)


def voxel_size_of(settings: Acquisition, half: VoxelSource) -> float:
    """0 if it is not known. Many programs write 1 into a header for that."""
    return settings.voxel_size_angstrom or (0.0 if half.voxel_size == 1 else half.voxel_size)


def warn_of_doubtful_voxel_size(
    settings: Acquisition, halves: Sequence[VoxelSource], assumed: float
) -> None:
    first, last, size = halves[0], halves[-1], voxel_size_of(settings, halves[0])
    if differ_in_voxel_size(list(sizes := first.placement.voxel_size)):
        warn(
            f"The voxels of {first.path} are {' × '.join(f'{one:g}' for one in sizes)} Å along "
            f"x, y and z, but ddw takes them as cubes of {size:g} Å. If the header is right, "
            "resample the tomogram first."
        )
    if settings.voxel_size_angstrom:
        return
    if not size:
        warn(
            f"The header of {first.path} has no voxel size, so {assumed:g} Å is assumed. "
            "Give --voxel-size-angstrom."
        )
    elif differ_in_voxel_size([size, voxel_size_of(settings, last)]):
        warn(
            f"The header of {first.path} has voxels of {size:g} Å, but that of {last.path} has "
            f"{last.voxel_size:g} Å. Taking {size:g} Å; if that is wrong, give "
            "--voxel-size-angstrom."
        )


def differ_in_voxel_size(sizes: list[float]) -> bool:
    known = [size for size in sizes if size]
    return bool(known) and max(known) > 1.02 * min(known)


def warn_of_mixed_voxel_sizes(sizes: list[float]) -> None:
    if differ_in_voxel_size(sizes):
        low, high = min(filter(None, sizes)), max(sizes)
        warn(f"Voxel sizes range from {low:g} to {high:g} Å. One model suits one size.")
