"""A residual U-Net in which coarse features gate the fine ones (Oktay et al., MIDL 2018)."""

from collections.abc import Sequence
from itertools import islice, pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from ddw.networks import row_layers
from ddw.networks.blocks import Residual
from ddw.networks.convolutions import CellConvolution, Convolution
from ddw.networks.folding import folded, in_each_cell, interpolated, unfolded
from ddw.networks.streams import Handover, Rows, forked

_INITIAL_GAIN = 1.7  # over torch's, whose kernels shrink the features in each layer


class GatedUNet(nn.Module):
    """(batch, z, y, x) to the same, for edges that are multiples of `stride`.

    Its three levels work at a half, a quarter and an eighth of the resolution. `down_blocks` counts
    the residual blocks of the last two on the way down, and `up_blocks` those of the first two on
    the way up. It has no normalization layers, so an answer depends only on the input nearby.
    """

    stride = 8

    def __init__(
        self, widths: Sequence[int], down_blocks: Sequence[int], up_blocks: Sequence[int]
    ) -> None:
        super().__init__()
        # Held at once by a stream and by its reading and writing, for each voxel of one plane.
        self.floats_per_voxel = 450 + 10 * widths[0]
        self._up_blocks = up_blocks
        self.stem = Convolution(8, widths[0])
        self.encoders = nn.ModuleList(map(_blocks, widths[1:], down_blocks))
        self.downs = nn.ModuleList(CellConvolution(a, b, 2) for a, b in pairwise(widths))
        self.ups = nn.ModuleList(CellConvolution(b, a, 1) for a, b in pairwise(widths))
        self.gates = nn.ModuleList(CellConvolution(b, a, 1) for a, b in pairwise(widths))
        self.decoders = nn.ModuleList(map(_blocks, widths, up_blocks))
        for kernel in (one for one in self.parameters() if one.ndim > 1):
            kernel.data *= _INITIAL_GAIN
        self.head = Convolution(widths[0], 8)
        self.head.weight.data *= 0.1
        self.head.bias.data *= 0  # type: ignore[union-attr]
        self.to(memory_format=torch.channels_last_3d)  # type: ignore[call-overload]

    def convolutions(self) -> list[Tensor]:
        """Their kernels and biases, without those that a fit leaves as they are."""
        return [one for layer in self.children() for one in layer.parameters() if one.requires_grad]

    def forward(self, volumes: Tensor) -> Tensor:
        features, skips = self.stem(folded(volumes)), []
        for down, encoder in zip(self.downs, self.encoders, strict=True):
            skips.append(features)
            features = encoder(down(features))
        for level in reversed(range(len(skips))):
            gate = in_each_cell(2 * self.gates[level](features).sigmoid())
            enlarged = in_each_cell if level else interpolated
            features = enlarged(self.ups[level](features)).addcmul_(skips.pop(), gate)
            del gate
            features = self.decoders[level](features)
        return unfolded(self.head(features)).float()

    def unet_rows(self, planes: Rows, dtype: torch.dtype, first: int, handover: Handover) -> Rows:
        """`forward` on a stream of (z, x) planes, computed in `dtype`, from row `first` on.

        The stem runs twice: its output is too large to queue while the coarse levels catch up.
        On the way up, each level leaves out the rows that are too far before `first` to reach it.
        """
        fine = max(first - 4 * self._up_blocks[0] - 4, 0) // 4 * 4
        middle = max(fine - 8 * self._up_blocks[1], 0) // 8 * 8
        early, late = forked(row_layers.folded_rows(planes, dtype), start=fine // 2)
        rows = row_layers.convolved(early, self.stem, dtype)
        rows, skips = forked(self._descended(rows, 0, dtype), start=middle // 4)
        rows = islice(self._descended(rows, 1, dtype), middle // 8, None)
        rows = row_layers.through_blocks(
            self._gated(rows, skips, 1, dtype), self.decoders[1], dtype
        )
        rows = islice(rows, (fine - middle) // 4, None)
        rows = self._gated(rows, row_layers.convolved(late, self.stem, dtype), 0, dtype)
        rows = row_layers.through_blocks(handover(rows), self.decoders[0], dtype)
        rows = row_layers.unfolded_rows(row_layers.convolved(rows, self.head, dtype, early=True))
        return islice(rows, first - fine, None)

    def _descended(self, rows: Rows, level: int, dtype: torch.dtype) -> Rows:
        rows = row_layers.halved(rows, self.downs[level], dtype)
        return row_layers.through_blocks(rows, self.encoders[level], dtype)

    def _gated(self, rows: Rows, skips: Rows, level: int, dtype: torch.dtype) -> Rows:
        rows, coarse = forked(rows)
        rows = row_layers.enlarged(row_layers.mixed(rows, self.ups[level], dtype), not level)
        gates = (
            one.sigmoid_().mul_(2) for one in row_layers.mixed(coarse, self.gates[level], dtype)
        )
        return map(row_layers.with_gated, rows, skips, (g for gate in gates for g in (gate, gate)))


def _blocks(width: int, count: int) -> nn.Module:
    return nn.Sequential(*(Residual(width, functional.silu) for _ in range(count)))
