"""The options of `ddw export`."""

from typing import Annotated, Literal, Self

from pydantic import model_validator

from ddw.settings.groups import Settings, flag, option
from ddw.settings.values import LocalPath, Names, VoxelSize, Word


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
    voxel_size_angstrom: VoxelSize | None = option(
        None, "The results' voxel size in Å. Default: as in the run."
    )
    overwrite: bool = option(False, "Replace other volumes that `ddw export` wrote earlier.")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        kind = self.tomo_type
        if not (kind.isascii() and kind.replace("-", "").isalnum()) or "features" in kind:
            raise ValueError("--tomo-type takes letters, digits and dashes, but not `features`")
        for name, program in (("star", "relion"), ("tomo_type", "copick")):
            if name in self.model_fields_set and self.to != program:
                raise ValueError(f"{flag(name)} is only for --to {program}")
        return self
