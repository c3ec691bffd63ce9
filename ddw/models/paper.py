"""DeepDeWedge's model: a U-Net that restores each half, in cubes that are blended."""

import math

from torch import Tensor

from ddw.errors import SettingsError
from ddw.events import note
from ddw.models.model import Model
from ddw.networks.unet import UNet3D
from ddw.physics.scale import Scale
from ddw.physics.wedge import Wedge
from ddw.settings.stages import Refining
from ddw.tomograms.tomogram import Statistics
from ddw.volumes.tiling import Blending


class PaperModel(Model):
    network_class = UNet3D
    erases_beads = False
    needs_wedge = True
    test_mix = 1.0
    tested_voxels = 2**18

    def scales(self, statistics: Statistics) -> list[Scale]:
        return list(statistics.plain_scales)

    def shown(self, halves: Tensor, wedge: Wedge | None) -> Tensor:
        """Each half under its wedge, if that is upright. Another would mix the planes."""
        return wedge.measured_part(halves) if wedge and wedge.upright else halves

    def tiling(self, options: Refining) -> Blending:
        size = options.subtomo_size or self.card.subtomo_size
        if size is None:
            raise SettingsError(
                "This checkpoint does not hold the size of its subtomograms. Give --subtomo-size."
            )
        if size % self.unet.stride:
            raise SettingsError(
                f"--subtomo-size is {size}, but must be a multiple of {self.unet.stride}."
            )
        overlap = (
            math.ceil(size / 3) if options.subtomo_overlap is None else options.subtomo_overlap
        )
        if overlap >= size:
            raise SettingsError(f"--subtomo-overlap is {overlap}, but must be less than {size}.")
        if options.subtomo_size is None:
            note(f"Using the fit's subtomograms of {size}³.")
        return Blending(size, overlap)

    def test_edge(self, wanted: int) -> int:
        """The network normalizes over what it sees, so that should be of the size that it knows."""
        return max(self.card.subtomo_size or wanted, 32)
