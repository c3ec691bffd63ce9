"""prepare-data: check every pair, choose the cubes, stage them, and swap them in."""

import hashlib
import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from torch import Tensor

from ddw.console import Progress, note, warn
from ddw.errors import InputError, SettingsError
from ddw.formats.mrc import MrcFile
from ddw.formats.text import read_text
from ddw.parallel.team import Team
from ddw.preparing.selection import grid_corners, inside_mask, quotas, split_corners
from ddw.settings.groups import Devices, Project
from ddw.settings.stages import PrepareSettings
from ddw.storage.atomic import check_space, make_folder, write_file
from ddw.storage.lease import Lease
from ddw.storage.remote import absolute, fetched
from ddw.subtomos import custody
from ddw.subtomos.folder import CubeFolder, write_cube
from ddw.subtomos.manifest import MANIFEST, SPLITS, Manifest, Origin, read_manifest
from ddw.tomograms.acquisition import warn_of_mixed_voxel_sizes
from ddw.tomograms.examine import require_same_shape
from ddw.tomograms.pair import Pair, open_files, open_pair
from ddw.tomograms.volume import AXIS_NAMES, SLAB_VOXELS, Axes, Volume

_NO_EFFECT_ON_CUBES = {
    *Devices.model_fields,
    *Project.model_fields,
    *("subtomo_dir", "overwrite", "allow_uncorrelated", "tomo0_files", "tomo1_files", "mask_files"),
}


class OtherCubes(SettingsError):
    """The folder holds cubes of other inputs or settings."""


class NoCubesLeft(InputError):
    """The masks and the validation set leave nothing to fit on."""


@dataclass(frozen=True)
class _Candidates:
    pair: Pair
    corners: np.ndarray


def prepare(settings: PrepareSettings, team: Team) -> None:
    root = Path(settings.cubes_folder)
    indices = range(len(settings.tomo0_files))
    request = _request(settings, team.spread(indices, lambda index: _fingerprints(settings, index)))
    with team.holding(lambda: custody.as_writer(root)) as lease:
        if team.lead(lambda: _is_prepared(root, request, settings, team)):
            note(f"{root} already holds these cubes.")
            return
        team.require_shared(root, "--subtomo-dir")
        seed = int(request[:8], 16) if settings.seed is None else settings.seed
        with Progress("Checking tomograms") as progress:

            def survey(index: int) -> _Candidates:
                progress.show(index / len(indices))
                return _candidates(settings, index)

            found = team.spread(indices, survey)
        manifest = team.lead(lambda: _plan(settings, found, request, seed))
        team.lead(lambda: _make_room(root, manifest))
        with Progress("Writing cubes") as progress:
            for index in team.loader(indices, int):
                for fraction in _write_cubes(found[index].pair, index, manifest, root):
                    progress.show((index + fraction * team.size) / len(indices))
        team.barrier()
        team.lead(lambda: _commit(root, manifest, lease))
    fitting, val = (len(manifest.cubes[split]) for split in SPLITS)
    note(f"Wrote {fitting} fitting and {val} validation cubes to {root}.")


def _mask_file(settings: PrepareSettings, index: int) -> MrcFile | None:
    if not settings.mask_files:
        return None
    return MrcFile.open(fetched(settings.mask_files[index], settings.staging_dir))


def _fingerprints(settings: PrepareSettings, index: int) -> list[str]:
    files = open_files(settings, index, settings.staging_dir)
    files += filter(None, [_mask_file(settings, index)])
    for file in files:
        require_same_shape(files[0], file)
    return [file.fingerprint() for file in files]


def _request(settings: PrepareSettings, fingerprints: list[list[str]]) -> str:
    options = settings.model_dump(exclude=_NO_EFFECT_ON_CUBES, exclude_defaults=True)
    for name in {"tilt_files", "ctf_files"} & options.keys():
        options[name] = [read_text(fetched(file, settings.staging_dir)) for file in options[name]]
    return hashlib.sha256(json.dumps([options, fingerprints], sort_keys=True).encode()).hexdigest()[
        :16
    ]


def _is_prepared(root: Path, request: str, settings: PrepareSettings, team: Team) -> bool:
    """True if there is nothing to do, also because a command started beside this one did it."""
    manifest = read_manifest(root)
    same = manifest is not None and manifest.request == request
    if same and (not settings.overwrite or team.written_meanwhile(root / MANIFEST)):
        CubeFolder.open(root)
        return True
    if custody.holds_cubes(root) and not settings.overwrite:
        raise OtherCubes(
            f"{root} already holds other cubes. Give --overwrite, or another --subtomo-dir."
        )
    custody.require_replaceable(root)
    return False


