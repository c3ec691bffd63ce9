"""The commands, as the command line and Python both call them. Imports torch only to run one."""

import shlex
import sys
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from pydantic.fields import FieldInfo

from ddw.console import Console, show_error
from ddw.distributed.job import Job
from ddw.distributed.launch import launch
from ddw.events import listening
from ddw.formats.text import read_text
from ddw.settings.config import SECTIONS, checked, options_in
from ddw.settings.cryocare import ExecutablesSettings
from ddw.settings.export import ExportSettings
from ddw.settings.groups import Devices, Settings, flag
from ddw.settings.pretraining import PretrainSettings
from ddw.settings.stages import FitSettings, PrepareSettings, RefineSettings
from ddw.settings.workflows import (
    HalvesSettings,
    InspectSettings,
    ReportSettings,
    RunSettings,
    SimulateSettings,
    ViewSettings,
)

_CONFIG_HELP = "A YAML file of options. A flag beats the command's section, which beats `shared`."


@dataclass(frozen=True)
class Command:
    name: str
    settings: type[Settings]
    stage: str  # "module:function"
    example: dict[str, Any]  # the options of a usual call
    returns: str = "None"  # its type, for api.pyi
    computes: bool = True
    exclusive: bool = False

    @property
    def takes_config(self) -> bool:
        return self.settings in SECTIONS.values()

    @property
    def options(self) -> dict[str, FieldInfo]:
        config = FieldInfo(annotation=str, default=None, description=_CONFIG_HELP)
        return self.settings.options() | ({"config": config} if self.takes_config else {})

    @property
    def example_line(self) -> str:
        words = (
            f"{value}" if name in self.settings.arguments else f"{flag(name)} {value}"
            for name, value in self.example.items()
        )
        return f"ddw {self.name} {' '.join(words)}"

    @property
    def example_call(self) -> str:
        words = (
            repr(value) if name in self.settings.arguments else f"{name}={value!r}"
            for name, value in self.example.items()
        )
        return f"ddw.{self.name.replace('-', '_')}({', '.join(words)})"

    def __call__(self, options: dict[str, Any], owns_process: bool = False) -> Any:
        given = {name: value for name, value in options.items() if value is not None}
        if self.takes_config and (config := given.pop("config", None)):
            path = Path(config).expanduser()
            with listening(Console()):
                given = options_in(read_text(path), path, self.settings) | given
        again = self._how_to_go_on(owns_process)
        if owns_process:  # the command line has no arrays, and starts sooner without NumPy
            return self.start(checked(self.settings, given), again, owns_process)
        from ddw.volumes.arrays import arrays_as_files

        with arrays_as_files(self.settings, given) as named:
            return self.start(checked(self.settings, named), again, owns_process)

    def start(self, settings: Settings, again: str, owns_process: bool) -> Any:
        """`again` is what the user is told if a signal stops the work."""
        if isinstance(settings, RunSettings):
            settings = _with_visible_gpus(settings)
        if isinstance(settings, Devices):
            job = Job(
                self.stage, settings, Console, show_error, self.computes, self.exclusive, again
            )
            return launch(job, owns_process)
        module, _, function = self.stage.partition(":")
        with listening(Console(not settings.verbose)):
            return getattr(import_module(module), function)(settings)

    def _how_to_go_on(self, typed: bool) -> str:
        resumes = "resume" in self.settings.model_fields
        if not typed:
            return f"To go on, call it again{' with resume=True' * resumes}."
        words = [word for word in sys.argv[1:] if word not in ("--resume", "--no-resume")]
        return "To go on, run:\n" + shlex.join(["ddw", *words, *["--resume"] * resumes])


def _with_visible_gpus(settings: RunSettings) -> RunSettings:
    if settings.num_processes or "gpu" in settings.model_fields_set:
        return settings
    import torch

    return settings.model_copy(update={"gpu": list(range(torch.cuda.device_count()))})


_PROJECT = {"project_dir": "project"}
_HALVES = {"tomo0_files": "even.mrc", "tomo1_files": "odd.mrc"}
COMMANDS = {
    command.name: command
    for command in (
        Command(
            "run",
            RunSettings,
            "ddw.pipeline.run:run",
            {"even": "even.mrc", "odd": "odd.mrc"} | _PROJECT,
            "list[str]",
            exclusive=True,
        ),
        Command(
            "inspect",
            InspectSettings,
            "ddw.surveying.stage:inspect",
            {"even": "even.mrc", "odd": "odd.mrc"},
            "Inspection",
        ),
        Command(
            "prepare-data",
            PrepareSettings,
            "ddw.preparing.stage:prepare",
            _HALVES | {"subtomo_size": 64} | _PROJECT,
            computes=False,
        ),
        Command(
            "fit-model", FitSettings, "ddw.fitting.stage:fit_model", _PROJECT, "str", exclusive=True
        ),
        Command(
            "refine-tomogram",
            RefineSettings,
            "ddw.refining.stage:refine_tomogram",
            _HALVES | _PROJECT,
            "list[Tensor] | None",
        ),
        Command("report", ReportSettings, "ddw.reporting.stage:report", _PROJECT, "Report"),
        Command("view", ViewSettings, "ddw.viewing:view", {"path": "project"}),
        Command(
            "export",
            ExportSettings,
            "ddw.exporting.stage:export",
            _PROJECT | {"to": "warp", "output_dir": "exported"},
            "list[str]",
        ),
        Command(
            "cryocare-executables",
            ExecutablesSettings,
            "ddw.cryocare.executables:write_executables",
            {"directory": "ddw_for_relion"},
            "list[str]",
        ),
        Command(
            "simulate", SimulateSettings, "ddw.simulating.phantom:simulate", {"output_dir": "demo"}
        ),
        Command(
            "make-halves",
            HalvesSettings,
            "ddw.simulating.halves:make_halves",
            {"tilt_series": "ts.mrc", "angles": "ts.tlt", "thickness": 200, "output_dir": "halves"},
        ),
        Command(
            "pretrain",
            PretrainSettings,
            "ddw.pretraining.stage:pretrain",
            {"output_dir": "pretrained"},
            "str",
            exclusive=True,
        ),
    )
}
