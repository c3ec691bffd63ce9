"""The options of the commands that work with other programs: export, view and cryoCARE's."""

from typing import Annotated, Any, Literal, Self

from pydantic import create_model, model_validator

from ddw.settings.config import checked
from ddw.settings.groups import Acquisition, Computing, Settings, Viewing, option
from ddw.settings.stages import Budget
from ddw.settings.values import LocalPath, Names, Real, Word
from ddw.settings.workflows import RunSettings


class ExportSettings(Settings):
    """Copy a project's restored tomograms into the layout of RELION 5, Warp or copick."""

    project_dir: LocalPath = option(..., "The project's folder.")
    to: Annotated[Literal["relion", "warp", "copick"], Word] = option(
        ..., "The program that will read the tomograms."
    )
    output_dir: LocalPath = option(..., "Folder to write to.")
    only: Names = option([], "Export only the tomograms with these names, such as TS_01,TS_07.")
    leave_out: Names = option([], "Do not export the tomograms with these names.")
    contrast: Annotated[Literal["auto", "keep", "invert"], Word] = option(
        "auto", "auto: bright density for Warp, and the contrast of the results for the others."
    )
    star: LocalPath | None = option(
        None, "For RELION: the tomograms.star to add a column to. Default: the one by the halves."
    )
    tomo_type: str = option(
        "ddw", "For copick: the tomograms' type, in letters, digits and dashes.", max_length=100
    )
    voxel_size_angstrom: Real | None = option(
        None, "The results' voxel size in Å. Default: as in the run.", ge=0.3, le=1000
    )
    overwrite: bool = option(False, "Replace other volumes that `ddw export` wrote earlier.")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        kind = self.tomo_type
        if not (kind.isascii() and kind.replace("-", "").isalnum()) or "features" in kind:
            raise ValueError("--tomo-type takes letters, digits and dashes, but not `features`")
        for name, program in (("star", "relion"), ("tomo_type", "copick")):
            if name in self.model_fields_set and self.to != program:
                raise ValueError(f"--{name.replace('_', '-')} is only for --to {program}")
        return self


class ViewSettings(Settings):
    """Look at a project's tomograms in napari. Needs the extra ddw[napari]."""

    arguments = ("path",)

    path: LocalPath = option(..., "A project's folder, a result, or any MRC or Zarr tomogram.")


class ListedRun(RunSettings):
    """A run on the pairs that a cryoCARE config lists. `even` and `odd` are the first."""

    pairs: list[tuple[str, str]]


# The calling program expects one MRC file of the input's size for each pair, and nothing else.
RUN_DEFAULTS = (
    {*Computing.model_fields, *Budget.model_fields, *Acquisition.model_fields}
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
