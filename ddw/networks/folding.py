"""Moving between a volume and features at half its resolution, which are stored channels last."""

from torch import Tensor
from torch.nn import functional


def folded(volumes: Tensor) -> Tensor:
    """Each 2³ cell of (batch, z, y, x) becomes eight channels."""
    batch, z, y, x = volumes.shape
    cells = volumes.reshape(batch, z // 2, 2, y // 2, 2, x // 2, 2).permute(0, 1, 3, 5, 2, 4, 6)
    return cells.flatten(4).movedim(-1, 1)


def unfolded(features: Tensor) -> Tensor:
    batch, _, z, y, x = features.shape
    cells = features.movedim(1, -1).unflatten(-1, (2, 2, 2)).permute(0, 1, 4, 2, 5, 3, 6)
    return cells.reshape(batch, 2 * z, 2 * y, 2 * x)


def in_each_cell(coarse: Tensor) -> Tensor:
    return functional.interpolate(coarse, scale_factor=2)


def interpolated(coarse: Tensor) -> Tensor:
    return functional.interpolate(coarse, scale_factor=2, mode="trilinear")
