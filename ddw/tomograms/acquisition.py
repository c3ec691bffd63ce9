"""What the user says of a tomogram's acquisition, set against what its data shows."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ddw.errors import InputError, SettingsError
from ddw.events import warn
from ddw.formats.corrected import earlier_correction
from ddw.formats.imod import says_phase_flipped
from ddw.formats.optics import MICROSCOPE, Optics, read_optics
from ddw.formats.tilts import read_found_tilts, read_tilts, read_x_tilt
from ddw.physics.coverage import Coverage
from ddw.physics.ctf import Ctf
from ddw.physics.wedge import Wedge
from ddw.settings.groups import Acquisition, Wedges, flag, for_pair
from ddw.storage.remote import fetched
from ddw.volumes.source import VoxelSource
from ddw.volumes.volume import AXIS_NAMES, Axes

CONTRADICTION_DEGREES = 5.0
MAX_X_TILT_DEGREES = 3.0  # a tilt step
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


def choose_wedge(
    settings: Wedges,
    index: int,
    name: str,
    measured: Wedge | None,
    staging: Path,
    found_file: Path | None,
) -> tuple[Wedge | None, str]:
    """The stated wedge, and where the tilts come from. Options beat the data's own evidence,
    and that beats a file that was only found near the tomogram.
    """
    given = for_pair(settings.tilt_files, index)
    if file := fetched(given, staging) if given else found_file:
        _warn_of_x_tilt(file, name)
    if stated := stated_wedge(settings, index, name, measured, staging):
        warn_if_contradicted(stated, measured, name)
        return stated, given or flag("tilt_range" if settings.tilt_range else "mw_angle")
    if found_file and (found := _found_wedge(found_file, name, measured)):
        return found
    return None, "the data"


def _found_wedge(file: Path, name: str, measured: Wedge | None) -> tuple[Wedge, str] | None:
    try:
        tilts, source = read_found_tilts(file, name)
    except InputError as error:
        warn(f"{error} Measuring the tilts from the data instead.")
        return None
    wedge = _leaning_as_measured(Wedge(min(tilts), max(tilts)), measured, str(file))
    if contradicts(wedge, measured):
        warn(
            f"{name}: {file} lists tilts from {wedge}, but the data shows {measured}. Going by "
            "the data, as tilts may have been left out. To use the file, give it as --tilt-files."
        )
        return None
    return wedge, source


def _warn_of_x_tilt(file: Path, name: str) -> None:
    if abs(degrees := read_x_tilt(file, name)) > MAX_X_TILT_DEGREES:
        warn(
            f"{name} was levelled by {degrees:g}° about X (see {file}), which turns its missing "
            "wedge. ddw does not turn the wedge, so it is filled less well. For the best result, "
            "reconstruct without levelling about X."
        )


def refuse_tilt_stack(half: VoxelSource, tilt_file: Path) -> None:
    """For a volume whose data shows no wedge."""
    try:
        count = len(read_tilts(tilt_file, str(half.path)))
    except InputError:
        return
    if count == half.shape[0]:
        raise InputError(
            f"{half.path} seems to be a stack of tilt images: it has no missing wedge, and one "
            f"section for each of the {count} angles in {tilt_file}. Give its reconstruction. If "
            "it is a tomogram, give --tilt-range and no --tilt-files."
        )


def contradicts(stated: Wedge, measured: Wedge | None) -> bool:
    return measured is not None and stated.distance(measured) > CONTRADICTION_DEGREES


def warn_if_contradicted(stated: Wedge, measured: Wedge | None, name: str) -> None:
    if contradicts(stated, measured):
        warn(
            f"{name}: the stated tilts are {stated}, but the data shows {measured}. "
            "Going on with the stated ones."
        )


def _leaning_as_measured(wedge: Wedge, measured: Wedge | None, file: str) -> Wedge:
    """Programs disagree on the sign of a tilt, so only the data says which way a wedge leans."""
    if measured:
        return min(wedge, wedge.with_opposite_tilts(), key=measured.distance)
    if contradicts(wedge, wedge.with_opposite_tilts()):
        warn(f"The data cannot confirm the sign of the tilts in {file}; taking {wedge}.")
    return wedge


def choose_ctf(
    settings: Acquisition, index: int, half: VoxelSource, staging: Path
) -> tuple[Ctf | None, dict[str, str]]:
    """With the source of each value that is no default. Options beat metadata."""
    file = for_pair(settings.ctf_files, index)
    optics = read_optics(fetched(file, staging), str(half.path)) if file else Optics()
    values: dict[str, Any] = {}
    sources = {}
    if says_phase_flipped(half.labels):
        values["phase_flipped"], sources["phase_flipped"] = True, "IMOD's label in the header"
    for name in ("defocus_um", *MICROSCOPE):
        given = getattr(settings, name)
        if (given := for_pair(given, index) if name == "defocus_um" else given) is not None:
            values[name], sources[name] = given, flag(f"no_{name}" if given is False else name)
        elif (read := getattr(optics, name)) is not None:
            values[name], sources[name] = read, optics.sources.get(name, file)
    if "defocus_um" not in values:
        if file:
            raise InputError(f"{file} holds no defocus for {half.path}. Give --defocus-um.")
        return None, {}
    if not settings.correct_ctf_again and (evidence := earlier_correction(half.path)):
        raise SettingsError(
            f"The CTF of {half.path} is corrected already: {evidence}. A second correction would "
            "distort the result. Run without CTF correction, or give --correct-ctf-again."
        )
    if file and "voltage_kv" not in values:
        warn(f"{file} gives no voltage, so {Ctf.voltage_kv:g} kV is assumed. Give --voltage-kv.")
    if "phase_flipped" not in values and re.search(_FLIPPED_BY_DEFAULT, str(half.path.absolute())):
        raise SettingsError(
            f"{half.path} looks like Warp's or AreTomo3's, which flip the phases by default. "
            "Give --phase-flipped or --no-phase-flipped."
        )
    if "phase_flipped" not in values and file and file.lower().endswith(".defocus"):
        warn(
            f"The header of {half.path} has no label of IMOD's CTF correction, so its phases are "
            "taken as not flipped. If you corrected the CTF in IMOD, give --phase-flipped."
        )
    if not (voxel_size := voxel_size_of(settings, half)):
        raise SettingsError(
            f"The header of {half.path} has no voxel size, which the CTF depends on. "
            "Give --voxel-size-angstrom."
        )
    return Ctf(voxel_size=voxel_size, **values), sources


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


def warn_of_listed_voxel_size(
    settings: Acquisition, half: VoxelSource, listed: float | None
) -> None:
    size = voxel_size_of(settings, half)
    if not listed or settings.voxel_size_angstrom:
        return
    if not size or differ_in_voxel_size([size, listed]):
        warn(
            f"The STAR file gives {half.path} voxels of {listed:g} Å, but ddw goes by the header, "
            f"which has {f'{size:g} Å' if size else 'none'}. If the STAR file is right, give "
            f"--voxel-size-angstrom {listed:g}."
        )


def differ_in_voxel_size(sizes: list[float]) -> bool:
    known = [size for size in sizes if size]
    return bool(known) and max(known) > 1.02 * min(known)


def warn_of_mixed_voxel_sizes(sizes: list[float]) -> None:
    if differ_in_voxel_size(sizes):
        low, high = min(filter(None, sizes)), max(sizes)
        warn(f"Voxel sizes range from {low:g} to {high:g} Å. One model suits one size.")
