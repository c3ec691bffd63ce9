"""Groups of options that several commands share."""

import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator
from pydantic.fields import FieldInfo

from ddw.layout import Project
from ddw.physics.view import parse_region
from ddw.settings.values import (
    Axis,
    Count,
    Duration,
    GpuIds,
    LocalPath,
    Locations,
    Numbers,
    Positive,
    Precision,
    Real,
    TiltLimits,
    VoxelSize,
    Word,
)

S = TypeVar("S", bound=BaseModel)


def option(default: Any, help: str, **limits: Any) -> Any:
    """An option's default (`...` if it is required) and its help."""
    return Field(default, description=help, **limits)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


class Checked(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)


class Settings(Checked):
    """A command's options. `arguments` names those that the command line takes by position."""

    arguments: ClassVar[tuple[str, ...]] = ()

    verbose: bool = option(True, "Print notes and progress. Warnings are always printed.")

    @classmethod
    def options(cls) -> dict[str, FieldInfo]:
        """By their public names: the arguments, what is required, then this class's own first."""
        owners = [inspect.get_annotations(owner) for owner in cls.__mro__]
        names = dict.fromkeys(
            name for owner in owners for name in owner if name in cls.model_fields
        )
        fields = {cls.model_fields[name].alias or name: cls.model_fields[name] for name in names}
        order = sorted(
            fields, key=lambda name: (name not in cls.arguments, not fields[name].is_required())
        )
        return {name: fields[name] for name in order}

    def narrowed(self, kind: type[S], **own: Any) -> S:
        """The settings of one step: what was given here that `kind` has too, and then `own`."""
        names = self.model_fields_set & kind.model_fields.keys()
        return kind.model_construct(**{name: getattr(self, name) for name in names} | own)


class Folders(Settings):
    project_dir: LocalPath | None = option(None, "Folder that holds the other folders by default.")
    scratch_dir: LocalPath | None = option(
        None, "Folder for filled subtomograms and copies of S3 files; every node must see it."
    )

    @property
    def project(self) -> Project | None:
        return None if self.project_dir is None else Project(Path(self.project_dir))

    def folder(self, name: str, default: Callable[[Project], Path]) -> str:
        """The value of the option `name`, or else the project's folder for that purpose."""
        if (given := getattr(self, name)) is not None:
            return str(given)
        if self.project is None:
            raise ValueError(f"Give --project-dir or {flag(name)}")
        return str(default(self.project))

    @property
    def staging_dir(self) -> Path:
        return Project(Path(self.scratch_dir or self.project_dir or ".")).staging


class Devices(Settings):
    gpu: GpuIds = option([], "GPUs to use on each node, such as 0,1,2,3. None: the CPU.")
    num_processes: Positive | None = option(
        None, "CPU processes on each node, when no GPU is given.", le=256
    )
    stall_timeout: Duration = option(
        600.0, "End the run when no process makes progress for this long: 90s, 8m, 2h."
    )

    @model_validator(mode="after")
    def _one_count_of_processes(self) -> Self:
        if self.gpu and self.num_processes not in (None, len(self.gpu)):
            raise ValueError("Leave out --num-processes: --gpu starts one process for each GPU")
        return self


class Computing(Devices):
    precision: Precision = option(
        "auto", "The network's number format. auto: 16 bits where the hardware has them."
    )
    num_workers: Count = option(1, "Threads that read ahead, in each process.", le=256)
    distributed_backend: Annotated[Literal["nccl", "gloo"], Word] = option(
        "nccl", "How GPUs exchange gradients. CPU processes always use gloo."
    )
    cuda_graphs: bool = option(True, "Replay a fit's steps as CUDA graphs, to keep a GPU busy.")


class Wedges(Settings):
    mw_angle: Real | None = option(
        None,
        "Full width of the missing wedge in degrees: 60 for tilts of ±60°. Default: measured.",
        gt=0,
        lt=180,
    )
    tilt_range: TiltLimits = option(
        [], "Lowest and highest tilt, such as -48,66; once, or for each pair. Beats --mw-angle."
    )
    tilt_files: Locations = option(
        [], "Files of tilt angles; one, or one for each pair. Beats --tilt-range."
    )


