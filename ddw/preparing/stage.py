"""prepare-data: check every tomogram, choose the subtomograms, stage them, and swap them in."""

import hashlib
import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from torch import Tensor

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


class NoSubtomosLeft(InputError):
    """The masks and the validation set leave nothing to fit on."""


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
    cut_subtomos(found, settings, world)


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


def cut_subtomos(found: Sequence[Candidates], settings: Cutting, world: World) -> None:
    """Stage the subtomograms and swap them in, unless the folder holds the same already."""
    root = Path(settings.subtomos_folder)
    manifest = world.on_rank_zero(lambda: _plan(settings, found, settings.seed))
    with world.holding(lambda: ownership.as_writer(root)) as lease:
        if world.on_rank_zero(lambda: _is_prepared(root, found, settings, world)):
            note(f"{root} already holds these subtomograms.")
            return
        _replace([one.tomogram for one in found], manifest, root, lease, world)


def cut_again(tomograms: Sequence[Tomogram], manifest: Manifest, root: Path, world: World) -> None:
    """Bring back the very subtomograms that a fit was made on, however ddw would choose today."""
    with world.holding(lambda: ownership.as_writer(root)) as lease:
        world.on_rank_zero(lambda: ownership.require_replaceable(root))
        _replace(tomograms, manifest, root, lease, world)


def _replace(
    tomograms: Sequence[Tomogram], manifest: Manifest, root: Path, lease: Lease | None, world: World
) -> None:
    world.require_shared(root, "--subtomo-dir")
    world.on_rank_zero(lambda: _make_room(root, manifest))
    with Progress("Writing subtomograms") as progress:
        for index in world.loader(range(len(tomograms)), int):
            for fraction in _write_subtomos(tomograms[index], index, manifest, root):
                progress.show((index + fraction * world.size) / len(tomograms))
    world.barrier()
    world.on_rank_zero(lambda: _commit(root, manifest, tomograms, lease))
    fitting, val = (len(manifest.subtomos[split]) for split in SPLITS)
    note(f"Wrote {fitting} fitting and {val} validation subtomograms to {root}.")


def _is_prepared(root: Path, found: Sequence[Candidates], settings: Cutting, world: World) -> bool:
    """True if there is nothing to do, also because a command started beside this one did it."""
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
        SubtomoFolder.open(root)
        return True
    if ownership.holds_subtomos(root) and not settings.overwrite:
        raise SettingsError(
            f"{root} already holds other subtomograms. Give --overwrite, or another --subtomo-dir."
        )
    ownership.require_replaceable(root)
    return False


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
    if not subtomos["fitting"]:
        raise NoSubtomosLeft(
            f"Of {sum(kept)} subtomogram(s), none is left for fitting. Lower "
            "--subtomo-extraction-strides, --val-fraction or "
            "--min-nonzero-mask-fraction-in-subtomo."
        )
    if settings.val_fraction and not subtomos["val"]:
        warn(
            "No subtomogram could be set aside for validation; a smaller --subtomo-size leaves "
            "more room."
        )
    warn_of_mixed_voxel_sizes([record.voxel_size for record in records])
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


def _make_room(root: Path, manifest: Manifest) -> None:
    count = sum(map(len, manifest.subtomos.values()))
    check_space(root, count * 8 * manifest.stored_edge**3, f"{count} subtomograms")
    for folder in ownership.half_folders(ownership.staging_folder(root)):
        make_folder(folder)


def _write_subtomos(
    tomogram: Tomogram, index: int, manifest: Manifest, root: Path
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
        halves = (
            _standardized(tomogram, tomogram.halves(box))
            if manifest.standardized
            else tomogram.halves(box)
        )
        for (_, _, x, split, number), half in itertools.product(subtomos, (0, 1)):
            folder = ownership.half_folder(ownership.staging_folder(root), split, half)
            write_subtomo(folder / f"{number}.pt", halves[half, :, :, x - first : x - first + edge])
        done += len(subtomos)
        yield done / len(own)


def _standardized(tomogram: Tomogram, halves: Tensor) -> Tensor:
    for half, scale in zip(halves, tomogram.statistics.plain_scales, strict=True):
        scale.standardize(half)
    return halves


def _commit(
    root: Path, manifest: Manifest, tomograms: Sequence[Tomogram], lease: Lease | None
) -> None:
    for tomogram in tomograms:
        tomogram.require_unchanged()
    assert lease is not None
    lease.check()
    manifest.write(ownership.staging_folder(root) / MANIFEST)
    ownership.swap_in(root)
