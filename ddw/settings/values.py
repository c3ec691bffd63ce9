"""The kinds of value that options take, with the ways in which users type them."""

import ast
import glob
import os
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

_MAX_NAME, _MAX_PATH = 255, 4095  # Linux's
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_DECIMAL = r"\d{1,18}(?:\.\d*)?|\.\d+"
_UNIT = "s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:ours?|rs?)?|d(?:ays?)?"
_SPAN = rf"({_DECIMAL})\s*({_UNIT})\s*"
_PRECISION_ALIASES = {
    "float32": ("32", "32-true", "fp32"),
    "bfloat16": ("bf16", "bf16-mixed"),
    "float16": ("16", "16-mixed", "fp16"),
}


def _location(value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | os.PathLike):
        raise ValueError("expected a path")
    text = os.fsdecode(value) if isinstance(value, os.PathLike) else str(value)
    if not text.strip() or "\0" in text:
        raise ValueError("expected a path that is not empty")
    if re.match(r"(?!s3:)[a-zA-Z]\w+://", text):
        raise ValueError("expected a local path or an s3:// address")
    return re.sub(r"^s3:/+", "s3://", os.path.expanduser(text))  # Path() folds the two slashes


def _nameable(location: str) -> str:
    try:
        encoded = os.fsencode(location)
    except UnicodeError:
        raise ValueError("this locale lacks some of its letters. Set LC_ALL=C.UTF-8") from None
    if len(encoded) > _MAX_PATH or max(map(len, encoded.split(b"/"))) > _MAX_NAME:
        raise ValueError(f"expected at most {_MAX_NAME} bytes in a name, and {_MAX_PATH} in a path")
    return location


def _local(location: str) -> str:
    if location.startswith("s3://"):
        raise ValueError("expected a local path; give s3:// to --logdir and --output-dir instead")
    return location


def _listed(value: Any) -> Any:
    items = [value] if isinstance(value, str | os.PathLike) else value
    if not isinstance(items, list | tuple):
        return items
    return [one for item in items for one in (_files(item) if isinstance(item, str) else [item])]


def _files(text: str) -> list[str]:
    """Those that "a.tlt,b.tlt" or a quoted "*.tlt" stands for, unless a file has that name."""
    if "\0" in text or os.path.lexists(os.path.expanduser(text)):
        return [text]
    parts = [os.path.expanduser(part.strip()) for part in text.split(",") if part.strip()]
    groups = [sorted(glob.glob(glob.escape(part).replace("[*]", "*"))) for part in parts]
    return [file for group in groups for file in group] if groups and all(groups) else [text]


def _names(value: Any) -> Any:
    """From "a,b", ["a", "b"] or [1, 2]."""
    items = value if isinstance(value, list | tuple | set) else [value]
    return [name.strip() for item in items for name in _location(item).split(",") if name.strip()]


def _numbers(value: Any) -> list[Any]:
    """One flat list from 3, "0,1", "[0, 1]", ["0", "1"] or [[-48, 66], [-60, 60]]."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, str):
        return re.findall(r"[^\s,\[\]()]+", value.replace("−", "-"))
    if isinstance(value, list | tuple | range):
        return [number for item in value for number in _numbers(item)]
    return [_not_boolean(value)]


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


def _distinct(ids: list[int]) -> list[int]:
    if len(set(ids)) < len(ids):
        raise ValueError("expected each GPU once")
    return ids


def _tilt_limits(limits: list[float]) -> list[float]:
    pairs = zip(limits[::2], limits[1::2], strict=False)
    if len(limits) % 2 or not all(
        -90 <= low < high <= 90 and high - low < 180 for low, high in pairs
    ):
        raise ValueError("expected the lowest and the highest tilt within ±90°, such as -48,66")
    return limits


def _seconds(value: Any) -> Any:
    """Seconds from 90, "90s", "8m", "1h30m" or "1:30:00"."""
    if not isinstance(value, str):
        return _not_boolean(value)
    text = value.strip().lower()
    if clock := re.fullmatch(r"(\d+):([0-5]\d):([0-5]\d)", text):
        return sum(int(part) * 60**power for power, part in enumerate(reversed(clock.groups())))
    if re.fullmatch(f"(?:{_SPAN})+", text):
        return sum(float(count) * _SECONDS[unit[0]] for count, unit in re.findall(_SPAN, text))
    if re.fullmatch(_DECIMAL, text):
        return text
    raise ValueError("expected a duration such as 90s, 8m or 2h")


def _mapping(value: Any) -> Any:
    if isinstance(value, str):
        try:
            value = ast.literal_eval(value.strip())
        except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            raise ValueError("""expected a Python dict such as "{'name': 64}\"""") from None
    if isinstance(value, Mapping):
        return {str(key).replace("-", "_"): item for key, item in value.items()}
    return value


def _word(value: Any) -> str:
    return str(value).strip().lower()


def _precision(value: Any) -> str:
    word = _word(value)
    return next((name for name, aliases in _PRECISION_ALIASES.items() if word in aliases), word)


Number = BeforeValidator(_not_boolean)
Numbers = BeforeValidator(_numbers)
Word = BeforeValidator(_word)
Dict = BeforeValidator(_mapping)

Count = Annotated[int, Field(ge=0), Number]
Positive = Annotated[int, Field(ge=1), Number]
Real = Annotated[float, Number]
VoxelSize = Annotated[Real, Field(ge=0.3, le=1000)]  # in Å
Triple = Annotated[list[Positive], Field(min_length=3, max_length=3), Numbers]
Location = Annotated[str, BeforeValidator(_location), AfterValidator(_nameable)]
LocalPath = Annotated[Location, AfterValidator(_local)]
Locations = Annotated[list[Location], BeforeValidator(_listed)]
Names = Annotated[list[str], BeforeValidator(_names)]
GpuIds = Annotated[list[Count], Numbers, AfterValidator(_distinct)]
TiltLimits = Annotated[list[float], Numbers, AfterValidator(_tilt_limits)]
Duration = Annotated[float, Field(gt=0), BeforeValidator(_seconds)]
Axis = Annotated[Literal["x", "y", "z"], Word]
Precision = Annotated[
    Literal["auto", "float32", "bfloat16", "float16"], BeforeValidator(_precision)
]
