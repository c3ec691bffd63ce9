"""The one reader of users' text files, however their editor or system saved them."""

import re
from contextlib import suppress
from pathlib import Path

import chardet

from ddw.errors import InputError, reading

MAX_TEXT_BYTES = 16 * 2**20
MAX_LINES = 200_000

# charset-normalizer (3.4) is not used: it takes the minus sign of "−60" in UTF-8 for "âˆ’".
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_DAMAGE = re.compile(r"[\x00-\x08\x0e-\x1f]|^ï»¿")  # the last is UTF-8's mark on other text
_DOS_END = b"\x1a"


def read_text(path: Path) -> str:
    """The text with "\\n" line ends and no byte-order mark. No other character is changed."""
    with reading(path), path.open("rb") as stream:
        raw = stream.read(MAX_TEXT_BYTES + 1)
    if len(raw) > MAX_TEXT_BYTES:
        raise past_limit(path, f"{MAX_TEXT_BYTES // 2**20} MiB of text")
    text = _decoded(raw.removesuffix(_DOS_END))
    if text is None or _DAMAGE.search(text):
        raise InputError(
            f"{path} is not a text file, or is damaged. Check the path, or save it as plain "
            "UTF-8 text."
        )
    text = text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if text.count("\n") > MAX_LINES:
        raise past_limit(path, f"{MAX_LINES:,} lines")
    return text


def past_limit(where: Path | str, limit: str) -> InputError:
    return InputError(f"{where} is past the limit of {limit}. Check that it is the file you meant.")


def _decoded(raw: bytes) -> str | None:
    found = chardet.detect(raw, include_encodings=_ENCODINGS, max_bytes=MAX_TEXT_BYTES)["encoding"]
    with suppress(UnicodeDecodeError):
        return raw.decode(found) if found else None
    return None
