"""The matched recipe's network: a residual U-Net behind filters that suit the data."""

from itertools import islice

import torch
from torch import Tensor, nn
from torch.nn import functional

from ddw.networks.blocks import NOTCH_REACH, without_nyquist
from ddw.networks.gated import GatedUNet
from ddw.networks.mirrors import BLOCK
from ddw.networks.row_layers import filtered, without_nyquist_rows
from ddw.networks.streams import Handover, Rows, forked
from ddw.physics.fourier import VOLUME_AXES, smooth_size
from ddw.physics.signal import Signal, by_frequency

FILTER_REACH = 5  # voxels


class FilteredNet(GatedUNet):
    """A cell of `stride` depends only on the input within `reach`.

    `kernels` are two fixed filters: one evens out the U-Net's input, and the other gives a linear
    estimate that passes around it. That estimate is all that an unfitted network gives, and a fit
    learns how much of it to keep. The finest level has all its depth on the way up, after the gate,
    where depth gains the most.
    """

    reach = 56
    kernels: Tensor
    gain: Tensor  # about the deviation of the signal

    def __init__(self, width: int) -> None:
        widths = [times * width + -times * width % BLOCK for times in (1, 2, 4)]
        super().__init__(widths, down_blocks=(1, 1), up_blocks=(2, 1))
        self.bypass = nn.Parameter(torch.ones(1))
        kernels = functional.pad(torch.ones(2, 1, 1, 1, 1), (FILTER_REACH,) * 6)
        self.register_buffer("kernels", kernels)
        self.register_buffer("gain", torch.ones(()))
        self._gains: dict[bool, tuple[object, Tensor]] = {}
        self.to(memory_format=torch.channels_last_3d)  # type: ignore[call-overload]

    def forward(self, volumes: Tensor) -> Tensor:
        _, z, y, x = volumes.shape
        # In a fit the filters wrap around the box, which costs a third of padding it.
        margin = 0 if self.training else 1
        size = [8 * smooth_size(max(length // 8 + margin, 2)) for length in (z, y, x)]
        spectra = torch.fft.rfftn(volumes, size, VOLUME_AXES) * self._gains_at(size)[:, None]
        shown, linear = torch.fft.irfftn(spectra, size, VOLUME_AXES)[..., :z, :y, :x]
        del spectra
        added = without_nyquist(super().forward(shown) * self.gain)
        return (linear * self.bypass).add_(added)

    def streamed(
        self,
        planes: Rows,
        shape: tuple[int, int],
        first: int,
        dtype: torch.dtype,
        handover: Handover,
    ) -> Rows:
        """`forward` on a stream of planes of this shape, from row `first` on."""
        evening, linear = (self.kernels[:, 0] + self.kernels[:, 0].flip(1, 2, 3)) / 2
        start = max(first - max(FILTER_REACH, NOTCH_REACH), 0)
        planes, again = forked(planes, start=start)
        answers = self.unet_rows(filtered(planes, evening, shape), dtype, start, handover)
        added = islice(without_nyquist_rows(answers), first - start, None)
        estimates = filtered(again, linear * self.bypass.detach(), shape, first - start)
        return map(lambda row, estimate: estimate.addcmul(row, self.gain), added, estimates)

    def _gains_at(self, size: list[int]) -> Tensor:
        """The kernels' spectra, which are real. Those of the last size are kept.

        A fit has its own, which a CUDA graph goes on reading.
        """
        key = size, self.kernels.device, self.kernels._version
        if self.training not in self._gains or self._gains[self.training][0] != key:
            ends = [
                side for length in reversed(size) for side in (0, length - 2 * FILTER_REACH - 1)
            ]
            gains = [
                torch.fft.rfftn(
                    functional.pad(kernel, ends).roll([-FILTER_REACH] * 3, (0, 1, 2))
                ).real
                for kernel in self.kernels[:, 0]
            ]
            self._gains[self.training] = key, torch.stack(gains)
        return self._gains[self.training][1]


def filters_for(signal: Signal) -> Tensor:
    """The `kernels`. The linear estimate is a steep Wiener filter."""
    shape = (8 * FILTER_REACH,) * 3
    power, noise = (by_frequency(curve, shape) for curve in (signal.power, signal.noise))
    total = power + noise + 1e-3 * (power + noise).mean()
    before = ((power + 0.02 * noise) / total).sqrt() * total**-0.25
    gains = torch.stack([before, (power / (power + noise)) ** 4])
    spread = torch.fft.irfftn(gains, shape, (1, 2, 3)).roll((FILTER_REACH,) * 3, (1, 2, 3))
    edge = 2 * FILTER_REACH + 1
    kernels = spread[:, :edge, :edge, :edge].clone()
    fade = torch.hann_window(edge + 4, periodic=False)[2:-2].sqrt()
    kernels[0] *= fade[:, None, None] * fade[:, None] * fade
    kernels[0] /= (0.7 * total * torch.fft.rfftn(kernels[0], shape).abs().square()).mean().sqrt()
    return kernels
