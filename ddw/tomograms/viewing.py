"""A tomogram as --region, --bin and --resample-angstrom show it."""

from dataclasses import replace
from pathlib import Path

from ddw.errors import SettingsError
from ddw.formats.mrc import MAX_EDGE
from ddw.formatting import shape_text
from ddw.physics.view import View, parse_region
from ddw.settings.groups import Viewing
from ddw.tomograms.blank import blank_voxels
from ddw.tomograms.tomogram import Tomogram
from ddw.volumes.source import VoxelSource
from ddw.volumes.views import Blank, Nearest, Resampled, placement_of
from ddw.volumes.volume import AXIS_NAMES, Volume

_LEAST_EDGE = 8
_MOST_ENLARGEMENT = 4


def viewed(tomogram: Tomogram, settings: Viewing, staging: Path) -> Tomogram:
    """`tomogram` is of the files as they are, where its axes and its wedge show best."""
    view = _chosen(settings, tomogram)
    if not (view.crops or view.resamples):
        return tomogram
    size, findings = view.angstrom or tomogram.voxel_size * view.factor, tomogram.findings
    limit = findings.signal_limit and min(findings.signal_limit * view.factor, 0.5)
    sources = dict(tomogram.sources)
    if view.resamples and "voxel_size" in sources:
        sources["voxel_size"] += " and --resample-angstrom" if view.angstrom else " and --bin"
    scaled = replace(
        tomogram,
        sources=sources,
        voxel_size=size,
        ctf=tomogram.ctf and replace(tomogram.ctf, voxel_size=size),
        findings=replace(findings, signal_limit=limit),
    )
    return seen_through(scaled, view, staging)


def seen_through(tomogram: Tomogram, view: View, staging: Path) -> Tomogram:
    """Only its volumes change: its voxel size and its CTF must be the view's already."""
    if not (view.crops or view.resamples):
        return tomogram

    def seen(index: int, source: VoxelSource) -> VoxelSource:
        _require_inside(view, source)
        placement = placement_of(view, source, tomogram.voxel_size / view.factor)
        if not view.resamples:
            return Nearest(source, view, placement)
        blank = Blank(tomogram.blank_values[index], blank_voxels) if tomogram.blank_values else None
        return Resampled(source, view, placement, staging, blank)

    volumes = (Volume(seen(i, one.source), one.axes) for i, one in enumerate(tomogram.volumes))
    return replace(tomogram, volumes=tuple(volumes), view=view)


def on_grid_of(tomogram: Tomogram, mask: VoxelSource) -> VoxelSource:
    """A mask may be drawn on the tomogram's files, or on its view."""
    own = tomogram.volumes[0].source
    if isinstance(own, Nearest) and mask.shape == own.source.shape != own.shape:
        return Nearest(mask, own.view, own.placement)
    return mask


def _chosen(settings: Viewing, tomogram: Tomogram) -> View:
    factor, angstrom = settings.bin or 1.0, settings.resample_angstrom
    if angstrom:
        if not tomogram.voxel_size:
            raise SettingsError(
                f"The header of {tomogram.name} has no voxel size, which --resample-angstrom "
                "needs. Give the file's own with --voxel-size-angstrom, or use --bin."
            )
        factor = round(angstrom / tomogram.voxel_size, 6)
        if factor < 1 / _MOST_ENLARGEMENT:
            raise SettingsError(
                f"{tomogram.name} has voxels of {tomogram.voxel_size:g} Å. Give a "
                f"--resample-angstrom of at least {tomogram.voxel_size / _MOST_ENLARGEMENT:g}."
            )
    region = parse_region(settings.region) if settings.region else View().region
    return View(region, factor, angstrom)


def _require_inside(view: View, source: VoxelSource) -> None:
    for axis, span, length in zip(AXIS_NAMES, view.spans(source.shape), source.shape, strict=True):
        if span.stop > length:
            raise SettingsError(
                f"--region asks for {axis}={span.start}:{span.stop}, but {source.path} has only "
                f"{length} voxels along {axis}. Give a range within {axis}=0:{length}."
            )
    shape = view.shape(source.shape)
    if min(shape) < _LEAST_EDGE or max(shape) > MAX_EDGE:
        raise SettingsError(
            f"{source.path} would become {shape_text(shape)} voxels, but each edge must have "
            f"{_LEAST_EDGE} to {MAX_EDGE}. Change --region, --bin or --resample-angstrom."
        )
