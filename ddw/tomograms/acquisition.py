"""What the user says of a tomogram's acquisition, set against what its data shows."""

import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ddw.errors import InputError, SettingsError
from ddw.events import warn
from ddw.formats.corrected import earlier_correction
from ddw.formats.imod import says_phase_flipped
from ddw.formats.optics import MICROSCOPE, Optics, read_optics
from ddw.formats.tilts import read_found_tilts, read_tilts, read_x_tilt
from ddw.physics.coverage import GAP_WIDTHS, Coverage
from ddw.physics.ctf import Ctf
from ddw.physics.wedge import LEAST_TURN, Wedge
from ddw.settings.groups import Acquisition, Wedges, flag, for_pair
from ddw.storage.remote import fetched
from ddw.volumes.source import VoxelSource
from ddw.volumes.volume import AXIS_NAMES, Axes

CONTRADICTION_DEGREES = 5.0
_FLIPPED_BY_DEFAULT = r"(/reconstruction/(even/|odd/)?[^/]+|_Vol\.[^/]+)$"
_UPRIGHT_PRODUCERS = (".xml", ".star")  # Warp, RELION and IsoNet store the beam along z
_SLAB = 1.5, 2.0  # its width over its thickness, if that lies along z, and along y
_ANGLES = np.arange(-90, 90, 0.5)

# Is told why a run cannot go on. It raises, unless the files are only being inspected.
Stop = Callable[[str], None]


def choose_axes(
    settings: Acquisition,
    coverage: Coverage | None,
    half: VoxelSource,
    tilt_file: Path | None,
    stop: Stop,
) -> Axes:
    """As the options say. What they leave open is told by the data, the producer or the shape."""
    depth, height, width = half.shape
    if coverage:
        found = Axes(coverage.beam_axis, coverage.tilt_axis)
    elif tilt_file and tilt_file.suffix in _UPRIGHT_PRODUCERS:
        found = Axes()
    elif _SLAB[1] * height <= min(depth, width):
        found = Axes(1, 0)
    else:
        found, is_slab = Axes(), _SLAB[0] * depth <= min(height, width)
        # --mw-angle is DeepDeWedge's option, whose tomograms have the beam along z.
        if not (is_slab or settings.beam_axis or settings.mw_angle):
            stop(
                f"Neither the data nor the shape of {half.path} shows its axes. Give --beam-axis "
                "and --tilt-axis; most programs write --beam-axis z --tilt-axis y."
            )
    beams, tilts = [found.beam, found.tilt], [found.tilt, found.beam]
    beams = [AXIS_NAMES.index(settings.beam_axis)] if settings.beam_axis else beams
    tilts = [AXIS_NAMES.index(settings.tilt_axis)] if settings.tilt_axis else tilts
    axes = next(Axes(beam, tilt) for beam in beams for tilt in tilts if beam != tilt)
    if coverage and axes != found:
        warn(f"{half.path}: the options say {axes}, but the data shows {found}.")
    return axes


def stated_wedge(
    settings: Wedges, index: int, name: str, measured: Wedge | None, staging: Path
) -> Wedge | None:
    """The wedge that the options give a pair, if they give one. The data adds what they cannot."""
    if file := for_pair(settings.tilt_files, index):
        path = fetched(file, staging)
        return _as_measured(read_tilts(path, name), read_x_tilt(path, name), measured)
    if settings.tilt_range:
        low, high = (for_pair(settings.tilt_range[end::2], index) for end in (0, 1))
    elif settings.mw_angle:
        low, high = Wedge.of_width(settings.mw_angle).limits
    else:
        return None
    return measured.with_limits(low, high) if measured else Wedge(low, high)


def found_wedge(
    found_file: Path, name: str, measured: Wedge | None, stop: Stop
) -> tuple[Wedge | None, str]:
    """With its source. A file that was only found wins unless the data clearly lacks its tilts."""
    try:
        tilts, source = read_found_tilts(found_file, name)
    except InputError as error:
        warn(f"{error} Measuring the tilts from the data instead.")
        return None, "the data"
    levelled = read_x_tilt(found_file, name)
    wedge = _as_measured(tilts, levelled, measured)
    if measured is None:
        if contradicts(wedge, wedge.mirrored()) or abs(levelled) > CONTRADICTION_DEGREES:
            stop(
                f"Programs disagree on the signs of the angles in {found_file}, and the data of "
                f"{name} does not show which way its wedge leans. Give --tilt-range."
            )
        return wedge, source
    if levelled and abs(abs(levelled) - abs(measured.about_x)) > CONTRADICTION_DEGREES:
        warn(
            f"{name} was levelled by {levelled:g}° about X, says {found_file}, but its wedge is "
            f"turned by {measured.about_x:g}°. Going by the data."
        )
    if (_held(wedge) & ~_held(measured.inset(-CONTRADICTION_DEGREES))).any():
        warn(
            f"{name}: {found_file} lists tilts from {wedge}, but the data shows {measured}. Going "
            "by the data, as tilts may have been left out. To use the file, give --tilt-files."
        )
        return None, "the data"
    return wedge, source


