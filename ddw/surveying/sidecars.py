"""The angle and CTF files that each program leaves near its tomograms."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ddw.errors import InputError
from ddw.formats.aretomo import SESSION
from ddw.formats.imod import dataset_of
from ddw.formats.names import places_of, stem_of, tomogram_of, without_voxel_size
from ddw.formats.star import Row
from ddw.formats.text import read_text
from ddw.formats.tomogram_list import LIMITS, TomogramList, voxel_size_in
from ddw.formats.warp import WarpSeries


class Sidecars(NamedTuple):
    tilt_file: Path | None = None
    ctf_file: Path | None = None
    listed_voxel_size: float | None = None


def sidecars_of(volume: Path) -> Sidecars:
    programs = (_warp, _aretomo, _relion, _imod)
    found = (program(place) for place in places_of(volume) for program in programs)
    return next(filter(any, found), Sidecars())


def is_deselected(tilt_file: Path | None) -> bool:
    if tilt_file and tilt_file.suffix == ".xml":
        with suppress(InputError):  # a damaged file is told of when its tilts are read
            return WarpSeries.parse(tilt_file, read_text(tilt_file)).deselected
    return False


def sidecars_in(listing: TomogramList, row: Row) -> Sidecars:
    """The STAR file itself, for whatever this row of it can tell."""
    series = listing.series_file(row)
    has_series = series is not None and os.path.isfile(series)
    has_tilts = has_series or all(label in row for label in LIMITS)
    has_ctf = has_series or (series is None and "rlnDefocus" in row)
    path = listing.path
    return Sidecars(path if has_tilts else None, path if has_ctf else None, voxel_size_in(row))


def _warp(volume: Path) -> Sidecars:
    """reconstruction/[even/]NAME_10.00Apx.mrc has NAME.xml beside reconstruction/."""
    name = without_voxel_size(stem_of(volume.name))
    for folder in volume.parents[:2]:
        if folder.name == "reconstruction":
            xml = _existing(folder.parent / f"{name}.xml")
            return Sidecars(xml, xml)
    return Sidecars()


def _aretomo(volume: Path) -> Sidecars:
    match = re.fullmatch(r"(.+?)(_EVN|_ODD|_2ND|_3RD)?_Vol", stem_of(volume.name))
    if match is None:
        return Sidecars()
    aln, tilts, ctf = (volume.with_name(match[1] + end) for end in (".aln", "_TLT.txt", "_CTF.txt"))
    return Sidecars(_existing(aln, tilts), _existing(ctf, volume.with_name(SESSION)))


def _relion(volume: Path) -> Sidecars:
    """JOB/tomograms/rec_NAME_half1.mrc is listed in JOB/tomograms.star."""
    if volume.parent.name == "tomograms" and volume.name.startswith("rec_"):
        with suppress(InputError):  # a STAR file that is absent, or is about other tomograms
            listing = TomogramList.read(volume.parent.parent / "tomograms.star")
            return sidecars_in(listing, listing.row(str(volume)))
    return Sidecars()


def _imod(volume: Path) -> Sidecars:
    name = dataset_of(tomogram_of(volume.name)).removesuffix("_rec")
    tilts, ctf = (_existing(volume.with_name(name + end)) for end in (".tlt", ".defocus"))
    return Sidecars(tilts, ctf) if name else Sidecars()


def _existing(*paths: Path) -> Path | None:
    return next(filter(os.path.isfile, paths), None)
