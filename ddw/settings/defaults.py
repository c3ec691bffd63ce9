"""The tuned recipe's defaults that depend on the kind of device."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DeviceDefaults:
    steps: int  # when neither epochs nor a time limit is given
    largest_box: int
    voxels_per_step: int  # on each device
    subtomo_size: int  # of the cubes that `ddw run` cuts
    max_subtomos: int


DEFAULTS = {
    "cpu": DeviceDefaults(
        steps=2000, largest_box=40, voxels_per_step=2**16, subtomo_size=32, max_subtomos=256
    ),
    "cuda": DeviceDefaults(
        steps=8000, largest_box=80, voxels_per_step=2**20, subtomo_size=64, max_subtomos=1024
    ),
}
