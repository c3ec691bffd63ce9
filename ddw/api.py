"""The Python functions. Editors and mypy read their signatures in api.pyi."""

from collections.abc import Callable
from inspect import Parameter, Signature
from typing import Any

from ddw.commands import COMMANDS, Command

_RESTORE = "\nFor two arrays and no fit: ddw.restore((even, odd), voxel_size_angstrom=10)"


def _signature(command: Command) -> Signature:
    parameters = [
        Parameter(
            name,
            Parameter.POSITIONAL_OR_KEYWORD
            if name in command.settings.arguments
            else Parameter.KEYWORD_ONLY,
            default=Parameter.empty if field.is_required() else field.default,
        )
        for name, field in command.options.items()
    ]
    return Signature(parameters)


def _function(name: str) -> Callable[..., Any]:
    command = COMMANDS[name]
    fields, positional = command.options, command.settings.arguments

    def function(*arguments: Any, **options: Any) -> Any:
        if len(arguments) > len(positional) or options.keys() & positional[: len(arguments)]:
            hint = _RESTORE if name == "refine-tomogram" else ""
            raise TypeError(f"Give each option once, by name: {command.example_call}{hint}")
        return command(dict(zip(positional, arguments, strict=False)) | options)

    function.__signature__ = _signature(command)  # type: ignore[attr-defined]
    function.__name__ = function.__qualname__ = name.replace("-", "_")
    function.__module__ = "ddw"
    described = "".join(f"\n{option}: {field.description}" for option, field in fields.items())
    function.__doc__ = f"{command.settings.__doc__}\n\n{command.example_call}\n{described}"
    return function


run = _function("run")
inspect = _function("inspect")
prepare_data = _function("prepare-data")
fit_model = _function("fit-model")
refine_tomogram = _function("refine-tomogram")
report = _function("report")
export = _function("export")
view = _function("view")
cryocare_executables = _function("cryocare-executables")
simulate = _function("simulate")
make_halves = _function("make-halves")
pretrain = _function("pretrain")
