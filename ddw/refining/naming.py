"""The names of restored tomograms."""

import itertools
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Literal

from ddw.errors import SettingsError
from ddw.formats.names import is_zarr, stem_of, uncompressed_name
from ddw.settings.stages import Output
from ddw.storage.atomic import check_name
from ddw.storage.remote import is_remote
from ddw.tomograms.tomogram import Tomogram

Part = Literal["result", "half1", "half2", "confidence"]

_ENDINGS: dict[Part, str] = {
    "result": "_refined",
    "half1": "_refined_half1",
    "half2": "_refined_half2",
    "confidence": "_confidence",
}


def output_names(pairs: Sequence[Sequence[str]]) -> list[str]:
    """<stem0>+<stem1>_refined<ext>, led by as many folder names as tell the pairs apart."""
    names = [_name(pair) for pair in pairs]
    folders = [list(Path(os.path.abspath(pair[0])).parts[1:-1]) for pair in pairs]
    while clashes := _repeated(names):
        if not any(folders[index] for index in clashes):
            raise SettingsError(f"{pairs[clashes[0]][0]} is given twice. Name each pair once.")
        for index in clashes:
            if folders[index]:
                names[index] = f"{folders[index].pop()}_{names[index]}"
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


def parts_asked(settings: Output) -> list[Part]:
    halves: list[Part] = ["half1", "half2"] if settings.separate_halves else []
    confidence: list[Part] = ["confidence"] if settings.confidence_map else []
    return ["result", *halves, *confidence]


def part_name(name: str, part: Part) -> str:
    """`name` is the result's."""
    return _ENDINGS[part].join(name.rsplit("_refined", 1))


def companion_names(name: str, settings: Output) -> list[str]:
    """Of the files that are written beside a result."""
    return [part_name(name, part) for part in parts_asked(settings)[1:]]


def _name(pair: Sequence[str]) -> str:
    paths = [PurePosixPath(uncompressed_name(file)) for file in pair]
    stems = (stem_of(path.name) if is_zarr(path.name) else path.stem for path in paths)
    return "+".join(stems) + "_refined" + paths[-1].suffix


def _repeated(names: list[str]) -> list[int]:
    counts = Counter(names)
    return [index for index, name in enumerate(names) if counts[name] > 1]
