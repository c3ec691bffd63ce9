"""The tilt angles that went into a reconstruction, from any program's file."""

from pathlib import Path

from ddw.errors import InputError
from ddw.formats.angle_list import parse_angle_list
from ddw.formats.aretomo import parse_aln_angles
from ddw.formats.kinds import kind_of
from ddw.formats.numbers import Cell, folded, lines
from ddw.formats.star import parse_star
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
    angles = [_angle(cell, level) for cell in cells]
    _check_span(path, angles)
    return angles


def _star_angles(path: Path, text: str, name: str | None) -> list[Cell]:
    tables = parse_star(path, text)
    if listing := TomogramList.among(path, tables):
        row = listing.row(name)
        if all(label in row for label in LIMITS):
            return [row[label] for label in LIMITS]
        table = listing.series(row)
    else:
        table = tilt_table(path, tables)
    return table.column(angle_label(table) or "")


def _mdoc_angles(path: Path, text: str) -> list[Cell]:
    angles, waiting = [], None
    for line, where in lines(path, folded(text)):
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
