"""prepare-data: check every tomogram, choose the subtomograms, stage them, and swap them in."""

import hashlib
import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ddw.distributed.world import World
from ddw.errors import InputError, SettingsError
from ddw.events import Progress, note, warn
from ddw.physics.scale import Scale
from ddw.preparing.selection import grid_corners, inside_mask, quotas, split_corners
from ddw.settings.stages import Cutting, PrepareSettings
from ddw.storage.atomic import check_space, make_folder
from ddw.storage.lease import Lease
from ddw.storage.versioned import DamagedFile
from ddw.subtomos import ownership
from ddw.subtomos.folder import SubtomoFolder, write_subtomo
from ddw.subtomos.manifest import MANIFEST, SPLITS, Manifest, read_manifest
from ddw.tomograms.acquisition import warn_of_mixed_voxel_sizes
from ddw.tomograms.examine import require_same_shape
from ddw.tomograms.opening import open_tomogram
from ddw.tomograms.record import TomogramRecord
from ddw.tomograms.tomogram import Tomogram
from ddw.tomograms.viewing import on_grid_of
from ddw.volumes.source import VoxelSource, open_source
from ddw.volumes.volume import SLAB_VOXELS, Axes, Volume


@dataclass(frozen=True)
class Candidates:
    """A measured tomogram, and the (n, 3) corners at which a subtomogram may be cut from it."""

    tomogram: Tomogram
    corners: np.ndarray
    fullness: np.ndarray | None = None  # how much specimen each holds, if validation is to heed it

    def validated_on_specimen(self, edge: int) -> "Candidates":
        boxes = ([range(at, at + edge) for at in corner] for corner in self.corners.tolist())
        fullness = np.fromiter(map(self.tomogram.statistics.mask.fullness, boxes), float)
        return replace(self, fullness=fullness)


def prepare(settings: PrepareSettings, world: World) -> None:
    indices, staging = range(len(settings.tomo0_files)), settings.staging_dir
    with Progress("Checking tomograms") as progress:

        def survey(index: int) -> Candidates:
            progress.show(index / len(indices))
            tomogram = open_tomogram(settings, index, staging)
            if tomogram.axes != Axes():
                note(f"{tomogram.name}: {tomogram.axes}.")
            mask = open_source(settings.mask_files[index], staging) if settings.mask_files else None
            return candidates_in(tomogram, mask, settings)

        found = world.map_partitioned(indices, survey)
    remedy = (
        "Lower --subtomo-extraction-strides, --val-fraction or "
        "--min-nonzero-mask-fraction-in-subtomo."
    )
    cut_subtomos(found, settings, world, remedy)


def corners_in(tomogram: Tomogram, settings: Cutting) -> np.ndarray:
    """The grid lies inside a blank border, along each axis on which that leaves room."""
    pairs = zip(tomogram.data_box, tomogram.shape, strict=True)
    box = [span if len(span) >= settings.stored_edge else range(length) for span, length in pairs]
    corners = grid_corners([len(span) for span in box], settings, tomogram.name)
    return corners + np.array([span.start for span in box])


def candidates_in(tomogram: Tomogram, mask: VoxelSource | None, settings: Cutting) -> Candidates:
    corners = corners_in(tomogram, settings)
    if mask:
        mask = on_grid_of(tomogram, mask)
        require_same_shape(tomogram.volumes[0].source, mask)
        count, least = len(corners), settings.min_nonzero_mask_fraction_in_subtomo
        corners = inside_mask(corners, Volume(mask, tomogram.axes), settings.stored_edge, least)
        note(f"{tomogram.name}: the mask keeps {len(corners)} of {count} subtomograms.")
    return Candidates(tomogram.measured(), corners)


def cut_subtomos(
    found: Sequence[Candidates], settings: Cutting, world: World, remedy: str
) -> Manifest:
    """Unless the folder holds the same already. `remedy` tells how to get more subtomograms."""
    root = Path(settings.subtomos_folder)
    manifest = world.on_rank_zero(lambda: _plan(settings, found, settings.seed))
    if not manifest.subtomos["fitting"]:
        count = sum(len(one.corners) for one in found)
        raise InputError(f"Of {count} subtomogram(s), none is left for fitting. {remedy}")
    if world.is_rank_zero:
        warn_of_mixed_voxel_sizes([record.voxel_size for record in manifest.tomograms])
        if settings.val_fraction and not manifest.subtomos["val"]:
            warn(
                "No subtomogram could be set aside for validation; a smaller --subtomo-size leaves "
                "more room."
            )
    with world.holding(lambda: ownership.as_writer(root)) as lease:
        if there := world.on_rank_zero(lambda: _prepared(root, found, settings, world)):
            note(f"{root} already holds these subtomograms.")
            return there
        _replace([one.tomogram for one in found], manifest, root, lease, world)
    return manifest


def cut_again(tomograms: Sequence[Tomogram], manifest: Manifest, root: Path, world: World) -> None:
    """Bring back the very subtomograms that a fit was made on, however ddw would choose today."""
    with world.holding(lambda: ownership.as_writer(root)) as lease:
        _replace(tomograms, manifest, root, lease, world)


