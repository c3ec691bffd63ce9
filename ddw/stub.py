"""Prints ddw/api.pyi from the settings, so that an option is written once: `python -m ddw.stub`."""

from pydantic.fields import FieldInfo

from ddw.commands import COMMANDS, Command
from ddw.settings.describing import is_list, is_switch, value_name
from ddw.volumes.arrays import VOLUME_OPTIONS

_HEAD = """\
# Written by `make docs` from ddw/settings/. None stands for an option's default.

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any, Literal, TypeAlias

from numpy import ndarray
from torch import Tensor

from ddw.returns import Inspection, Report

_Path: TypeAlias = str | PathLike[str]
_Volume: TypeAlias = _Path | ndarray | Tensor
_Numbers: TypeAlias = float | str | Sequence[float] | Sequence[Sequence[float]]
"""
_TYPES = {
    "N": "int",
    "NUMBER": "float",
    "TIME": "float | str",
    "PATH": "_Path",
    "PATH...": "_Path | Sequence[_Path]",
    "DICT": "Mapping[str, Any] | str",
    "I/N": "str",
    "RANGES": "str",
}


def stub() -> str:
    return "\n".join([_HEAD, *map(_function, COMMANDS.values())])


def _function(command: Command) -> str:
    settings = command.settings
    lines = [_parameter(name, field, command) for name, field in command.options.items()]
    lines.insert(len(settings.arguments), "*")
    parameters = "".join(f"    {line},\n" for line in lines)
    name = command.name.replace("-", "_")
    return f'def {name}(\n{parameters}) -> {command.returns}:\n    """{settings.__doc__}"""\n'


def _parameter(name: str, field: FieldInfo, command: Command) -> str:
    value = value_name(name, field)
    choices = ", ".join(f'"{choice}"' for choice in value.split("|"))
    other = "_Numbers" if is_list(field) else f"Literal[{choices}]"
    kind = "bool" if is_switch(field) else _TYPES.get(value, other)
    if name in VOLUME_OPTIONS:
        kind = kind.replace("_Path", "_Volume")
    if not field.is_required():
        return f"{name}: {kind} | None = None"
    return f"{name}: {kind}" + " = ..." * command.takes_config  # a config may give it


if __name__ == "__main__":
    print(stub(), end="")
