"""The general model's network: a U-Net between a tomogram's own whitening and its undoing."""

from collections.abc import Sequence
from itertools import islice

import torch
from torch import Tensor

from ddw.networks.blocks import NOTCH_REACH, without_nyquist
from ddw.networks.caps import CapNet
from ddw.networks.damping import PLANE_REACH, Damping, moments
from ddw.networks.gated import GatedUNet
from ddw.networks.row_layers import filtered, without_nyquist_rows
from ddw.networks.streams import Handover, Rows, forked
from ddw.physics.fourier import VOLUME_AXES, smooth_size
from ddw.physics.whitening import REACH, Whitening, gains


class WhitenedNet(GatedUNet):
    """Past the ends of a volume, the filters see zeros. With `cap_widths`, it closes vesicles."""

    def __init__(
        self,
        widths: Sequence[int],
        down_blocks: Sequence[int],
        up_blocks: Sequence[int],
        cap_widths: Sequence[int] = (),
    ) -> None:
        super().__init__(widths, down_blocks, up_blocks)
        self.caps = CapNet(*cap_widths).requires_grad_(False) if cap_widths else None
        unet_reach = 16 + 16 * down_blocks[1] + 8 * (down_blocks[0] + up_blocks[1])
        unet_reach += 8 * -(-up_blocks[0] // 2)
        self.row_reach = 2 * REACH + unet_reach
        # The caps look 100 voxels further in a plane, but that changes them by under 1/1000.
        self.reach = REACH + unet_reach + PLANE_REACH

    def forward(self, volumes: Tensor, whitening: Whitening | None = None) -> Tensor:
        if whitening is None:
            return super().forward(volumes)
        inputs = _convolved(volumes, whitening.kernel)
        answers = super().forward(inputs)
        answers = self.caps.closed(answers) if self.caps else answers
        results = _convolved(without_nyquist(answers), whitening.undo)
        return Damping(whitening.undo.sum()).applied(results, answers, inputs)

    def streamed(
        self,
        planes: Rows,
        shape: tuple[int, int],
        first: int,
        dtype: torch.dtype,
        handover: Handover,
        whitening: Whitening,
    ) -> Rows:
        """`forward` on a stream of planes of this shape, from row `first` on."""
        kernel, undo = (
            _symmetric(one).to(self.stem.weight.device)
            for one in (whitening.kernel, whitening.undo)
        )
        needless = max(first - self.row_reach, 0) // self.stride * self.stride
        planes, first = islice(planes, needless, None), first - needless
        start = max(first - REACH - NOTCH_REACH, 0) // 2 * 2
        inputs, input_moments = forked(filtered(planes, kernel, shape), moments, start)
        answers = self.unet_rows(inputs, dtype, start, handover)
        answers = self.caps.closed_rows(answers) if self.caps else answers
        answers, answer_moments = forked(answers, moments)
        results = filtered(without_nyquist_rows(answers), undo, shape, first - start)
        return Damping(undo.sum()).streamed(results, answer_moments, input_moments, first - start)


def _symmetric(kernel: Tensor) -> Tensor:
    """The part of it that `gains` takes."""
    for axis in range(3):
        kernel = (kernel + kernel.flip(axis)) / 2
    return kernel


def _convolved(volumes: Tensor, kernel: Tensor) -> Tensor:
    _, z, y, x = volumes.shape
    size = tuple(2 * smooth_size((length + REACH + 1) // 2) for length in (z, y, x))
    with torch.autocast(volumes.device.type, enabled=False):
        gain = gains(kernel.to(volumes.device), size)
    spectra = torch.fft.rfftn(volumes, size, VOLUME_AXES).mul_(gain)
    return torch.fft.irfftn(spectra, size, VOLUME_AXES)[..., :z, :y, :x]
