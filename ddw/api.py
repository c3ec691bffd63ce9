"""The Python functions. Editors and mypy read their signatures in api.pyi."""

import inspect as introspection
from collections.abc import Callable
from typing import Any

from ddw.commands import COMMANDS, Command


def signature_of(command: Command) -> introspection.Signature:
    kinds, positional = introspection.Parameter, command.settings.arguments
    defaults = {
        name: kinds.empty if field.is_required() else field.default
        for name, field in command.settings.options().items()
    }
    defaults |= {"config": None} if command.takes_config else {}
    parameters = [
        kinds(name, kinds.POSITIONAL_OR_KEYWORD, default=defaults.pop(name)) for name in positional
    ]
    parameters += [
        kinds(name, kinds.KEYWORD_ONLY, default=value) for name, value in defaults.items()
    ]
    return introspection.Signature(parameters)


def _function(name: str) -> Callable[..., Any]:
    command = COMMANDS[name]
    fields, positional = command.settings.options(), command.settings.arguments

    def function(*arguments: Any, **options: Any) -> Any:
        if len(arguments) > len(positional) or options.keys() & positional[: len(arguments)]:
            raise TypeError(f"Give the options by name, once each, as in {command.example_call}")
        return command(dict(zip(positional, arguments, strict=False)) | options)

    function.__signature__ = signature_of(command)  # type: ignore[attr-defined]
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
