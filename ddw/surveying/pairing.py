"""Halves in folders, paired by name and never by order."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from ddw.errors import reading
from ddw.formats.imod import dataset_of
from ddw.formats.names import half_of, is_volume, is_zarr, short_name_of, stem_of, tomogram_of
from ddw.project.stamps import is_restored
from ddw.storage.remote import Destination

_ARETOMO_STACK = re.compile(r"(.+)_(EVN|ODD)\.mrc")
_ARETOMO_OUTPUTS = (".aln", "_Vol.mrc", "_EVN_Vol.mrc", "_ODD_Vol.mrc")
_BY_PRODUCT = re.compile(r"^rec_|_(CTF|((2ND|3RD)_)?Vol|EVN|ODD|full|den|seg)$")
_DERIVED = re.compile(r"_(den|denoised|seg|segmented|mask)$", re.I)  # as nextPYP names them
_WHOLE = re.compile(r"^rec_|((?<!_2ND|_3RD)_Vol|_rec|Apx)\.\w+(\.\w+)?$|\.rec$")


@dataclass
class Pairing:
    """Each tomogram's name with its two halves or its one volume, and what was left over."""

    volumes: list[tuple[str, list[Path]]] = field(default_factory=list)
    skipped: list[tuple[str, str]] = field(default_factory=list)


def pair_folders(first: Path, second: Path) -> Pairing:
    """One half of each tomogram is in `first`, and the other in `second`."""
    return _pair(_volumes(first), _volumes(second), (f"in {first}", f"in {second}"))


def pair_within(folder: Path) -> Pairing:
    """Both halves are in `folder`, or in two subfolders such as Warp's even/ and odd/."""
    for base in (folder, folder / "reconstruction"):
        if (subfolders := _half_folders(base)) and (pairing := pair_folders(*subfolders)).volumes:
            return pairing
    files = _volumes(folder)
    stacks = set(filter(_is_tilt_stack, files))
    firsts, seconds = (
        [file for file in files if half_of(file.name) == half and file not in stacks]
        for half in (0, 1)
    )
    pairing = _pair(firsts, seconds, ("marked even, EVN or half1", "marked odd or half2"))
    names = {tomogram_of(file.name) for file in firsts + seconds}
    for file in sorted(set(files).difference(firsts, seconds)):
        stem = stem_of(file.name)
        if not names & {stem, _BY_PRODUCT.sub("", stem)}:
            reason = (
                "It is one of AreTomo3's tilt stacks, not a tomogram."
                if file in stacks
                else "Its name does not mark it as an even or an odd half."
            )
            pairing.skipped.append((str(file), reason))
    return pairing


def wholes_within(folder: Path) -> Pairing:
    """The volumes that their producer's naming shows to be tomograms, if none is a half."""
    for base in (folder / "reconstruction", folder):
        if not os.path.isdir(base):
            continue
        files = [file for file in _volumes(base) if not _is_tilt_stack(file)]
        files = [file for file in files if not _DERIVED.search(stem_of(file.name))]
        halves = [file for sub in _half_folders(base) or () for file in _volumes(sub)]
        if halves or any(half_of(file.name) is not None for file in files):
            break
        if wholes := [(stem_of(file.name), [file]) for file in files if _WHOLE.search(file.name)]:
            return Pairing(wholes)
    return Pairing()


def _pair(firsts: list[Path], seconds: list[Path], places: tuple[str, str]) -> Pairing:
    pairing, sides = Pairing(), (_by_tomogram(firsts), _by_tomogram(seconds))
    for key in sorted({*sides[0], *sides[1]}):
        first, second = sides[0][key], sides[1][key]
        if len(first) == len(second) == 1:
            pairing.volumes.append((short_name_of(first + second), first + second))
            continue
        if first and second:
            listed = ", ".join(map(str, first + second))
            reason = f"More than two files could be halves of one tomogram: {listed}."
        else:
            reason = f"No other half of the same name is {places[bool(first)]}."
        pairing.skipped += [(str(file), reason) for file in first + second]
    return pairing


def _by_tomogram(files: Iterable[Path]) -> defaultdict[str, list[Path]]:
    groups: defaultdict[str, list[Path]] = defaultdict(list)
    for file in files:
        if not _is_tilt_stack(file):
            groups[tomogram_of(file.name)].append(file)
    for key, group in groups.items():  # NAME.mrc beside NAME_even.mrc is the whole tomogram
        groups[key] = [file for file in group if half_of(file.name) is not None] or group
    return groups


def _is_tilt_stack(file: Path) -> bool:
    match = _ARETOMO_STACK.fullmatch(file.name)
    return match is not None and any(
        os.path.exists(file.with_name(match[1] + ending)) for ending in _ARETOMO_OUTPUTS
    )


def _half_folders(folder: Path) -> tuple[Path, Path] | None:
    if not os.path.isdir(folder):
        return None
    marked = [
        entry
        for entry in _entries(folder)
        if not entry.name.startswith(".") and not tomogram_of(entry.name) and os.path.isdir(entry)
    ]
    firsts, seconds = ([sub for sub in marked if half_of(sub.name) == half] for half in (0, 1))
    return (firsts[0], seconds[0]) if len(firsts) == len(seconds) == 1 else None


def _volumes(folder: Path) -> list[Path]:
    named = [file for file in _entries(folder) if is_volume(file.name)]
    files = [file for file in named if is_zarr(file.name) or not os.path.isdir(file)]
    return _without_imods_steps([file for file in files if not is_restored(Destination(file))])


def _without_imods_steps(files: list[Path]) -> list[Path]:
    """Beside NAME_even_rec.mrc, NAME_even.mrc and NAME_ali.mrc are tilt stacks."""
    finished = {
        (name.removesuffix("rec").rstrip("_"), half_of(file.name) is not None)
        for file in files
        if re.search("(^|_)rec$", name := tomogram_of(file.name)) and dataset_of(name) == name
    }

    def is_step(file: Path) -> bool:
        dataset, is_half = dataset_of(tomogram_of(file.name)), half_of(file.name) is not None
        return (dataset, True) in finished or (dataset, is_half) in finished

    return [file for file in files if not is_step(file)]


def _entries(folder: Path) -> list[Path]:
    with reading(folder):
        return sorted(folder.iterdir())
