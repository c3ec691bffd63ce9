"""Filters on a tomogram that is binned into cells."""

from torch import Tensor
from torch.nn import functional


def local_mean(cells: Tensor, reach: int) -> Tensor:
    """Over the cube that extends `reach` cells to each side."""
    padded = functional.pad(cells[None], (reach,) * 6, mode="replicate")[0]
    for axis in range(3):
        padded = padded.unfold(axis, 2 * reach + 1, 1).mean(-1)
    return padded


def quantile(values: Tensor, share: float) -> float:
    return float(values.flatten().kthvalue(max(1, round(share * values.numel()))).values)
