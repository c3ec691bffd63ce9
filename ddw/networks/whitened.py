"""The general model's network: a U-Net between a tomogram's own whitening and its undoing."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ddw.networks.blocks import without_nyquist
from ddw.networks.gated import GatedUNet
from ddw.physics.fourier import VOLUME_AXES, smooth_size
from ddw.physics.whitening import REACH, Whitening, gains


class WhitenedNet(GatedUNet):
    """Past the ends of a volume, the filters see zeros."""

    def __init__(
        self, widths: Sequence[int], down_blocks: Sequence[int], up_blocks: Sequence[int]
    ) -> None:
        super().__init__(widths, down_blocks, up_blocks)
        unet_reach = 16 + 16 * down_blocks[1] + 8 * (down_blocks[0] + up_blocks[1])
        self.reach = 2 * REACH + unet_reach + 8 * -(-up_blocks[0] // 2)
        self.floats_per_voxel = 10 + widths[0] // 2  # held at once during inference

    def forward(self, volumes: Tensor, whitening: Whitening) -> Tensor:  # type: ignore[override]
        answer = super().forward(_convolved(volumes, whitening.kernel))
        return _convolved(without_nyquist(answer), whitening.undo)


def _convolved(volumes: Tensor, kernel: Tensor) -> Tensor:
    _, z, y, x = volumes.shape
    size = tuple(2 * smooth_size((length + REACH + 1) // 2) for length in (z, y, x))
    with torch.autocast(volumes.device.type, enabled=False):
        gain = gains(kernel.to(volumes.device), size)
    spectra = torch.fft.rfftn(volumes, size, VOLUME_AXES).mul_(gain)
    return torch.fft.irfftn(spectra, size, VOLUME_AXES)[..., :z, :y, :x]
