"""Which program's metadata a text file holds."""

import re
from pathlib import Path
from typing import Literal

from ddw.formats.etomo import DEFOCUS_HEADER

Kind = Literal["star", "warp", "mdoc", "aln", "session", "defocus", "numbers"]

_BY_SUFFIX: dict[str, Kind] = {
    ".star": "star",
    ".tomostar": "star",
    ".xml": "warp",
    ".mdoc": "mdoc",
    ".aln": "aln",
    ".defocus": "defocus",
}
_BY_LINE_START: dict[str, Kind] = {
    r"loop_": "star",
    r"<\?xml|<TiltSeries": "warp",
    r"\[ZValue": "mdoc",
    r"# AreTomo Alignment": "aln",
    r"\{": "session",
    DEFOCUS_HEADER: "defocus",
}


def kind_of(path: Path, text: str) -> Kind:
    """By the suffix, or else by the content: an editor may have saved NAME.mdoc.txt."""
    if kind := _BY_SUFFIX.get(path.suffix.lower()):
        return kind
    for start, kind in _BY_LINE_START.items():
        if re.search(rf"^[^\S\n]*+({start})", text, re.MULTILINE):
            return kind
    return "numbers"