def _replace(
    tomograms: Sequence[Tomogram], manifest: Manifest, root: Path, lease: Lease | None, world: World
) -> None:
    """Stage the subtomograms, and swap them in."""
    fitting, val = (len(manifest.subtomos[split]) for split in SPLITS)
    staging, count = ownership.staging_folder(root), fitting + val

    def make_room() -> None:
        ownership.require_replaceable(root)
        check_space(root, count * 8 * manifest.stored_edge**3, f"{count} subtomograms")
        for folder in ownership.half_folders(staging):
            make_folder(folder)

    def commit() -> None:
        for tomogram in tomograms:
            tomogram.require_unchanged()
        assert lease is not None
        lease.check()
        manifest.write(staging / MANIFEST)
        ownership.swap_in(root)

    world.require_shared(root, "--subtomo-dir")
    world.on_rank_zero(make_room)
    with Progress("Writing subtomograms") as progress:
        for index in world.loader(range(len(tomograms)), int):
            for fraction in _write_subtomos(tomograms[index], index, manifest, staging):
                progress.show((index + fraction * world.size) / len(tomograms))
    world.barrier()
    world.on_rank_zero(commit)
    note(f"Wrote {fitting} fitting and {val} validation subtomograms to {root}.")


def _prepared(
    root: Path, found: Sequence[Candidates], settings: Cutting, world: World
) -> Manifest | None:
    """The folder's manifest if there is nothing to do, as when a command beside this one did it."""
    try:
        there = read_manifest(root)
    except DamagedFile:
        if not settings.overwrite:
            raise
        there = None
    tomograms, same = [one.tomogram for one in found], False
    if there and settings.seed in (None, there.seed):
        same = there.has_effect_of(_plan(settings, found, there.seed), tomograms)
    if same and (not settings.overwrite or world.written_meanwhile(root / MANIFEST)):
        return SubtomoFolder.open(root).manifest
    if ownership.holds_subtomos(root) and not settings.overwrite:
        raise SettingsError(
            f"{root} already holds other subtomograms. Give --overwrite, or another --subtomo-dir."
        )
    return None


def _plan(settings: Cutting, found: Sequence[Candidates], seed: int | None) -> Manifest:
    records = [TomogramRecord.of(one.tomogram) for one in found]
    request = _request(settings, found, records)
    seed = int(request[:8], 16) if seed is None else seed
    kept = quotas([len(one.corners) for one in found], settings.max_subtomos)
    splits = [
        split_corners(one.corners, quota, settings, seed, one.fullness)
        for one, quota in zip(found, kept, strict=True)
    ]
    subtomos = {
        split: [
            (index, *corner) for index, own in enumerate(splits) for corner in own[split].tolist()
        ]
        for split in SPLITS
    }
    return Manifest(
        request=request,
        seed=seed,
        subtomo_size=settings.subtomo_size,
        stored_edge=settings.stored_edge,
        val_split=settings.val_split,
        standardized=settings.standardize_full_tomos,
        tomograms=records,
        scales=[_scale(one.tomogram, settings.standardize_full_tomos) for one in found],
        subtomos=subtomos,
    )


def _scale(tomogram: Tomogram, standardized: bool) -> Scale:
    scale, unit = tomogram.scale, tomogram.statistics.plain_scales[0].deviation
    return Scale(0.0, scale.deviation / unit) if standardized else scale


def _request(settings: Cutting, found: Sequence[Candidates], records: list[TomogramRecord]) -> str:
    """A hash of what the subtomograms depend on: the inputs' voxels, and the options' effects."""
    options = {
        "subtomo_size",
        "val_fraction",
        "val_split",
        "max_subtomos",
        "standardize_full_tomos",
    }
    described = [settings.model_dump(include=options), settings.stored_edge]
    described += [record.made_from for record in records]
    digest = hashlib.sha256(json.dumps(described, sort_keys=True).encode())
    for one in found:
        digest.update(one.corners.tobytes())
    return digest.hexdigest()[:16]


def _write_subtomos(
    tomogram: Tomogram, index: int, manifest: Manifest, staging: Path
) -> Iterator[float]:
    """Cut one tomogram's subtomograms from blocks of bounded size; yields the fraction done."""
    edge = manifest.stored_edge
    own = [
        (z, y, x, split, number)
        for split in SPLITS
        for number, (source, z, y, x) in enumerate(manifest.subtomos[split])
        if source == index
    ]
    span, done = max(1, SLAB_VOXELS // edge**2), 0
    for (z, y, _), row in itertools.groupby(
        sorted(own), lambda subtomo: (*subtomo[:2], subtomo[2] // span)
    ):
        subtomos = list(row)
        first = subtomos[0][2]
        box = range(z, z + edge), range(y, y + edge), range(first, subtomos[-1][2] + edge)
        halves = tomogram.halves(box)
        for half in (0, 1) if manifest.standardized else ():
            tomogram.statistics.plain_scales[half].standardize(halves[half])
        for (_, _, x, split, number), half in itertools.product(subtomos, (0, 1)):
            folder = ownership.half_folder(staging, split, half)
            write_subtomo(folder / f"{number}.pt", halves[half, :, :, x - first : x - first + edge])
        done += len(subtomos)
        yield done / len(own)
