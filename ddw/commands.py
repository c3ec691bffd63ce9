"""The commands, as the command line and Python both call them. Imports torch only to run one."""

import inspect
import shlex
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from ddw import console
from ddw.errors import SettingsError
from ddw.formats.text import read_text
from ddw.parallel.job import Job
from ddw.parallel.launch import launch
from ddw.settings.config import SECTIONS, checked, options_in
from ddw.settings.groups import Devices, Settings
from ddw.settings.stages import FitSettings, PrepareSettings, RefineSettings
from ddw.settings.workflows import (
    HalvesSettings,
    InspectSettings,
    ReportSettings,
    RunSettings,
    SimulateSettings,
)

CONFIG_HELP = "A YAML file of options. A flag beats the command's section, which beats `shared`."


@dataclass(frozen=True)
class Command:
    name: str
    settings: type[Settings]
    stage: str  # "module:function"
    computes: bool = True
    exclusive: bool = False

    @property
    def takes_config(self) -> bool:
        return self.settings in SECTIONS.values()

    def __call__(self, options: dict[str, Any], owns_process: bool = False) -> Any:
        given = {name: value for name, value in options.items() if value is not None}
        config = given.pop("config", None) if self.takes_config else None
        if path := config and Path(config).expanduser():
            given = options_in(read_text(path), path, self.settings) | given
        settings = checked(self.settings, given)
        if isinstance(settings, RunSettings):
            if path and path.resolve() == Path(settings.project_dir, "config.yaml").resolve():
                raise SettingsError(
                    f"`ddw run` writes {path} itself. Give your config another name."
                )
            settings = with_visible_gpus(settings)
        if isinstance(settings, Devices):
            again = self._how_to_go_on(owns_process)
            return launch(
                Job(self.stage, settings, self.computes, self.exclusive, again), owns_process
            )
        module, _, function = self.stage.partition(":")
        with console.command(not settings.verbose):
            return getattr(import_module(module), function)(settings)

    def _how_to_go_on(self, typed: bool) -> str:
        resumes = "resume" in self.settings.model_fields
        if not typed:
            return f"To go on, call it again{' with resume=True' * resumes}."
        words = [word for word in sys.argv[1:] if word not in ("--resume", "--no-resume")]
        return "To go on, run:\n" + shlex.join(["ddw", *words, *["--resume"] * resumes])

    def as_function(self) -> Callable[..., Any]:
        """The Python function, with a real signature for `help()` and notebooks."""
        fields = self.settings.options()
        positional = self.settings.arguments

        def function(*arguments: Any, **options: Any) -> Any:
            if len(arguments) > len(positional) or options.keys() & positional[: len(arguments)]:
                raise TypeError(
                    f"{function.__name__}() takes {positional or 'nothing'} by position, once"
                )
            return self(dict(zip(positional, arguments, strict=False)) | options)

        kinds = inspect.Parameter
        defaults = {
            name: kinds.empty if f.is_required() else f.default for name, f in fields.items()
        }
        defaults |= {"config": None} if self.takes_config else {}
        parameters = [
            kinds(name, kinds.POSITIONAL_OR_KEYWORD, default=defaults.pop(name))
            for name in positional
        ]
        parameters += [
            kinds(name, kinds.KEYWORD_ONLY, default=value) for name, value in defaults.items()
        ]
        function.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        function.__name__ = function.__qualname__ = self.name.replace("-", "_")
        function.__module__ = "ddw"
        described = "".join(f"\n{name}: {field.description}" for name, field in fields.items())
        function.__doc__ = f"{self.settings.__doc__}\n{described}"
        return function


def with_visible_gpus(settings: RunSettings) -> RunSettings:
    if settings.num_processes or "gpu" in settings.model_fields_set:
        return settings
    import torch

    return settings.model_copy(update={"gpu": list(range(torch.cuda.device_count()))})


COMMANDS = {
    command.name: command
    for command in (
        Command("run", RunSettings, "ddw.pipeline:run", exclusive=True),
        Command("inspect", InspectSettings, "ddw.surveying.stage:inspect"),
        Command("prepare-data", PrepareSettings, "ddw.preparing.stage:prepare", computes=False),
        Command("fit-model", FitSettings, "ddw.fitting.stage:fit_model", exclusive=True),
        Command("refine-tomogram", RefineSettings, "ddw.refining.stage:refine_tomogram"),
        Command("report", ReportSettings, "ddw.reporting.stage:report"),
        Command("simulate", SimulateSettings, "ddw.simulating.phantom:simulate"),
        Command("make-halves", HalvesSettings, "ddw.simulating.halves:make_halves"),
    )
}
