"""The options of run, inspect, report, view, simulate and make-halves."""

from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from ddw.settings.groups import Acquisition, Computing, Settings, check_optics, flag, option
from ddw.settings.stages import Edge, FitSettings, Fitting, Logs, Output, Refining
from ddw.settings.values import (
    Count,
    Duration,
    GpuIds,
    LocalPath,
    Location,
    Locations,
    Names,
    Numbers,
    Positive,
    Real,
    Triple,
    VoxelSize,
)

MAX_PHANTOM_VOXELS = 2**28


class Inputs(Acquisition):
    arguments = ("even", "odd")

    even: Location = option(
        ..., "A half, a whole tomogram, a folder of halves (Warp, AreTomo3), or a STAR file."
    )
    odd: Location | None = option(None, "The other half, or the folder of the other halves.")
    fit_on: Positive = option(5, "Fit on this many good and varied tomograms. All are refined.")
    subtomo_size: Edge | None = option(
        None,
        "Size of the subtomograms, as for prepare-data. Default: by the device and the tomograms.",
    )
    correct_ctf: bool = option(False, "Correct the CTF from the metadata beside the tomograms.")

    @model_validator(mode="after")
    def _one_for_all(self) -> Self:
        if len(self.tilt_range) > 2 or len(self.defocus_um) > 1:
            raise ValueError(
                "Tomograms are found by name here, not in order, so give one --tilt-range or "
                "--defocus-um for all, or --tilt-files and --ctf-files that are named like them"
            )
        return self


class InspectSettings(Inputs):
    """Report what the files hold, and what a run would do with them."""

    as_json: bool = option(False, "Print JSON.", alias="json")
    project_dir: LocalPath | None = option(None, "Also write tomograms.csv to this folder.")
    quick: bool = option(False, "Read only samples: no SNR, thickness, slope or beads.")


class RunSettings(Computing, Fitting, Output, Logs, Inputs):
    """Restore tomograms in one go: inspect, mask, prepare, fit, refine and report."""

    project_dir: LocalPath = option(..., "Folder for everything that the run writes.")
    gpu: GpuIds = option(
        [], "GPUs to use on each node. Default: all visible, unless --num-processes is given."
    )
    fit: bool = option(
        True, "Fit a model on these tomograms. --no-fit restores at once, with the general model."
    )
    model: Location | None = option(
        None, "Only refine, with this checkpoint or with the fit of this project folder."
    )
    fit_only: Names = option([], "Fit on the tomograms with these names, such as TS_01,TS_07.")
    leave_out: Names = option([], "Neither fit on nor restore the tomograms with these names.")
    mask_files: Locations = option(
        [], "Fit within these 0/1 volumes, which are named like their tomograms."
    )
    mask: bool = option(
        True, "Take the subtomograms from where an automatic mask finds the specimen."
    )
    report: bool = option(True, "End with a report.")
    refit: bool = option(False, "Fit anew if a tomogram that the project's fit used has changed.")
    watch: bool = option(False, "Keep running, and restore each tomogram as it arrives.")
    settle_time: Duration = option(
        30.0, "With --watch: take a tomogram once its files have not changed for this long."
    )
    idle_time: Duration | None = option(
        None, "With --watch: end when nothing has come for this long. Default: only on a signal."
    )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.model and self.init_from:
            raise ValueError("Give --model to only refine, or --init-from to fit on, not both")
        if self.model and (self.refit or self.fit_only or self.mask_files):
            raise ValueError(
                "--model makes no fit. Leave it out, or --refit, --fit-only and --mask-files"
            )
        for name in ("time_limit", "num_epochs", "init_from", "refit", "fit_only", "mask_files"):
            if not self.fit and getattr(self, name):
                raise ValueError(f"{flag(name)} is for a fit. Leave it out, or --no-fit")
        if self.mask_files and not self.mask:
            raise ValueError("Give --mask-files or --no-mask, not both")
        if not self.watch and (self.idle_time or "settle_time" in self.model_fields_set):
            raise ValueError("--idle-time and --settle-time need --watch")
        return self

    def for_fit(self, **own: Any) -> FitSettings:
        """The subtomograms bring their wedges, and the fit chooses its box within them."""
        chosen: dict[str, Any] = {"mw_angle": None, "tilt_range": [], "tilt_files": []}
        return self.narrowed(FitSettings, **chosen | {"subtomo_size": None, "resume": True} | own)

    def for_refining(self, **own: Any) -> Refining:
        size = self.subtomo_size if self.model else None
        return self.narrowed(Refining, **{"subtomo_size": size, "resume": True} | own)


class ReportSettings(Computing, Logs):
    """Measure how far a project's restored tomograms can be trusted, and write report.html."""

    project_dir: LocalPath = option(..., "The project's folder.")
    subtomo_dir: LocalPath | None = option(None, "Folder of subtomograms. Default: the fit's.")
    model_checkpoint_file: Location | None = option(
        None, "The model. Default: that of an unfinished fit, or the one that made the results."
    )


class ViewSettings(Settings):
    """Look at a project's tomograms in napari. Needs the extra ddw[napari]."""

    arguments = ("path",)

    path: LocalPath = option(..., "A project's folder, a result, or any MRC or Zarr tomogram.")


class SimulateSettings(Settings):
    """Write a phantom: truth.mrc, its noisy halves even.mrc and odd.mrc, and angles.tlt."""

    arguments = ("output_dir",)

    output_dir: LocalPath = option(..., "Folder to write to.")
    shape: Triple = option([64, 160, 160], "Voxels along Z, Y and X.")
    tilts: Annotated[list[float], Field(min_length=3, max_length=3), Numbers] = option(
        [-60, 60, 3], "First tilt, last tilt and step, in degrees."
    )
    snr: Real = option(0.5, "Signal over noise variance in one half's tilt images.", gt=0)
    voxel_size_angstrom: VoxelSize = option(12.5, "Voxel size in Å.")
    defocus_um: Real | None = option(
        None, "Image with a CTF of this underfocus in µm, at 300 kV, Cs 2.7 mm and 7% amplitude."
    )
    seed: Count = option(0, "Seed of the specimen and of the noise.", lt=2**63)
    overwrite: bool = option(False, "Replace files that are there.")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        first, last, step = self.tilts
        if not (-90 < first < last < 90 and 0.1 <= step <= last - first):
            raise ValueError("--tilts must be first,last,step within ±90°, such as -60,60,3")
        depth, height, width = self.shape
        if min(self.shape) < 16 or depth * height * width > MAX_PHANTOM_VOXELS:
            raise ValueError(
                f"--shape needs edges of 16 or more, and at most {MAX_PHANTOM_VOXELS:,} voxels"
            )
        check_optics("defocus_um", self.defocus_um)
        return self


class HalvesSettings(Settings):
    """Reconstruct even.mrc and odd.mrc from alternate tilts of an aligned tilt series."""

    arguments = ("tilt_series", "angles")

    tilt_series: LocalPath = option(..., "An aligned stack of tilt images, tilt axis along Y.")
    angles: LocalPath = option(..., "Its tilt angles, in the order of the stack.")
    thickness: Positive = option(..., "Voxels along the beam.", ge=8, le=4096)
    output_dir: LocalPath = option(..., "Folder to write to.")
    overwrite: bool = option(False, "Replace files that are there.")
    check_alignment: bool = option(True, "Refuse a series that does not look aligned.")
