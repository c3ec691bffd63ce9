"""The defocus and the microscope's settings, from the metadata of a reconstruction."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import TypeVar

from ddw.errors import InputError
from ddw.formats.aretomo import SESSION, parse_session, session_beside
from ddw.formats.etomo import ctf_commands, parse_defocus
from ddw.formats.kinds import kind_of
from ddw.formats.numbers import Cell, check_columns, number_rows
from ddw.formats.star import Row, Table, parse_star
from ddw.formats.text import read_text
from ddw.formats.tomogram_list import SERIES, TomogramList, angle_label, tilt_table
from ddw.formats.warp import WarpSeries
from ddw.settings.groups import OPTICS_LIMITS

T = TypeVar("T")

MICROSCOPE = ("voltage_kv", "cs_mm", "amplitude_contrast", "phase_flipped")
CENTRAL_TILTS = 5
MAX_PHASE_SHIFT_DEGREES = 5.0

_ANGSTROM_PER_UM, _NM_PER_UM = 1e4, 1e3
_ISONET_DEFAULT_DEFOCUS = 10000.0
_FIX = "Give Warp's NAME.xml, AreTomo3's NAME_CTF.txt, IMOD's NAME.defocus or a tomograms.star."


@dataclass(frozen=True)
class Optics:
    """A positive defocus is an underfocus. None means that the file does not say."""

    defocus_um: float | None = None
    voltage_kv: float | None = None
    cs_mm: float | None = None
    amplitude_contrast: float | None = None
    phase_flipped: bool | None = None
    # Where a value came from, if not from the file that was read.
    sources: dict[str, str] = field(default_factory=dict, compare=False)


def read_optics(path: Path, name: str | None = None) -> Optics:
    """`name` picks the row of a STAR file that lists tomograms, as in `read_tilts`."""
    text = read_text(path)
    match kind_of(path, text):
        case "warp":
            optics = _warp_optics(WarpSeries.parse(path, text))
        case "star":
            optics = _star_optics(path, text, name)
        case "numbers":
            optics = _aretomo_optics(path, text)
        case "session":
            optics = _session_optics(path, parse_session(path, text))
        case "defocus":
            optics = _imod_optics(path, text)
        case "mdoc":
            raise InputError(
                f"{path} is an mdoc, whose Defocus is the microscope's readout and not the "
                f"defocus of the CTF. {_FIX}"
            )
        case "aln":
            raise InputError(f"{path} holds an alignment, and no CTF. {_FIX}")
    _check_plausible(path, optics)
    return optics


def _warp_optics(series: WarpSeries) -> Optics:
    phases = [180 * cell.number() for cell in series.grid("GridCTFPhase")]  # Warp's unit is π
    _check_phase(series.path, phases)
    # <CTF> has a Defocus before any was fitted; only the grid tells that one was.
    defoci = [cell.number() for cell in series.grid("GridCTF")]
    defocus = _central(defoci, map(Cell.number, series.angles())) if any(defoci) else None
    voltage, cs, amplitude = (
        _number(series.ctf_parameter(name)) for name in ("Voltage", "Cs", "Amplitude")
    )
    return Optics(defocus, voltage, cs, amplitude, phase_flipped=True)


def _aretomo_optics(path: Path, text: str) -> Optics:
    """For each tilt: its number, two defoci in Å, their azimuth, the phase shift in radians, …"""
    rows = _some(path, number_rows(path, text))
    check_columns(rows, 8 if len(rows[0]) == 8 else 7, _FIX)  # later versions add the handedness
    _check_phase(path, [math.degrees(row[4].number()) for row in rows])
    defocus = median(_mean_um(row[1], row[2]) for row in rows)
    if "ctffind" in text.lower():  # it writes the same columns, but reconstructs nothing
        return Optics(defocus)
    if (session := session_beside(path)) is not None:
        return _session_optics(path.with_name(SESSION), session, defocus)
    return Optics(defocus, phase_flipped=True, sources={"phase_flipped": "AreTomo3's default"})


def _session_optics(path: Path, options: dict[str, float], defocus: float | None = None) -> Optics:
    voltage = options.get("kv") or None  # it is 0 unless it was given
    values = voltage, options.get("cs"), options.get("ampcontrast"), options.get("corrctf") != 0
    return Optics(defocus, *values, dict.fromkeys(MICROSCOPE, str(path)))


def _imod_optics(path: Path, text: str) -> Optics:
    """Only the tomogram's header tells whether the phases were then flipped."""
    tilts, defoci, phases = zip(*_some(path, parse_defocus(path, text)), strict=True)
    _check_phase(path, phases)
    defocus = _central(defoci, tilts) / _NM_PER_UM
    if (commands := ctf_commands(path)) is None:
        return Optics(defocus)
    keywords = "VOLTAGE", "SPHERICALABERRATION", "AMPLITUDECONTRAST"
    voltage, cs, amplitude = map(commands.number, keywords)
    sources = dict.fromkeys(MICROSCOPE, str(commands.path))
    return Optics(defocus, voltage, cs, amplitude, sources=sources)


