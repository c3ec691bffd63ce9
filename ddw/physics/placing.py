"""Bringing values to a device. A plain copy to a GPU would wait until all its work is done."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

HOST = torch.device("cpu")
_PINNED_VALUES = 2**21  # at once; torch rounds pinned blocks up to a power of two, and keeps them


def uploaded(values: Tensor, device: torch.device) -> Tensor:
    """Through pinned memory. If they are on the device already, this is `values` itself."""
    if device.type != "cuda" or values.device != HOST:
        return values.to(device)
    flat = values.reshape(-1)
    placed = torch.empty(len(flat), dtype=values.dtype, device=device)
    for source, target in zip(*(one.split(_PINNED_VALUES) for one in (flat, placed)), strict=True):
        target.copy_(source.pin_memory(), non_blocking=True)
    return placed.view(values.shape)


def constants(values: ArrayLike, device: torch.device | None) -> Tensor:
    """A few numbers as float32. They reach a GPU as the arguments of a kernel, with no copy."""
    numbers = np.array(values, np.float32)
    if device is None or device.type != "cuda":
        return torch.from_numpy(numbers).to(device)
    placed = torch.zeros(numbers.size, device=device)
    torch._foreach_add_(placed.split(1), numbers.ravel().tolist())
    return placed.view(numbers.shape)
