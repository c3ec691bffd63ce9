"""How options are described, in `--help` and in docs/options.md."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo


def _parts(annotation: Any) -> Iterator[Any]:
    yield annotation
    if get_origin(annotation) is not Literal:
        inner = get_args(annotation)
        for part in inner[:1] if get_origin(annotation) is Annotated else inner:
            yield from _parts(part)


def is_list(field: FieldInfo) -> bool:
    return any(get_origin(part) is list for part in _parts(field.annotation))


def is_switch(field: FieldInfo) -> bool:
    return bool in _parts(field.annotation)


def value_name(name: str, field: FieldInfo) -> str:
    parts = list(_parts(field.annotation))
    if choices := next((get_args(part) for part in parts if get_origin(part) is Literal), None):
        return "|".join(choices)
    if name.endswith(("limit", "timeout", "time")):
        return "TIME"
    if name in ("fit_only", "leave_out"):
        return "NAME,..."
    word = (
        "N" if int in parts else "NUMBER" if float in parts else "PATH" if str in parts else "DICT"
    )
    return {"shard": "I/N", "region": "RANGES"}.get(name, word + "..." * is_list(field))


def default_text(field: FieldInfo) -> str:
    default = field.default
    if field.is_required():
        return "Required."
    if default is None or default is False or default == []:
        return ""
    if isinstance(default, list):
        default = ",".join(map(str, default))
    if isinstance(default, float):
        default = f"{default:g}"
    return f"Default: {'on' if default is True else default}."