def _star_optics(path: Path, text: str, name: str | None) -> Optics:
    """Neither RELION nor IsoNet2 records whether the reconstruction was phase-flipped."""
    tables = parse_star(path, text)
    if listing := TomogramList.among(path, tables):
        row = listing.row(name)
        defocus = _series_defocus(path, listing.series(row)) if SERIES in row else _own_defocus(row)
    else:
        table = tilt_table(path, tables)
        row, defocus = next(iter(table.rows), {}), _series_defocus(path, table)
    labels = ("rlnVoltage", "rlnSphericalAberration", "rlnAmplitudeContrast")
    voltage, cs, amplitude = (_number(row.get(label)) for label in labels)
    optics = Optics(defocus, voltage, cs, amplitude)
    if optics == Optics() and "rlnDefocus" not in row:
        raise InputError(f"{path} holds no defocus and no microscope settings. {_FIX}")
    return optics


def _own_defocus(row: Row) -> float | None:
    """IsoNet2's default is no estimate."""
    defocus = row["rlnDefocus"].number() if "rlnDefocus" in row else _ISONET_DEFAULT_DEFOCUS
    return None if defocus == _ISONET_DEFAULT_DEFOCUS else defocus / _ANGSTROM_PER_UM


def _series_defocus(path: Path, table: Table) -> float | None:
    _check_phase(path, [cell.number() for cell in table.column("rlnPhaseShift")])
    first = table.column("rlnDefocusU")
    if not first:
        return None
    defoci = list(map(_mean_um, first, table.column("rlnDefocusV") or first))
    return _central(defoci, map(Cell.number, table.column(angle_label(table) or "")))


def _some(path: Path, fits: list[T]) -> list[T]:
    if not fits:
        raise InputError(f"{path} holds no CTF fits. Estimate the CTF again.")
    return fits


def _central(defoci: Sequence[float], angles: Iterable[float]) -> float:
    """The median over the tilts nearest 0°, whose fits are the surest."""
    tilts = sorted(zip(map(abs, angles), defoci, strict=True))
    return median(defocus for _, defocus in tilts[:CENTRAL_TILTS])


def _mean_um(first: Cell, second: Cell) -> float:
    return (first.number() + second.number()) / 2 / _ANGSTROM_PER_UM


def _number(cell: Cell | None) -> float | None:
    return None if cell is None else cell.number()


def _check_phase(path: Path, degrees: Sequence[float]) -> None:
    if degrees and abs(median(degrees)) > MAX_PHASE_SHIFT_DEGREES:
        raise InputError(
            f"{path} gives a phase shift of {median(degrees):.0f}°, and ddw has no CTF for a "
            "phase plate. Run without CTF correction."
        )


def _check_plausible(path: Path, optics: Optics) -> None:
    for name, (title, low, high, unit) in OPTICS_LIMITS.items():
        value = getattr(optics, name)
        if value is not None and not low <= value <= high:
            raise InputError(
                f"The {title} in {optics.sources.get(name, path)} reads as {value:g}{unit}, "
                f"outside {low:g} to {high:g}{unit}. Check its sign, and that it is in the unit "
                "its program writes."
            )
