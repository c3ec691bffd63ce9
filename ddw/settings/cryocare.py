"""The options of the executables that stand in for cryoCARE's."""

from typing import Any, Self

from pydantic import create_model, model_validator

from ddw.settings.config import checked
from ddw.settings.groups import Acquisition, Computing, Settings, Viewing, option
from ddw.settings.stages import Fitting
from ddw.settings.values import LocalPath
from ddw.settings.workflows import RunSettings


class ListedRun(RunSettings):
    """A run on the pairs that a cryoCARE config lists. `even` and `odd` are the first."""

    pairs: list[tuple[str, str]]


# The calling program expects one MRC file of the input's size for each pair, and nothing else.
RUN_DEFAULTS = (
    {*Computing.model_fields, *Fitting.model_fields, *Acquisition.model_fields}
    - set(Viewing.model_fields)
) | {
    "fit_on",
    "subtomo_size",
    "correct_ctf",
    "mask",
    "report",
    "scratch_dir",
    "output_dtype",
    "erase_beads",
    "fill_wedge",
    "strength",
    "invert_contrast",
    "check_result",
}


class Executables(Settings):
    arguments = ("directory",)

    directory: LocalPath = option(..., "Folder to write the executables to.")
    overwrite: bool = option(False, "Replace executables that ddw did not write.")

    @property
    def run_defaults(self) -> dict[str, Any]:
        return self.model_dump(include=RUN_DEFAULTS, exclude_unset=True)

    @model_validator(mode="after")
    def _fit_for_a_run(self) -> Self:
        checked(RunSettings, self.run_defaults | {"even": "even", "project_dir": "project"})
        return self


_RUN_FIELDS: dict[str, Any] = {
    name: (field.annotation, field)
    for name, field in RunSettings.options().items()
    if name in RUN_DEFAULTS
}
ExecutablesSettings = create_model(
    "ExecutablesSettings",
    __base__=Executables,
    __module__=__name__,
    __doc__="Write the executables that RELION 5, its pipeliner and Scipion call for cryoCARE.",
    **_RUN_FIELDS,
)