class Viewing(Settings):
    bin: Real | None = option(
        None, "Make the voxels this many times larger first, by Fourier cropping.", ge=1, le=64
    )
    resample_angstrom: VoxelSize | None = option(
        None, "Resample to this voxel size in Å first, by Fourier cropping."
    )
    region: str | None = option(
        None, "Use only these voxels of each file, such as x=100:300,y=0:200. They count from 0."
    )

    @field_validator("region")
    @classmethod
    def _ranges(cls, text: str) -> str:
        parse_region(text)
        return text

    @model_validator(mode="after")
    def _one_spacing(self) -> Self:
        if self.bin and self.resample_angstrom:
            raise ValueError("Give --bin or --resample-angstrom, not both")
        return self


class Acquisition(Wedges, Viewing):
    """What is known of how the tomograms were made."""

    beam_axis: Axis | None = option(None, "The file's axis along the beam. Default: measured.")
    tilt_axis: Axis | None = option(None, "The file's tilt axis. Default: measured.")
    allow_uncorrelated: bool = option(
        False, "Go on with halves that seem to share no signal, or to be shifted."
    )
    defocus_um: Annotated[list[float], Numbers] = option(
        [], "Correct the CTF for this underfocus, in µm; one, or one for each pair."
    )
    ctf_files: Locations = option(
        [], "Correct the CTF from Warp, AreTomo3, IMOD or RELION files; one, or one for each pair."
    )
    voltage_kv: Real | None = option(None, "Voltage in kV. Default: the metadata's, or 300.")
    cs_mm: Real | None = option(
        None, "Spherical aberration in mm. Default: the metadata's, or 2.7."
    )
    amplitude_contrast: Real | None = option(
        None, "Amplitude contrast, as a fraction. Default: the metadata's, or 0.07."
    )
    phase_flipped: bool | None = option(
        None, "Whether the halves are phase-flipped already. Default: as the metadata says, or no."
    )
    correct_ctf_again: bool = option(
        False, "Correct the CTF even where the producer's files show that it is corrected already."
    )
    voxel_size_angstrom: VoxelSize | None = option(
        None, "Voxel size in Å. Default: the header's, or else 10."
    )

    @model_validator(mode="after")
    def _plausible(self) -> Self:
        if self.beam_axis is not None and self.beam_axis == self.tilt_axis:
            raise ValueError("--beam-axis and --tilt-axis must name different axes")
        for name in OPTICS_LIMITS:
            given = getattr(self, name)
            for value in given if isinstance(given, list) else [given]:
                check_optics(name, value)
        return self


OPTICS_LIMITS = {
    "defocus_um": ("defocus", 0.1, 20.0, " µm"),
    "voltage_kv": ("voltage", 60.0, 1250.0, " kV"),
    "cs_mm": ("spherical aberration", 0.0, 10.0, " mm"),
    "amplitude_contrast": ("amplitude contrast", 0.0, 0.5, ""),
}


def check_optics(name: str, value: float | None) -> None:
    _, low, high, unit = OPTICS_LIMITS[name]
    if value is not None and not low <= value <= high:
        raise ValueError(f"{flag(name)} is {value:g}: expected {low:g} to {high:g}{unit}")


class Halves(Acquisition):
    tomo0_files: Locations = option(..., "The first half of each tomogram.", min_length=1)
    tomo1_files: Locations = option(
        [], "The second halves, in the same order. Required unless --single is given."
    )
    single: bool = option(False, "--tomo0-files are whole tomograms that have no halves.")

    @model_validator(mode="after")
    def _lists_match(self) -> Self:
        count = len(self.tomo0_files)
        if self.single and self.tomo1_files:
            raise ValueError("Leave out --single or --tomo1-files")
        if not self.single and len(self.tomo1_files) != count:
            raise ValueError(
                f"--tomo0-files names {count} file(s) and --tomo1-files {len(self.tomo1_files)}. "
                "Give both halves of each tomogram, or --single if there are no halves"
            )
        check_per_pair(self, count)
        return self

    def files_of(self, index: int) -> list[str]:
        return [self.tomo0_files[index], *self.tomo1_files[index : index + 1]]


def check_per_pair(settings: Settings, count: int) -> None:
    """Options that describe tomograms are given once for all, or once for each."""
    for name, width in (("tilt_range", 2), ("tilt_files", 1), ("defocus_um", 1), ("ctf_files", 1)):
        given = len(getattr(settings, name, [])) // width
        if given not in (0, 1, count):
            raise ValueError(
                f"{flag(name)} has {given} entries for {count} tomogram(s). "
                "Give one for all, or one for each"
            )


def for_pair(values: Sequence[Any], index: int) -> Any:
    """A pair's entry in a list that `check_per_pair` has passed; None if the list is empty."""
    return values[index % len(values)] if values else None