def _candidates(settings: PrepareSettings, index: int) -> _Candidates:
    pair = open_pair(settings, index, settings.staging_dir)
    corners, axes = grid_corners(pair.shape, settings, pair.name), pair.volumes[0].axes
    if axes != Axes():
        note(f"{pair.name}: {axes}.")
    if mask := _mask_file(settings, index):
        least = settings.min_nonzero_mask_fraction_in_subtomo
        count, corners = (
            len(corners),
            inside_mask(corners, Volume(mask, axes), settings.stored_edge, least),
        )
        note(f"{pair.name}: the mask keeps {len(corners)} of {count} cubes.")
    return _Candidates(pair.measured(), corners)


def _plan(settings: PrepareSettings, found: list[_Candidates], request: str, seed: int) -> Manifest:
    kept = quotas([len(one.corners) for one in found], settings.max_subtomos)
    splits = [
        split_corners(one.corners, quota, settings, seed)
        for one, quota in zip(found, kept, strict=True)
    ]
    cubes = {
        split: [
            (index, *corner) for index, own in enumerate(splits) for corner in own[split].tolist()
        ]
        for split in SPLITS
    }
    if not cubes["fitting"]:
        raise NoCubesLeft(
            f"Of {sum(kept)} cube(s), none is left for fitting. Lower "
            "--subtomo-extraction-strides, "
            "--val-fraction or --min-nonzero-mask-fraction-in-subtomo."
        )
    if settings.val_fraction and not cubes["val"]:
        warn(
            "No cube could be set aside for validation; a smaller --subtomo-size leaves more room."
        )
    warn_of_mixed_voxel_sizes([one.pair.voxel_size for one in found])
    return Manifest(
        request=request,
        seed=seed,
        subtomo_size=settings.subtomo_size,
        stored_edge=settings.stored_edge,
        val_split=settings.val_split,
        standardized=settings.standardize_full_tomos,
        tomograms=[_origin(one.pair, settings, index) for index, one in enumerate(found)],
        cubes=cubes,
    )


def _origin(pair: Pair, settings: PrepareSettings, index: int) -> Origin:
    axes, standardized = pair.volumes[0].axes, settings.standardize_full_tomos
    return Origin(
        files=[absolute(file) for file in settings.files_of(index)],
        shape=list(pair.shape),
        beam_axis=AXIS_NAMES[axes.beam],
        tilt_axis=AXIS_NAMES[axes.tilt],
        voxel_size=pair.voxel_size,
        wedge=pair.wedge,
        measured_wedge=pair.measured_wedge,
        ctf=pair.ctf,
        mean=0.0 if standardized else pair.mean,
        deviation=pair.deviation / (pair.plain_scales[0][1] if standardized else 1.0),
    )


def _make_room(root: Path, manifest: Manifest) -> None:
    count = sum(map(len, manifest.cubes.values()))
    check_space(root, count * 8 * manifest.stored_edge**3, f"{count} cubes (see --max-subtomos)")
    for folder in custody.half_folders(custody.staging_folder(root)):
        make_folder(folder)


def _write_cubes(pair: Pair, index: int, manifest: Manifest, root: Path) -> Iterator[float]:
    """Cut one tomogram's cubes from blocks of bounded size; yields the fraction done."""
    edge = manifest.stored_edge
    own = [
        (z, y, x, split, number)
        for split in SPLITS
        for number, (tomogram, z, y, x) in enumerate(manifest.cubes[split])
        if tomogram == index
    ]
    span, done = max(1, SLAB_VOXELS // edge**2), 0
    for (z, y, _), row in itertools.groupby(sorted(own), lambda cube: (*cube[:2], cube[2] // span)):
        cubes = list(row)
        first = cubes[0][2]
        box = range(z, z + edge), range(y, y + edge), range(first, cubes[-1][2] + edge)
        halves = (
            _standardized(pair, pair.halves(box)) if manifest.standardized else pair.halves(box)
        )
        for (_, _, x, split, number), half in itertools.product(cubes, (0, 1)):
            folder = custody.half_folder(custody.staging_folder(root), split, half)
            write_cube(folder / f"{number}.pt", halves[half, :, :, x - first : x - first + edge])
        done += len(cubes)
        yield done / len(own)


def _standardized(pair: Pair, halves: Tensor) -> Tensor:
    for half, (mean, deviation) in zip(halves, pair.plain_scales, strict=True):
        half.sub_(mean).div_(deviation)
    return halves


def _commit(root: Path, manifest: Manifest, lease: Lease | None) -> None:
    assert lease is not None
    lease.check()
    write_file(custody.staging_folder(root) / MANIFEST, manifest.model_dump_json().encode())
    custody.swap_in(root)
