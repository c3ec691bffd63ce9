"""Moving between a volume and features at half its resolution, which are stored channels last."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def folded(volumes: Tensor) -> Tensor:
    """Each 2³ cell of (batch, z, y, x) becomes eight channels."""
    batch, z, y, x = volumes.shape
    cells = volumes.reshape(batch, z // 2, 2, y // 2, 2, x // 2, 2)
    return _permuted_pairs(cells, (0, 1, 3, 5, 2, 4)).flatten(4).movedim(-1, 1)


def unfolded(features: Tensor) -> Tensor:
    batch, _, z, y, x = features.shape
    cells = features.movedim(1, -1).unflatten(-1, (2, 2, 2))
    return _permuted_pairs(cells, (0, 1, 4, 2, 5, 3)).reshape(batch, 2 * z, 2 * y, 2 * x)


def in_each_cell(coarse: Tensor) -> Tensor:
    return _doubled(coarse, "nearest")


def interpolated(coarse: Tensor) -> Tensor:
    """In a fit on the CPU, a matrix for each axis is several times faster than torch's own way."""
    if not (coarse.is_cpu and coarse.requires_grad):
        return _doubled(coarse, "trilinear")
    values = coarse.movedim(1, -1)
    for axis in (3, 2, 1):
        before, length, after = values.shape[:axis], values.shape[axis], values.shape[axis + 1 :]
        matrix = functional.interpolate(torch.eye(length)[None], scale_factor=2, mode="linear").mT
        rows = values.reshape(-1, length, after.numel())
        values = (matrix.to(rows.dtype) @ rows).view(*before, -1, *after)
    return values.movedim(-1, 1)


def _doubled(coarse: Tensor, mode: str) -> Tensor:
    """CUDA's autocast would do this in float32, at twice the memory."""
    with torch.autocast(coarse.device.type, enabled=False):
        return functional.interpolate(coarse, scale_factor=2, mode=mode)


def _permuted_pairs(pairs: Tensor, order: tuple[int, ...]) -> Tensor:
    """The last axis, of two values, stays last."""
    if pairs.is_cpu and pairs.element_size() <= 4:
        return _PairsAsIntegers.apply(pairs, order)
    return pairs.permute(*order, -1)


class _PairsAsIntegers(torch.autograd.Function):
    """The CPU copies pairs ten times faster if it takes each for one number."""

    @staticmethod
    def forward(context: Any, pairs: Tensor, order: tuple[int, ...]) -> Tensor:
        context.back = tuple(map(order.index, range(len(order))))
        own = pairs.clone(memory_format=torch.contiguous_format)  # so that each pair is aligned
        whole = own.view(torch.int64 if own.element_size() == 4 else torch.int32)[..., 0]
        return whole.permute(order).flatten().view(own.dtype).view(pairs.permute(*order, -1).shape)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return _PairsAsIntegers.apply(gradients[0], context.back), None
