"""From the user's files and options to a `Tomogram`: the checks that take seconds at any size."""

from pathlib import Path

from ddw.distributed.world import World
from ddw.errors import InputError
from ddw.formats.names import short_name_of
from ddw.settings.groups import Halves, for_pair
from ddw.storage.remote import fetched
from ddw.tomograms.acquisition import (
    choose_axes,
    choose_ctf,
    choose_wedge,
    refuse_tilt_stack,
    voxel_size_of,
    warn_of_doubtful_voxel_size,
    warn_of_listed_voxel_size,
)
from ddw.tomograms.blank import find_blank_value
from ddw.tomograms.examine import examine, require_same_shape
from ddw.tomograms.record import TomogramRecord
from ddw.tomograms.scan import scan
from ddw.tomograms.tomogram import ASSUMED_VOXEL_SIZE, Tomogram
from ddw.tomograms.viewing import seen_through, viewed
from ddw.volumes.slicing import Detail
from ddw.volumes.source import VoxelSource, open_source
from ddw.volumes.volume import Axes, Volume


def open_tomogram(
    settings: Halves,
    index: int,
    staging: Path,
    found_tilts: Path | None = None,
    listed_voxel_size: float | None = None,
) -> Tomogram:
    """The last two are from files near the tomogram, which the user did not give."""
    files = tuple(settings.files_of(index))
    name, sources = files[0], [open_source(file, staging) for file in files]
    fingerprints, blanks = _fingerprints(sources), blank_values(sources)
    findings = examine(sources, blanks)
    if findings.flat:  # where it was sampled; a full pass refuses a blank volume
        for source in sources:
            scan(Volume(source, Axes()), max(source.shape), None, World())
    if (fault := findings.fault) and not settings.allow_uncorrelated:
        raise InputError(f"{name} and {files[1]} {fault}, or give --allow-uncorrelated.")
    coverage = findings.coverage
    if coverage is None and (given := for_pair(settings.tilt_files, index)):
        refuse_tilt_stack(sources[0], fetched(given, staging))
    elif coverage is None and found_tilts and not (settings.tilt_range or settings.mw_angle):
        refuse_tilt_stack(sources[0], found_tilts)
    axes = choose_axes(settings, coverage, sources[0])
    agrees = coverage and (coverage.beam_axis, coverage.tilt_axis) == (axes.beam, axes.tilt)
    measured = coverage.wedge if coverage and agrees else None
    stated, tilt_source = choose_wedge(settings, index, name, measured, staging, found_tilts)
    warn_of_doubtful_voxel_size(settings, sources, ASSUMED_VOXEL_SIZE)
    warn_of_listed_voxel_size(settings, sources[0], listed_voxel_size)
    ctf, origins = choose_ctf(settings, index, sources[0], staging)
    if voxel_size := voxel_size_of(settings, sources[0]):
        given_size = settings.voxel_size_angstrom
        origins["voxel_size"] = "--voxel-size-angstrom" if given_size else "the header"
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
        short_name=short_name_of(files),
        fingerprints=fingerprints,
    )
    return viewed(whole, settings, staging)


def reopen(record: TomogramRecord, staging: Path, detail: Detail | None = None) -> Tomogram:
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
        blank_values=blank_values(sources),
        sources=record.sources,
        detail=detail,
        short_name=record.short_name,
    )
    return seen_through(whole, record.view, staging)


def _fingerprints(sources: list[VoxelSource]) -> tuple[tuple[VoxelSource, str], ...]:
    return tuple((source, source.fingerprint()) for source in sources)


def blank_values(sources: list[VoxelSource]) -> tuple[float, ...]:
    """Empty unless every volume has blank regions."""
    found = tuple(value for value in map(find_blank_value, sources) if value is not None)
    return found if len(found) == len(sources) else ()