def refuse_tilt_stack(half: VoxelSource, tilt_file: Path | None) -> None:
    """For a volume whose data shows no wedge."""
    sign = "the name of one" if half.path.suffix.lower() in (".st", ".ali", ".mrcs") else ""
    with suppress(InputError):
        if tilt_file and len(read_tilts(tilt_file, str(half.path))) == half.shape[0]:
            sign = f"one section for each of the {half.shape[0]} angles in {tilt_file}"
    if sign:
        raise InputError(
            f"{half.path} seems to be a stack of tilt images: it has no missing wedge, and {sign}. "
            "Give its reconstruction, or make halves of the aligned stack with `ddw make-halves`. "
            "If it is a tomogram, give --tilt-range and no --tilt-files."
        )


def contradicts(stated: Wedge, measured: Wedge | None) -> bool:
    return measured is not None and stated.distance(measured) > CONTRADICTION_DEGREES


def warn_if_contradicted(stated: Wedge, measured: Wedge | None, name: str) -> None:
    if contradicts(stated, measured):
        warn(
            f"{name}: the stated tilts are {stated}, but the data shows {measured}. "
            "Going on with the stated ones."
        )


def _as_measured(tilts: Sequence[float], levelled: float, measured: Wedge | None) -> Wedge:
    """Programs disagree on signs, so only the data says which way a wedge leans and is turned."""
    listed = Wedge.of_tilts(tilts)
    if measured is None:
        return listed
    if abs(abs(levelled) - abs(measured.about_x)) < LEAST_TURN < abs(levelled):
        measured = replace(measured, about_x=math.copysign(levelled, measured.about_x))
    options = listed, listed.with_opposite_tilts()
    own = min(options, key=lambda option: (_held(option) != _held(measured)).sum())
    # A gap that is too narrow for the data to show could lie on either side.
    gaps = tuple(gap for gap in own.gaps if measured.gaps or gap[1] - gap[0] >= GAP_WIDTHS[0])
    return replace(measured.with_limits(*own.limits), gaps=gaps, tilts=own.tilts)


def _held(wedge: Wedge) -> np.ndarray:
    """Which of `_ANGLES` were measured."""
    held = [(low <= _ANGLES) & (high >= _ANGLES) for low, high in wedge.sectors]
    return np.logical_or.reduce(held)


def choose_ctf(
    settings: Acquisition, index: int, half: VoxelSource, voxel_size: float, staging: Path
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
        raise SettingsError(
            f"{file} gives no voltage, which the CTF depends on. Give --voltage-kv."
        )
    if "phase_flipped" not in values and re.search(_FLIPPED_BY_DEFAULT, str(half.path.absolute())):
        raise SettingsError(
            f"{half.path} looks like Warp's or AreTomo3's, which flip the phases by default. "
            "Give --phase-flipped or --no-phase-flipped."
        )
    if "phase_flipped" not in values and file and file.lower().endswith(".defocus"):
        raise SettingsError(
            f"The header of {half.path} has no label of IMOD's CTF correction. If you corrected "
            "the CTF in IMOD, give --phase-flipped, and otherwise --no-phase-flipped."
        )
    if not voxel_size:
        raise SettingsError(
            f"The header of {half.path} has no voxel size, which the CTF depends on. "
            "Give --voxel-size-angstrom."
        )
    return Ctf(voxel_size=voxel_size, **values), sources


def choose_voxel_size(
    settings: Acquisition, halves: Sequence[VoxelSource], listed: float | None, stop: Stop
) -> tuple[float, str]:
    """In Å, or 0 if nothing states it; and its source. `listed` is from a STAR file."""
    if settings.voxel_size_angstrom:
        return settings.voxel_size_angstrom, flag("voxel_size_angstrom")
    fix = "Give the right size with --voxel-size-angstrom."
    known = [half for half in halves if half.voxel_size not in (0, 1)]  # many write 1 for unknown
    if not known:
        return listed or 0.0, "the STAR file"
    first, last, size = known[0], known[-1], known[0].voxel_size
    if differ_in_voxel_size(list(sizes := first.placement.voxel_size)):
        stop(
            f"The voxels of {first.path} are {' × '.join(f'{one:g}' for one in sizes)} Å along "
            "x, y and z, but ddw needs cubes. If the header is right, resample the tomogram. If it "
            "is wrong, give --voxel-size-angstrom."
        )
    elif differ_in_voxel_size([size, last.voxel_size]):
        stop(
            f"The header of {first.path} has voxels of {size:g} Å, but that of {last.path} has "
            f"{last.voxel_size:g} Å. {fix}"
        )
    elif differ_in_voxel_size([size, listed or 0]):
        stop(
            f"The STAR file gives {first.path} voxels of {listed:g} Å, but its header has "
            f"{size:g} Å. {fix}"
        )
    return size, "the header"


def differ_in_voxel_size(sizes: list[float]) -> bool:
    known = [size for size in sizes if size]
    return bool(known) and max(known) > 1.02 * min(known)


def warn_of_mixed_voxel_sizes(sizes: list[float]) -> None:
    if differ_in_voxel_size(sizes):
        low, high = min(filter(None, sizes)), max(sizes)
        warn(
            f"Voxel sizes range from {low:g} to {high:g} Å. One model suits one size, so "
            "tomograms of another size are resampled for it. A fit for each size does better."
        )
