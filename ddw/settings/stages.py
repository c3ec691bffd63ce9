"""The options of prepare-data, fit-model and refine-tomogram."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from ddw.settings.groups import (
    Checked,
    Computing,
    Devices,
    Folders,
    Halves,
    Settings,
    Wedges,
    option,
)
from ddw.settings.values import (
    Count,
    Dict,
    Duration,
    LocalPath,
    Location,
    Locations,
    Positive,
    Real,
    Triple,
    Word,
)
from ddw.storage.extras import require_extra

RecipeName = Literal["adapted", "matched", "paper"]
Fraction = Annotated[Real, Field(ge=0, lt=1)]
Edge = Annotated[Positive, Field(ge=4, le=512)]


class Seeded(Settings):
    seed: Count | None = option(
        None, "Seed of every random choice. Without it, each fit differs.", lt=2**63
    )


class Subtomos(Folders):
    subtomo_dir: LocalPath | None = option(
        None, "Folder of subtomograms. Default: PROJECT_DIR/subtomos."
    )

    @property
    def subtomos_folder(self) -> str:
        return self.folder("subtomo_dir", lambda project: project.subtomos)


class Logs(Folders):
    logdir: Location | None = option(
        None, "Folder of logs and checkpoints. Default: PROJECT_DIR/logs."
    )

    @property
    def logs_folder(self) -> str:
        return self.folder("logdir", lambda project: project.logs)


class Standardizing(Settings):
    standardize_full_tomos: bool = option(False, "Bring each half to mean 0 and deviation 1.")


class Cutting(Seeded, Subtomos, Standardizing):
    """The options of prepare-data that do not describe the tomograms."""

    subtomo_size: Edge = option(..., "Edge of the network's subtomogram, in voxels.")
    val_fraction: Fraction = option(
        0.1, "Share of each tomogram's subtomograms kept for validation."
    )
    val_split: Annotated[Literal["random", "region"], Word] = option(
        "random", "region: validation subtomograms share no voxel with fitting subtomograms."
    )
    min_nonzero_mask_fraction_in_subtomo: Real = option(
        0.3, "Subtomograms with less of the mask than this are dropped.", ge=0, le=1
    )
    subtomo_extraction_strides: Triple | None = option(
        None, "Steps between subtomograms along Z, Y and X. Default: the stored edge."
    )
    extract_larger_subtomos_for_rotating: bool = option(
        True, "Store subtomograms √2 times larger, so that they can be rotated."
    )
    pad_before_subtomo_extraction: bool = option(
        False, "Reflect the far end of each axis, so that the subtomograms cover every voxel."
    )
    max_subtomos: Positive | None = option(
        None, "Keep at most this many subtomograms, spread evenly over the tomograms."
    )
    overwrite: bool = option(
        False, "Replace the subtomograms that are there, once the new are whole."
    )

    @property
    def stored_edge(self) -> int:
        larger = self.extract_larger_subtomos_for_rotating
        return enlarged(self.subtomo_size) if larger else self.subtomo_size


class PrepareSettings(Cutting, Devices, Halves):
    """Cut pairs of halves into the subtomograms that fit-model learns from."""

    mask_files: Locations = option([], "One 0/1 volume for each pair, 1 where the specimen is.")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        _ = self.subtomos_folder
        if len(self.mask_files) not in (0, len(self.tomo0_files)):
            raise ValueError(
                f"--mask-files names {len(self.mask_files)} file(s) for "
                f"{len(self.tomo0_files)} tomogram(s). Give one for each"
            )
        return self


def enlarged(subtomo_size: int) -> int:
    return 2 * math.ceil(math.sqrt(2) * subtomo_size / 2)


class UnetParams(Checked):
    in_chans: Positive = Field(1, le=1)
    out_chans: Positive = Field(1, le=1)
    chans: Positive = Field(32, le=1024)
    num_downsample_layers: Positive = Field(3, le=7)
    drop_prob: Fraction = 0.0
    residual: bool = True
    normalization_loc: float = 0.0
    normalization_scale: float = 1.0

    @property
    def network_arguments(self) -> dict[str, Any]:
        return self.model_dump(include={"chans", "num_downsample_layers", "drop_prob", "residual"})


class AdamParams(Checked):
    lr: Real | None = Field(None, gt=0)
    betas: tuple[Fraction, Fraction] | None = None
    eps: Real | None = Field(None, ge=0)
    weight_decay: Real | None = Field(None, ge=0)
    amsgrad: bool | None = None
    decoupled_weight_decay: bool | None = None
    maximize: bool | None = None
    foreach: bool | None = None
    fused: bool | None = None
    capturable: bool | None = None
    differentiable: bool | None = None


class Fitting(Seeded):
    """The options of a fit that `ddw run` takes too."""

    time_limit: Duration | None = option(
        None, "Fit for this long, counted across resumes: 90s, 8m, 2h."
    )
    num_epochs: Positive | None = option(
        None, "Passes over the fitting subtomograms. Default: by the recipe and --time-limit."
    )
    recipe: Annotated[RecipeName, Word] | None = option(
        None,
        "Default: adapted (from the general model), or matched (from random weights) where that "
        "does not suit; paper (DeepDeWedge as published) if --unet-params-dict is given.",
    )
    prior: bool | None = option(
        None,
        "Start from the general model, which has learned from simulated specimens. Default: yes, "
        "where it suits.",
    )
    init_from: Location | None = option(None, "Start a new fit from this checkpoint or project.")
    width: Positive | None = option(
        None,
        "Fit the matched recipe, with so many channels in its first level, rounded up to a "
        "multiple of 8. Default: by the budget.",
        le=512,
        multiple_of=2,
    )

    @field_validator("recipe", mode="before")
    @classmethod
    def _still_fitted(cls, name: Any) -> Any:
        if name == "tuned":
            raise ValueError("leave it out. Its fits still restore, but no new one is made")
        return name


class FitSettings(Computing, Wedges, Fitting, Logs, Subtomos):
    """Fit a network that denoises the subtomograms and fills their missing wedge."""

    unet_params_dict: Annotated[UnetParams, Dict] | None = option(
        None,
        "The paper recipe's U-Net: chans (32), num_downsample_layers (3), drop_prob (0), "
        "residual (True).",
    )
    adam_params_dict: Annotated[AdamParams, Dict] | None = option(
        None,
        "Arguments of Adam, such as lr. Only the paper recipe uses Adam for more than its biases.",
    )
    batch_size: Positive | None = option(
        None,
        "Subtomograms in a step, on each device. Default: by the recipe and the device.",
        le=4096,
    )
    subtomo_size: Edge | None = option(
        None,
        "Edge of the network's subtomogram. Default: by the prepared subtomograms and the device.",
    )
    logger: Annotated[Literal["tensorboard", "csv"], Word] = option(
        "tensorboard", "metrics.csv is always written; tensorboard adds event files."
    )
    check_val_every_n_epochs: Positive | None = option(
        None, "Epochs between validations. Default: spaced by steps, or 10 (paper)."
    )
    update_subtomo_missing_wedges_every_n_epochs: Positive | None = option(
        None, "Epochs between wedge updates. Default: spaced by steps, or 10 (paper)."
    )
    save_model_every_n_epochs: Positive | None = option(
        None, "Epochs between checkpoints. Default: spaced by steps, or 10 (paper)."
    )
    save_n_models_with_lowest_fitting_loss: Count = option(5, "Best checkpoints by fitting loss.")
    save_n_models_with_lowest_val_loss: Count = option(5, "Best checkpoints by validation loss.")
    resume: bool = option(
        False, "Go on with the newest fit of these settings and subtomograms, or start one."
    )
    resume_from_checkpoint: Location | None = option(
        None, "Go on from this checkpoint, in a new version folder."
    )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        _ = self.subtomos_folder, self.logs_folder
        if self.init_from and self.resume_from_checkpoint:
            raise ValueError("Give --init-from or --resume-from-checkpoint, not both")
        return self


class Output(Folders):
    output_dir: Location | None = option(
        None, "Folder of results. Default: PROJECT_DIR/refined_tomograms."
    )
    output_dtype: Annotated[Literal["float32", "float16"], Word] = option(
        "float32", "float16 halves the size, and is refused where it would lose the values."
    )
    output_format: Annotated[Literal["mrc", "zarr"], Word] | None = option(
        None, "zarr is OME-Zarr, with three levels. Default: the format of the input."
    )

    erase_beads: bool = option(
        False, "Take gold beads out of the results, for picking and segmentation."
    )
    fill_wedge: bool = option(True, "Without it, the results are only denoised.")
    strength: Real = option(
        1.0, "Of the denoising, from 0 to 1. Below 1, measured detail is mixed back in.", ge=0, le=1
    )
    invert_contrast: bool = option(False, "Change the sign of the results.")
    separate_halves: bool = option(
        False, "Also restore each half by itself. Their FSC is not a gold standard."
    )
    confidence_map: bool = option(
        False, "Also write a map of the chance, from 0 to 1, that each feature is real."
    )
    check_result: bool = option(
        True, "Fail, and add _REJECTED to its name, if a result is not borne out by its input."
    )

    @property
    def choices(self) -> dict[str, Any]:
        """Those that were made, of the choices that change a result and need no new fit."""
        names = {"erase_beads", "fill_wedge", "strength", "invert_contrast", "separate_halves"}
        return self.model_dump(include=names, exclude_defaults=True)

    @property
    def output_folder(self) -> str:
        return self.folder("output_dir", lambda project: project.refined)

    @model_validator(mode="after")
    def _format_can_be_written(self) -> Self:
        if self.output_format == "zarr":
            if str(self.output_dir).startswith("s3://"):
                raise ValueError("--output-format zarr needs an --output-dir that is not on S3")
            require_extra("zarr", "--output-format zarr")
        return self


class Refining(Computing, Output, Logs, Standardizing):
    """The options of refine-tomogram that do not describe the tomograms."""

    model_checkpoint_file: Location | None = option(
        None, "A checkpoint or a project folder. Default: the project's newest finished fit."
    )
    subtomo_size: Edge | None = option(
        None, "Edge of the paper network's subtomograms. Default: the fit's."
    )
    subtomo_overlap: Count | None = option(
        None, "Overlap of the paper network's subtomograms. Default: a third of their edge."
    )
    batch_size: Positive | None = option(
        None,
        "Subtomograms of the paper network that run at once. Default: by free memory.",
        le=4096,
    )
    recompute_normalization: bool = option(
        True, "Standardize each tomogram by its own statistics, not by the fitted data's."
    )
    return_tomos: bool = option(False, "In Python, return the tomograms as a list of tensors.")
    resume: bool = option(False, "Skip the pairs whose output is there and up to date.")
    shard: str | None = option(
        None, "i/n: refine every n-th pair, from the i-th; i counts from 0.", pattern=r"^\d+/\d+$"
    )

    @property
    def writes_files(self) -> bool:
        return not self.return_tomos or bool(self.output_dir or self.project_dir)

    @property
    def shard_slice(self) -> slice:
        index, count = map(int, (self.shard or "0/1").split("/"))
        if index >= count:
            raise ValueError(f"--shard {self.shard}: i counts from 0, so it must be less than n")
        return slice(index, None, count)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        _ = self.shard_slice, self.writes_files and self.output_folder
        if not (self.model_checkpoint_file or self.logdir or self.project_dir):
            raise ValueError("Give --model-checkpoint-file, or the --project-dir of a fit")
        return self


class RefineSettings(Refining, Halves):
    """Restore whole tomograms with a fitted model."""
