"""The tilt angles that went into a reconstruction, from any program's file."""

from contextlib import suppress
from pathlib import Path
from statistics import median

from ddw.errors import InputError
from ddw.formats.angle_list import parse_angle_list
from ddw.formats.aretomo import parse_aln_angles
from ddw.formats.etomo import angles_in_use, x_axis_tilt
from ddw.formats.kinds import kind_of
from ddw.formats.numbers import Cell, check_tilt_count, lines, plain_signs
from ddw.formats.star import Table, parse_star
from ddw.formats.text import read_text
from ddw.formats.tomogram_list import LIMITS, TomogramList, angle_label, tilt_table
from ddw.formats.warp import WarpSeries

MAX_TILT = 90.0
MIN_SPAN = 3.2  # just over π, so that no list in radians passes


def read_tilts(path: Path, name: str | None = None) -> list[float]:
    """Degrees, in the file's order and with the file's sign, on which programs disagree.

    In a STAR file that lists tomograms, `name` picks the row: a tomogram's name, or the file name
    or path of one of its volumes.
    """
    text, level = read_text(path), 0.0
    match kind_of(path, text):
        case "warp":
            series = WarpSeries.parse(path, text)
            cells, level = series.angles(), series.level()
        case "star":
            cells = _star_angles(path, text, name)
        case "mdoc":
            cells = _mdoc_angles(path, text)
        case "aln":
            cells = parse_aln_angles(path, text)
        case "numbers":
            cells = parse_angle_list(path, text)
        case "session" | "defocus":
            cells = []
    check_tilt_count(path, len(cells))
    angles = [_angle(cell, level) for cell in cells]
    _check_span(path, angles)
    return angles


def read_found_tilts(path: Path, name: str | None = None) -> tuple[list[float], str]:
    """For a file beside a tomogram, which IMOD may have used only in part. With their source."""
    angles, commands = angles_in_use(path, read_tilts(path, name))
    if commands is None:
        return angles, str(path.absolute())
    _check_span(commands, angles)
    angles = [_angle(Cell(str(angle), str(commands)), 0.0) for angle in angles]
    return angles, f"{path.absolute()} and {commands.name}"


def read_x_tilt(path: Path, name: str | None = None) -> float:
    """The degrees by which the reconstruction was turned about X; 0 if the file does not say."""
    with suppress(InputError):  # reading its tilts tells of a file's faults
        text = read_text(path)
        match kind_of(path, text):
            case "warp":
                return WarpSeries.parse(path, text).level("X")
            case "star":
                cells = _star_series(path, text, name).column("rlnTomoXTilt")
                return median([cell.number() for cell in cells] or [0.0])
            case "numbers":
                return x_axis_tilt(path)
    return 0.0


def _star_series(path: Path, text: str, name: str | None) -> Table:
    """A row for each tilt; or, from IsoNet2, one row with the `LIMITS`."""
    tables = parse_star(path, text)
    if (listing := TomogramList.among(path, tables)) is None:
        return tilt_table(path, tables)
    row = listing.row(name)
    return Table("", list(LIMITS), [row]) if row.keys() >= set(LIMITS) else listing.series(row)


def _star_angles(path: Path, text: str, name: str | None) -> list[Cell]:
    table = _star_series(path, text, name)
    labels = [label] if (label := angle_label(table)) else LIMITS
    return [cell for label in labels for cell in table.column(label)]


def _mdoc_angles(path: Path, text: str) -> list[Cell]:
    """mdocfile (0.2.3) is not used: it fails on a title such as "Müller" in Windows' encoding."""
    angles, waiting = [], None
    for line, where in lines(path, plain_signs(text)):
        key, _, value = line.partition("=")
        key = "".join(key.lower().split())
        if key == "tiltangle":
            angles.append(Cell(value.strip(), where))
            waiting = None
        elif key == "[zvalue":
            if waiting:
                break
            waiting = where
    if waiting:
        raise InputError(
            f"{waiting}: this section has no TiltAngle. Add it, or remove the section."
        )
    return angles


def _angle(cell: Cell, level: float) -> float:
    angle = cell.number() + level
    if abs(angle) > MAX_TILT:
        raise InputError(
            f"{cell.where}: a tilt of {angle:g}° is outside ±{MAX_TILT:g}°. Give tilt angles in "
            "degrees, with 0 for the untilted stage."
        )
    return angle


def _check_span(path: Path, angles: list[float]) -> None:
    if len(set(angles)) < 2:
        held = f"only the tilt angle {angles[0]:g}°" if angles else "no tilt angles"
        raise InputError(f"{path} holds {held}. Give the angles of a whole tilt series.")
    if max(angles) - min(angles) < MIN_SPAN:
        raise InputError(
            f"The tilts in {path} reach only from {min(angles):g} to {max(angles):g}. Give the "
            "angles of a whole tilt series, in degrees and not in radians."
        )
