"""The options of `ddw pretrain`."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator

from ddw.settings.groups import Computing, option
from ddw.settings.values import Count, LocalPath, Positive, Real

_HOW_IT_RUNS = {*Computing.model_fields, "output_dir", "init_from", "save_every"}


def _multiple_of_eight(length: int) -> int:
    if length % 8:
        raise ValueError("must be a multiple of 8")
    return length


Edge = Annotated[Positive, AfterValidator(_multiple_of_eight)]


class PretrainSettings(Computing):
    """Train the general model on simulated tomograms. Run it again to go on where it stopped."""

    output_dir: LocalPath = option(..., "Folder for general.safetensors and the state of the run.")
    init_from: LocalPath | None = option(None, "Weights to go on from. Default: random weights.")
    part: Literal["unet", "caps"] = option(
        "unet", "What is trained: the U-Net, or the network after it that closes vesicles."
    )
    seed: Count = option(0, "Chooses the specimens. Take a new one with --init-from.")
    steps: Positive = option(20_000, "Steps in all.")
    averaged_steps: Positive = option(10_000, "The last steps, whose mean weights are the result.")
    rate: Real = option(0.004, "Muon's learning rate.", gt=0)
    weight_decay: Real = option(0.02, "Muon's weight decay.", ge=0)
    batch_size: Positive = option(1, "Boxes in a step, on all ranks together.")
    box_width: Edge = option(64, "Edge of a box along Z and X.", le=96)
    box_height: Edge = option(48, "Edge of a box along the tilt axis.", le=56)
    slabs: Positive = option(48, "Simulated slabs in use at once, for each box of a step.")
    steps_per_slab: Positive = option(25, "Steps after which a new slab replaces the oldest.")
    save_every: Positive = option(250, "Steps between two saves.")

    @property
    def box(self) -> tuple[int, int, int]:
        return self.box_width, self.box_height, self.box_width

    @property
    def run(self) -> dict[str, Any]:
        """The options that decide the weights."""
        return self.model_dump(exclude=_HOW_IT_RUNS)
