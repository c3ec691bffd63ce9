"""From what the user points at to named tomograms. No volume is opened."""

import os
import stat
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ddw.errors import InputError, reading
from ddw.formats.names import is_zarr, short_name_of
from ddw.formats.tomogram_list import HALVES, TomogramList, name_of
from ddw.surveying.pairing import Pairing, pair_folders, pair_within, wholes_within
from ddw.surveying.sidecars import Sidecars, is_deselected, sidecars_in, sidecars_of

_ACCEPTED = (
    "Give two halves, two folders of halves, a Warp or AreTomo3 output folder, a tomograms.star, "
    "or one tomogram without halves. Of an aligned tilt series, `ddw make-halves` makes halves."
)


@dataclass(frozen=True)
class Found:
    """`name` can serve as a file name. Without `tomo1`, `tomo0` is a whole tomogram."""

    name: str
    tomo0: Path
    tomo1: Path | None
    tilt_file: Path | None = None
    ctf_file: Path | None = None
    listed_voxel_size: float | None = None


@dataclass(frozen=True)
class Discovery:
    """`found` is sorted by its unique names. `skipped` holds (name or file, reason)."""

    found: list[Found]
    skipped: list[tuple[str, str]]


def discover(first: Path, second: Path | None = None) -> Discovery:
    listed = _search_one(first) if second is None else _search_two(first, second)
    counts, discovery = Counter(found.name for found in listed.found), Discovery([], listed.skipped)
    for found in sorted(listed.found, key=lambda found: found.name):
        if counts[found.name] > 1:
            reason = f"Another tomogram is also named {found.name}."
            discovery.skipped.append((str(found.tomo0), reason))
        elif fault := _fault(found, in_folder=_is_folder(first)):
            discovery.skipped.append((found.name, fault))
        else:
            discovery.found.append(found)
    discovery.skipped.sort()
    if not discovery.found:
        place = first if second is None else f"{first} and {second}"
        reasons = "".join(f"\n  {what}: {why}" for what, why in discovery.skipped[:3])
        more = f"\n  and {len(discovery.skipped) - 3} more" if discovery.skipped[3:] else ""
        fix = _ACCEPTED
        if second is None and (jobs := sorted(first.glob("Tomograms/job*/tomograms.star"))):
            fix = f"In a RELION project, give one reconstruction job, such as {jobs[-1]}."
        raise InputError(f"Found no tomogram to restore in {place}. {fix}{reasons}{more}")
    return discovery


def discover_listed(pairs: Sequence[Sequence[str]]) -> Discovery:
    """Pairs of halves, or of folders, that another program wants restored: none is skipped."""
    named: dict[str, Found] = {}
    for pair in pairs:
        discovery = discover(*map(Path, pair))
        if discovery.skipped:
            raise InputError("\n".join(f"{name}: {why}" for name, why in discovery.skipped))
        for found in discovery.found:
            name, number = found.name, 1
            while name in named:
                name = f"{found.name}-{(number := number + 1)}"
            named[name] = replace(found, name=name)
    return Discovery([named[name] for name in sorted(named)], [])


def _search_one(path: Path) -> Discovery:
    if _is_folder(path):
        pairing, star = pair_within(path), path / "tomograms.star"
        if not pairing.volumes and os.path.isfile(star):
            return _listed(star)
        wholes = Pairing() if pairing.volumes else wholes_within(path)
        return _paired(wholes if wholes.volumes else pairing)
    if _is_star(path):
        return _listed(path)
    return _paired(Pairing([(short_name_of([path]), [path])]))


def _search_two(first: Path, second: Path) -> Discovery:
    folders = _is_folder(first), _is_folder(second)
    if all(folders):
        same = first.samefile(second)
        return _paired(pair_within(first) if same else pair_folders(first, second))
    if any(folders) or _is_star(first) or _is_star(second):
        raise InputError(f"{first} and {second} are not two halves or two folders. {_ACCEPTED}")
    return _paired(Pairing([(short_name_of([first, second]), [first, second])]))


def _paired(pairing: Pairing) -> Discovery:
    found = [_found(name, files, sidecars_of(files[0])) for name, files in pairing.volumes]
    return Discovery(found, pairing.skipped)


def _listed(path: Path) -> Discovery:
    listing, found, skipped = TomogramList.read(path), [], []
    has_halves = any(label in row for row in listing.rows for label in HALVES)
    for row in listing.rows:
        volumes = listing.volumes(row)
        if len(volumes) == (2 if has_halves else 1):
            found.append(_found(name_of(row), volumes, sidecars_in(listing, row)))
        else:
            lacking = "both of its halves" if has_halves else "a reconstruction of it"
            skipped.append((name_of(row), f"{path} does not name {lacking}."))
    return Discovery(found, skipped)


def _found(name: str, volumes: list[Path], sidecars: Sidecars) -> Found:
    return Found(name, volumes[0], volumes[1] if volumes[1:] else None, *sidecars)


def _fault(found: Found, in_folder: bool) -> str | None:
    """A file that the user names is wanted, whatever Warp says of it."""
    if in_folder and is_deselected(found.tilt_file):
        return f"It is deselected in Warp, as {found.tilt_file} says."
    for volume in filter(None, (found.tomo0, found.tomo1)):
        if not (os.path.isdir if is_zarr(volume.name) else os.path.isfile)(volume):
            return f"{volume} is missing, or is not a file."
    if found.tomo1 and found.tomo0.samefile(found.tomo1):
        return f"Both of its halves are the same file, {found.tomo0}."
    return None


def _is_folder(path: Path) -> bool:
    with reading(path):
        return stat.S_ISDIR(path.stat().st_mode) and not is_zarr(path.name)


def _is_star(path: Path) -> bool:
    return path.suffix.lower() == ".star"
