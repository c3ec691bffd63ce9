"""The one reader of users' text files, however their editor or system saved them."""

import codecs
import io
from pathlib import Path

import chardet

from ddw.errors import InputError, reading

MAX_TEXT_BYTES = 16 * 2**20
MAX_LINES = 200_000

# charset-normalizer (3.4) is not used: it takes the minus sign of "−60" in UTF-8 for "âˆ’".
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")


def read_text(path: Path) -> str:
    """The text with "\\n" line ends and no mark at either end. No other character is changed."""
    with reading(path), path.open("rb") as stream:
        raw = stream.read(MAX_TEXT_BYTES + 1)
    if len(raw) > MAX_TEXT_BYTES:
        raise past_limit(path, f"{MAX_TEXT_BYTES // 2**20} MiB of text")
    raw = raw.removeprefix(codecs.BOM_UTF8)
    found = chardet.detect(raw, include_encodings=_ENCODINGS, max_bytes=MAX_TEXT_BYTES)["encoding"]
    try:
        text = io.TextIOWrapper(io.BytesIO(raw), found or "undefined").read().strip("\ufeff\x1a")
    except UnicodeError:
        raise InputError(
            f"{path} is not a text file, or is damaged. Check the path, or save it as plain "
            "UTF-8 text."
        ) from None
    if text.count("\n") > MAX_LINES:
        raise past_limit(path, f"{MAX_LINES:,} lines")
    return text


def past_limit(where: Path | str, limit: str) -> InputError:
    return InputError(f"{where} is past the limit of {limit}. Check that it is the file you meant.")
