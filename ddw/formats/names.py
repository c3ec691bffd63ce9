"""What a volume's file name says: whose tomogram it is, and which half."""

import os
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from ddw.storage.remote import absolute

_SUFFIX = re.compile(r"\.((mrc|rec|map)(\.gz|\.bz2)?|(ome\.)?zarr)$", re.IGNORECASE)
_HALF = re.compile(
    r"(?<![a-z])(?:(?P<first>even|evn|half[_-]?1(?!\d))|odd|half[_-]?2(?!\d))(?![a-z])",
    re.IGNORECASE,
)
_SEPARATORS = "_-. "


def is_volume(file_name: str) -> bool:
    return bool(_SUFFIX.search(file_name)) and not file_name.startswith((".", "~"))


def is_zarr(file_name: str) -> bool:
    """Such a volume is a folder."""
    return file_name.lower().endswith(".zarr")


def places_of(volume: Path) -> list[Path]:
    """Where it is, and where it leads if it is a link: its producer's files may lie by either."""
    return list(map(Path, dict.fromkeys([os.path.abspath(volume), os.path.realpath(volume)])))


def stem_of(file_name: str) -> str:
    """Without its MRC suffix. Other dots stay, as in TS_01_10.00Apx."""
    return _SUFFIX.sub("", file_name)


def uncompressed_name(file_name: str) -> str:
    return re.sub(r"\.(gz|bz2)$", "", file_name, flags=re.IGNORECASE)


def half_of(file_name: str) -> int | None:
    """0 for even, EVN or half1, and 1 for odd or half2. Of several such words, the last counts."""
    marks = list(_HALF.finditer(file_name))
    return (0 if marks[-1]["first"] else 1) if marks else None


def tomogram_of(file_name: str) -> str:
    """The name that both halves share; empty for even.mrc.

    It is TS_01 for TS_01_even.mrc, TS_01_EVN_Vol.mrc and rec_TS_01_half1.mrc.
    """
    stem = stem_of(file_name)
    if not (marks := list(_HALF.finditer(stem))):
        return stem
    before, after = stem[: marks[-1].start()], stem[marks[-1].end() :]
    if after == "_Vol":
        after = ""
    if marks[-1][0] in ("half1", "half2") and not after:
        before = before.removeprefix("rec_")
    return (before.rstrip(_SEPARATORS) + after).strip(_SEPARATORS)


def short_name_of(files: Sequence[str | Path]) -> str:
    """Of the tomogram with these halves, or this one file; their folder's for even.mrc."""
    first, last = Path(files[0]), Path(files[-1])
    if first.name == last.name and (len(files) == 1 or tomogram_of(first.name)):
        name = stem_of(first.name)
    else:
        name = tomogram_of(first.name) or Path(os.path.abspath(first)).parent.name
    return name.strip(".") or "tomogram"


def without_voxel_size(name: str) -> str:
    """TS_01 for Warp's TS_01_10.00Apx."""
    return re.sub(r"_\d+[.,]\d+Apx$", "", name)


def begins_with(name: str, word: str) -> bool:
    """TS_1_10.00Apx begins with TS_1, but TS_10 and TS_1_2 are other tomograms."""
    return bool(re.match(re.escape(word) + r"(?![^\W_])(?![_-]\d+([_-]|$))", name))


def is_named(name: str, files: Sequence[str], word: str) -> bool:
    """A word may hold * and ?."""
    own = {text for file in files for text in (Path(file).name, absolute(file))}
    return begins_with(name, word) or fnmatchcase(name, word) or bool({word, absolute(word)} & own)
