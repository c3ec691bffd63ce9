"""The matched recipe's network: a residual U-Net behind filters that suit the data."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from ddw.networks.blocks import Residual, without_nyquist
from ddw.networks.convolutions import CellConvolution, Convolution
from ddw.networks.cropping import Region
from ddw.networks.folding import folded, in_each_cell, interpolated, unfolded
from ddw.networks.mirrors import BLOCK
from ddw.physics.fourier import VOLUME_AXES, smooth_size

FILTER_REACH = 5  # voxels
# How many voxels around the wanted ones each level's input must cover, from fine to coarse.
_ENCODER_MARGINS = (56, 48, 40)
_DECODER_MARGINS = (16, 24, 40)
_INITIAL_GAIN = 1.7  # over torch's, whose kernels shrink the features in each layer


class FilteredNet(nn.Module):
    """(batch, z, y, x) to the same, for edges that are multiples of `stride`.

    It works at a half, a quarter and an eighth of the resolution, and has no normalization layers,
    so a cell of `stride` depends only on the input within `reach`. `kernels` are two fixed filters:
    one evens out the U-Net's input, and the other gives a linear estimate that passes around it.
    That estimate is all that an unfitted network gives, and a fit learns how much of it to keep.
    On the way up, coarse features gate the fine ones: context decides which detail is believed.
    The finest level has all its depth after that gate, where depth gains the most.
    """

    stride = 8
    reach = 56
    kernels: Tensor
    gain: Tensor  # about the deviation of the signal

    def __init__(self, width: int) -> None:
        super().__init__()
        widths = [times * width + -times * width % BLOCK for times in (1, 2, 4)]
        width = widths[0]
        self.floats_per_voxel = 10 + width // 2  # held at once during inference
        self.stem = Convolution(8, width)
        self.encoders = nn.ModuleList(_blocks(one, 1) for one in widths[1:])
        self.downs = nn.ModuleList(CellConvolution(a, b, 2) for a, b in pairwise(widths))
        self.ups = nn.ModuleList(CellConvolution(b, a, 1) for a, b in pairwise(widths))
        self.gates = nn.ModuleList(CellConvolution(b, a, 1) for a, b in pairwise(widths))
        self.decoders = nn.ModuleList([_blocks(width, 2), _blocks(widths[1], 1)])
        for kernel in (one for one in self.parameters() if one.ndim > 1):
            kernel.data *= _INITIAL_GAIN
        self.head = Convolution(width, 8)
        self.head.weight.data *= 0.1
        self.head.bias.data *= 0  # type: ignore[union-attr]
        self.bypass = nn.Parameter(torch.ones(1))
        kernels = functional.pad(torch.ones(2, 1, 1, 1, 1), (FILTER_REACH,) * 6)
        self.register_buffer("kernels", kernels)
        self.register_buffer("gain", torch.ones(()))
        self._gains: dict[bool, tuple[object, Tensor]] = {}
        self.to(memory_format=torch.channels_last_3d)  # type: ignore[call-overload]

    def convolutions(self) -> list[Tensor]:
        """Their kernels and biases."""
        return [parameter for parameter in self.parameters() if parameter is not self.bypass]

    def forward(self, volumes: Tensor, wanted: Sequence[range] | None = None) -> Tensor:
        """The answer holds only within the box `wanted`."""
        _, z, y, x = volumes.shape
        # In a fit the filters wrap around the box, which costs a third of padding it.
        margin = 0 if self.training else 1
        size = [8 * smooth_size(max(length // 8 + margin, 2)) for length in (z, y, x)]
        spectra = torch.fft.rfftn(volumes, size, VOLUME_AXES) * self._gains_at(size)[:, None]
        shown, linear = torch.fft.irfftn(spectra, size, VOLUME_AXES)[..., :z, :y, :x]
        del spectra
        region = Region.on_grid(wanted or [range(z), range(y), range(x)], (z, y, x), self.stride)
        shown = region.cropped(shown, None, _ENCODER_MARGINS[0])
        added = without_nyquist(self._unet(shown, region) * self.gain)
        output = linear * self.bypass
        region.cropped(output, None, _DECODER_MARGINS[0]).add_(added)
        return output

    def _unet(self, volumes: Tensor, region: Region) -> Tensor:
        features, skips = self.stem(folded(volumes)), []
        for level, down in enumerate(self.downs):
            held, needed = _ENCODER_MARGINS[level : level + 2]
            skips.append(region.cropped(features, held, _DECODER_MARGINS[level]))
            features = self.encoders[level](down(region.cropped(features, held, needed)))
        for level in reversed(range(len(skips))):
            needed, held = _DECODER_MARGINS[level : level + 2]
            features = region.cropped(features, held, needed)
            gate = in_each_cell(2 * self.gates[level](features).sigmoid())
            # Interpolating the coarsest features too would pass `reach`.
            enlarged = in_each_cell if level else interpolated
            features = enlarged(self.ups[level](features)).addcmul_(skips.pop(), gate)
            del gate
            features = self.decoders[level](features)
        return unfolded(self.head(features)).float()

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


def _blocks(width: int, count: int) -> nn.Module:
    return nn.Sequential(*(Residual(width, functional.silu) for _ in range(count)))
