"""Weights that are shared between mirror images (Cohen and Welling, 2016).

Channels come in blocks of eight, like the voxels of a folded 2³ cell, and a mirror swaps them as it
swaps those voxels. A network whose weights that swap leaves unchanged answers a mirrored volume
with the mirrored answer. It learns from each example as from all its mirror images.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from ddw.physics.wedge import Mirror

BLOCK = 8  # channels


class SharedWeights:
    """Of convolutions, under the `mirrors` and all their combinations."""

    def __init__(self, parameters: Iterable[Tensor], mirrors: Sequence[Mirror]) -> None:
        self._parameters = list(parameters)
        sizes = [parameter.numel() for parameter in self._parameters]
        self._flat = self._parameters[0].new_empty(sum(sizes))
        self._views = self._shaped(self._flat)
        places = torch.arange(sum(sizes), dtype=torch.int32)
        leaders = places.clone()
        for part in self._shaped(leaders):
            for mirror in mirrors:
                part.copy_(part.minimum(_mirrored(part, mirror)))
        members = places[leaders.argsort(stable=True)].view(-1, 2 ** len(mirrors))
        families = (leaders == places).cumsum(0, dtype=torch.int32)[leaders] - 1
        self._members, self._families = (
            one.to(self._flat.device) for one in (members.T.contiguous(), families)
        )

    @torch.no_grad()
    def share_values(self) -> None:
        """Each weight takes the value of its first mirror image."""
        self._share(self._parameters, self._members[:1])

    @torch.no_grad()
    def share_gradients(self) -> None:
        """Each gradient becomes the mean over its mirror images, so equal weights stay equal."""
        self._share([parameter.grad for parameter in self._parameters], self._members)  # type: ignore[misc]

    def _share(self, tensors: list[Tensor], members: Tensor) -> None:
        """Through one flat copy, which takes a GPU five calls."""
        torch._foreach_copy_(self._views, tensors)
        means = self._flat.index_select(0, members.view(-1)).view(members.shape).mean(0)
        torch.index_select(means, 0, self._families, out=self._flat)
        torch._foreach_copy_(tensors, self._views)

    def _shaped(self, flat: Tensor) -> list[Tensor]:
        """Views that lie in memory as the parameters do."""
        parts = flat.split([parameter.numel() for parameter in self._parameters])
        return [
            part.as_strided(parameter.shape, parameter.stride())
            for part, parameter in zip(parts, self._parameters, strict=True)
        ]


def _mirrored(values: Tensor, mirror: Mirror) -> Tensor:
    """A bias, or a kernel whose first two axes are channels. A lone channel is its own image."""
    swap = sum(4 >> axis for axis in mirror)
    for axis, count in enumerate(values.shape[:2]):
        values = values.index_select(axis, (torch.arange(count) ^ swap) % count)
    return values.flip([2 + axis for axis in mirror]) if values.ndim > 1 else values
