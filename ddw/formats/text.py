"""The one reader of users' text files, however their editor or system saved them."""

import codecs
import re
from pathlib import Path

from ddw.errors import InputError, reading

MAX_TEXT_BYTES = 16 * 2**20

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16's mark, with which it starts
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1f]")
_DOS_END = "\x1a"


def read_text(path: Path) -> str:
    """The text with "\\n" line ends and no byte-order mark. No other character is changed."""
    with reading(path), path.open("rb") as stream:
        raw = stream.read(MAX_TEXT_BYTES + 1)
    if len(raw) > MAX_TEXT_BYTES:
        raise InputError(
            f"{path} is larger than {MAX_TEXT_BYTES // 2**20} MiB, the limit for a text file. "
            "Check that it is the file you meant."
        )
    text = _decoded(raw)
    if text is None or _CONTROL.search(text):
        raise InputError(
            f"{path} is not a text file, or is damaged. Check the path, or save it as plain "
            "UTF-8 text."
        )
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _decoded(raw: bytes) -> str | None:
    for encoding in _likely_encodings(raw):
        try:
            return raw.decode(encoding).lstrip("\ufeff").removesuffix(_DOS_END)
        except UnicodeDecodeError:
            continue
    return None


def _likely_encodings(raw: bytes) -> list[str]:
    for mark, encoding in _MARKS:
        if raw.startswith(mark):
            return [encoding]
    # Without a mark, UTF-16 shows by the zero byte in each ASCII character.
    for high_bytes, encoding in ((raw[1::2], "utf-16-le"), (raw[0::2], "utf-16-be")):
        if high_bytes.count(0) > len(high_bytes) / 2:
            return [encoding]
    return ["utf-8", "cp1252"]
