"""The one reader of users' text files, however their editor or system saved them."""

import math
import re
from pathlib import Path

from charset_normalizer import from_bytes

from ddw.errors import InputError, reading

MAX_TEXT_BYTES = 16 * 2**20
MAX_LINES = 200_000

# Left to choose among all encodings, the library reads a list of angles with ° signs as Chinese.
_NARROW = ["utf_8", "cp1252"]
_WIDE = ["utf_16", "utf_16_le", "utf_16_be", "utf_32"]  # these give every digit a zero byte
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1f]")
_DOS_END = "\x1a"


def read_text(path: Path) -> str:
    """The text with "\\n" line ends and no byte-order mark. No other character is changed."""
    with reading(path), path.open("rb") as stream:
        raw = stream.read(MAX_TEXT_BYTES + 1)
    if len(raw) > MAX_TEXT_BYTES:
        raise past_limit(path, f"{MAX_TEXT_BYTES // 2**20} MiB of text")
    encodings = _WIDE if raw.count(0) > len(raw) / 8 else _NARROW  # a stray one is damage
    readings = from_bytes(
        raw, cp_isolation=encodings, threshold=math.inf, preemptive_behaviour=False
    )
    # `best()` ranks them as prose, and so takes the minus sign of "−60" in UTF-8 for "âˆ’".
    text = min(map(str, readings), key=_unusual_characters, default="\0")
    text = text.lstrip("\ufeff").removesuffix(_DOS_END).replace("\r\n", "\n").replace("\r", "\n")
    if _CONTROL.search(text):
        raise InputError(
            f"{path} is not a text file, or is damaged. Check the path, or save it as plain "
            "UTF-8 text."
        )
    if text.count("\n") > MAX_LINES:
        raise past_limit(path, f"{MAX_LINES:,} lines")
    return text


def past_limit(where: Path | str, limit: str) -> InputError:
    return InputError(f"{where} is past the limit of {limit}. Check that it is the file you meant.")


def _unusual_characters(text: str) -> int:
    return len(text) - len(text.encode("ascii", "ignore"))
