"""The names of restored tomograms."""

import itertools
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from ddw.errors import SettingsError
from ddw.formats.names import is_zarr, stem_of, uncompressed_name
from ddw.settings.stages import Output
from ddw.storage.atomic import check_name
from ddw.storage.remote import is_remote
from ddw.tomograms.tomogram import Tomogram


def output_names(pairs: Sequence[Sequence[str]]) -> list[str]:
    """<stem0>+<stem1>_refined<ext>, led by as many folder names as tell the pairs apart."""
    tomo0_files = [pair[0] for pair in pairs]
    names = [_name(pair) for pair in pairs]
    folders = [list(Path(os.path.abspath(file)).parts[1:-1]) for file in tomo0_files]
    while clashes := _repeated(names):
        if not any(folders[index] for index in clashes):
            raise SettingsError(f"{tomo0_files[clashes[0]]} is given twice. Name each pair once.")
        for index in clashes:
            if folders[index]:
                names[index] = f"{folders[index].pop()}_{names[index]}"
    for name, file in zip(names, tomo0_files, strict=True):
        check_name(name, file)
    return names


def result_name(name: str, tomogram: Tomogram, settings: Output) -> str:
    """One of `output_names` in the chosen format. A view's result replaces no other view's."""
    path, chosen = PurePosixPath(name), settings.output_format
    if chosen == "zarr":
        suffix = ".zarr"
    elif is_zarr(name) and (chosen == "mrc" or is_remote(settings.output_dir or "")):
        suffix = ".mrc"
    else:
        suffix = path.suffix
    name = path.stem + tomogram.view.tag + suffix
    check_name(name, tomogram.name)
    return name


def longer_names(name: str, tomogram: Tomogram) -> Iterator[str]:
    """The name, and then what tells it from another tomogram's result: its folders, or a number."""
    yield name
    for folder in reversed(Path(os.path.abspath(tomogram.name)).parts[1:-1]):
        if not (name.startswith(f"{folder}_") or f"_{folder}_" in name):
            yield (name := f"{folder}_{name}")
    yield from (f"{number}_{name}" for number in itertools.count(2))


def half_names(name: str) -> list[str]:
    """Of a result's two halves, when each is restored by itself."""
    return [f"_refined_half{number}".join(name.rsplit("_refined", 1)) for number in (1, 2)]


def confidence_name(name: str) -> str:
    return "_confidence".join(name.rsplit("_refined", 1))


def companion_names(name: str, settings: Output) -> list[str]:
    """Of the files that are written beside a result."""
    halves = half_names(name) if settings.separate_halves else []
    return halves + ([confidence_name(name)] if settings.confidence_map else [])


def _name(pair: Sequence[str]) -> str:
    paths = [PurePosixPath(uncompressed_name(file)) for file in pair]
    stems = (stem_of(path.name) if is_zarr(path.name) else path.stem for path in paths)
    return "+".join(stems) + "_refined" + paths[-1].suffix


def _repeated(names: list[str]) -> list[int]:
    counts = Counter(names)
    return [index for index, name in enumerate(names) if counts[name] > 1]
