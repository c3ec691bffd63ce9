"""Filters on a tomogram that is binned into cells."""

from torch import Tensor
from torch.nn import functional


def local_mean(cells: Tensor, reach: int, axes: tuple[int, ...] = (0, 1, 2)) -> Tensor:
    """Over `reach` cells to each side, along each of `axes`."""
    margins = [reach * (axis in axes) for axis in (2, 2, 1, 1, 0, 0)]
    padded = functional.pad(cells[None], margins, mode="replicate")[0]
    for axis in axes:
        padded = padded.unfold(axis, 2 * reach + 1, 1).mean(-1)
    return padded


def quantile(values: Tensor, share: float) -> float:
    return float(values.flatten().kthvalue(max(1, round(share * values.numel()))).values)
