"""From the user's files and options to a `Tomogram`: the checks that take seconds at any size."""

from collections.abc import Sequence
from pathlib import Path

from ddw.errors import InputError
from ddw.events import warn
from ddw.formats.names import short_name_of
from ddw.settings.groups import Halves, flag, for_pair
from ddw.storage.remote import fetched
from ddw.tomograms.acquisition import (
    choose_axes,
    choose_ctf,
    choose_voxel_size,
    found_wedge,
    refuse_tilt_stack,
    stated_wedge,
    warn_if_contradicted,
)
from ddw.tomograms.blank import find_blanks
from ddw.tomograms.examine import examine, require_same_shape
from ddw.tomograms.record import TomogramRecord
from ddw.tomograms.tomogram import ASSUMED_VOXEL_SIZE, Tomogram
from ddw.tomograms.viewing import seen_through, viewed
from ddw.volumes.source import VoxelSource, open_source
from ddw.volumes.volume import Volume


def open_tomogram(
    settings: Halves,
    index: int,
    staging: Path,
    found_tilts: Path | None = None,
    listed_voxel_size: float | None = None,
    inspecting: bool = False,
    sources: Sequence[VoxelSource] = (),
) -> Tomogram:
    """`found_tilts` and `listed_voxel_size` are from files that the user did not give.

    While `inspecting`, a doubt that would stop a run is only a warning. `sources`, such as
    arrays, take the place of the files.
    """
    doubts: list[str] = []

    def stop(why: str) -> None:
        if not inspecting:
            raise InputError(why)
        warn(f"A run would refuse this tomogram. {why}")
        doubts.append(why)

    files = tuple(settings.files_of(index))
    name, sources = files[0], list(sources) or [open_source(file, staging) for file in files]
    require_same_shape(sources[0], sources[-1])
    fingerprints, blanks = _fingerprints(sources), find_blanks(sources)
    findings = examine(sources, blanks)
    if (fault := findings.fault) and not settings.allow_uncorrelated:
        stop(f"{name} and {files[1]} {fault}, or give --allow-uncorrelated.")
    coverage, given = findings.coverage, for_pair(settings.tilt_files, index)
    tilt_file = fetched(given, staging) if given else found_tilts
    if coverage is None and (given or not (settings.tilt_range or settings.mw_angle)):
        refuse_tilt_stack(sources[0], tilt_file)
    axes = choose_axes(settings, coverage, sources[0], tilt_file, stop)
    agrees = coverage and (coverage.beam_axis, coverage.tilt_axis) == (axes.beam, axes.tilt)
    measured = coverage.wedge if coverage and agrees else None
    stated, tilt_source = stated_wedge(settings, index, name, measured, staging), "the data"
    if stated:
        warn_if_contradicted(stated, measured, name)
        tilt_source = given or flag("tilt_range" if settings.tilt_range else "mw_angle")
    elif found_tilts:
        stated, tilt_source = found_wedge(found_tilts, name, measured, stop)
    voxel_size, size_source = choose_voxel_size(settings, sources, listed_voxel_size, stop)
    ctf, origins = choose_ctf(settings, index, sources[0], voxel_size, staging)
    if voxel_size:
        origins["voxel_size"] = size_source
    else:
        warn(
            f"The header of {name} has no voxel size, so {ASSUMED_VOXEL_SIZE:g} Å is assumed. "
            "Give --voxel-size-angstrom."
        )
    whole = Tomogram(
        files,
        tuple(Volume(source, axes) for source in sources),
        stated,
        measured,
        ctf,
        voxel_size,
        findings,
        blanks,
        origins | {"tilts": tilt_source},
        doubts=tuple(doubts),
        short_name=short_name_of(files),
        fingerprints=fingerprints,
    )
    return viewed(whole, settings, staging)


def reopen(record: TomogramRecord, staging: Path) -> Tomogram:
    """With the facts of the record. Its files may have changed since: see `record.changes_in`."""
    sources = [open_source(file, staging) for file in record.files]
    require_same_shape(sources[0], sources[-1])
    whole = Tomogram(
        tuple(record.files),
        tuple(Volume(source, record.axes) for source in sources),
        record.wedge,
        record.measured_wedge,
        record.ctf,
        record.voxel_size,
        fingerprints=_fingerprints(sources),
        blanks=find_blanks(sources),
        sources=record.sources,
        short_name=record.short_name,
    )
    return seen_through(whole, record.view, staging)


def _fingerprints(sources: list[VoxelSource]) -> tuple[tuple[VoxelSource, str], ...]:
    return tuple((source, source.fingerprint()) for source in sources)
