"""The U-Net of DeepDeWedge (Wiedemann and Heckel, Nature Communications 2024).

The attributes' names and order are those of its checkpoints, and must stay so.
"""

import torch
from torch import Tensor, nn

_SLOPE = 0.05


class _InstanceNorm(nn.Module):
    """As a group norm, which also accepts the single voxel that a deep, small U-Net ends in."""

    def forward(self, features: Tensor) -> Tensor:
        # CUDA's autocast would make this float32, and 16 bits would then need more memory than 32.
        with torch.autocast(features.device.type, enabled=False):
            return torch.group_norm(features, features.shape[1])


class _Layers(nn.Module):
    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.layers = nn.Sequential(*layers)

    def forward(self, features: Tensor) -> Tensor:
        return self.layers(features)


def _block(inputs: int, outputs: int, drop_prob: float) -> _Layers:
    layers: list[nn.Module] = []
    for channels in (inputs, outputs, outputs):
        layers += [nn.Conv3d(channels, outputs, 3, padding=1), _InstanceNorm()]
        layers += [nn.Dropout3d(drop_prob), nn.LeakyReLU(_SLOPE, inplace=True)]
    return _Layers(*layers)


class _Upsampler(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.tconv = nn.ConvTranspose3d(inputs, outputs, 3, stride=2, padding=1, output_padding=1)

    def forward(self, features: Tensor, skip: Tensor) -> Tensor:
        joined = torch.cat([self.tconv(features), skip.to(features.dtype)], dim=1)
        return nn.functional.leaky_relu_(joined, _SLOPE)


class UNet3D(nn.Module):
    """(batch, z, y, x) to the same. Its output depends on the statistics of the whole cube."""

    def __init__(
        self, chans: int, num_downsample_layers: int, drop_prob: float, residual: bool
    ) -> None:
        super().__init__()
        widths = [chans * 2**level for level in range(num_downsample_layers)]
        deepest, rising = widths[-1], widths[::-1]
        self.residual = residual
        self.stride = 2**num_downsample_layers
        self.floats_per_voxel = 8 * chans  # held at once during inference
        self.down_blocks = nn.ModuleList(
            _block(inputs, width, drop_prob)
            for inputs, width in zip([1, *widths], widths, strict=False)
        )
        self.down_samplers = nn.ModuleList(
            _Layers(nn.Conv3d(width, width, 3, stride=2, padding=1), nn.LeakyReLU(_SLOPE))
            for width in widths
        )
        self.bottleneck = nn.Sequential(
            nn.Conv3d(deepest, 2 * deepest, 3, padding=1),
            nn.LeakyReLU(_SLOPE),
            nn.Conv3d(2 * deepest, deepest, 3, padding=1),
        )
        self.up_blocks = nn.ModuleList(_block(2 * width, width, drop_prob) for width in rising)
        self.upsamplers = nn.ModuleList(map(_Upsampler, [deepest, *rising], rising))
        self.final_conv = nn.Conv3d(chans, 1, 1)

    def forward(self, volumes: Tensor) -> Tensor:
        features, skips = volumes[:, None], []
        for block, sampler in zip(self.down_blocks, self.down_samplers, strict=True):
            skips.append(block(features))
            features = sampler(skips[-1])
        features = self.bottleneck(features)
        for sampler, block in zip(self.upsamplers, self.up_blocks, strict=True):
            features = block(sampler(features, skips.pop()))
        output = self.final_conv(features)[:, 0].float()
        return output + volumes if self.residual else output
