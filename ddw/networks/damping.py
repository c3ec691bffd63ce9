"""Flattening an answer where it is no stronger than what the network makes of noise alone.

The network sees too little to tell empty ice from faint texture, and draws a weak mottle in both.
Over a wider window, the answer's share of the input's power tells them apart.
"""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from ddw.networks.streams import Rows, neighbourhoods

_CELL, _REACH_IN_CELLS = 8, 4
PLANE_REACH = _CELL * (_REACH_IN_CELLS + 1)
ROW_REACH = 16  # no more than the filter after the network, so a stream needs no further rows
_NOISE_SHARE = 0.12**2  # at which the detail is halved: a little above what pure noise gives
_STEEPNESS = 6


def moments(planes: Tensor) -> Tensor:
    """(2, ..., cells, cells): the mean and the power in each cell of (..., z, x)."""
    flat = planes.reshape(-1, *planes.shape[-2:])
    cells = torch.stack([functional.avg_pool2d(one, _CELL) for one in (flat, flat.square())])
    return cells.view(2, *planes.shape[:-2], *cells.shape[2:])


@dataclass(frozen=True)
class Damping:
    """For results that are filtered answers."""

    level_gain: Tensor  # what that filter multiplies a constant by

    def applied(self, results: Tensor, answers: Tensor, inputs: Tensor) -> Tensor:
        """All are (batch, z, y, x), and the inputs are whitened."""
        terms = _terms(*(moments(one.transpose(1, 2)) for one in (answers, inputs)))
        damped = self._damped(results.transpose(1, 2), _smoothed(terms, 2, ROW_REACH))
        return damped.transpose(1, 2)

    def streamed(self, results: Rows, answers: Rows, inputs: Rows, first: int) -> Rows:
        """The last two are the `moments` of planes, and begin `first` rows before the results."""
        for row, near in enumerate(neighbourhoods(map(_terms, answers, inputs), ROW_REACH)):
            if row >= first:
                terms = _weighted(torch.stack([*near], -1))
                yield self._damped(next(results), terms[:, None, None])[0, 0]

    def _damped(self, planes: Tensor, terms: Tensor) -> Tensor:
        """Blank voxels add to neither power, so they damp nothing beside them."""
        for axis in (3, 4):
            terms = _smoothed(terms, axis, _REACH_IN_CELLS)
        level, power, input_power, weight = terms
        share = power.clamp(min=1e-20) / input_power.clamp(min=1e-20)
        kept = (share / _NOISE_SHARE).log_().mul_(_STEEPNESS).sigmoid_()
        level, kept = (
            functional.interpolate(one, scale_factor=_CELL, mode="bilinear")
            for one in (level * self.level_gain / weight, kept)
        )
        return level.lerp_(planes, kept)


def _terms(answers: Tensor, inputs: Tensor) -> Tensor:
    return torch.stack([*answers, inputs[1], torch.ones_like(inputs[1])])


def _smoothed(values: Tensor, axis: int, reach: int) -> Tensor:
    padded = functional.pad(values.movedim(axis, -1), (reach, reach))
    return _weighted(padded.unfold(-1, 2 * reach + 1, 1)).movedim(-1, axis)


def _weighted(windows: Tensor) -> Tensor:
    """The sum along the last axis, under half a cosine."""
    return (windows * _half_cosine(windows.shape[-1], windows.device)).sum(-1)


@cache
def _half_cosine(count: int, device: torch.device) -> Tensor:
    return torch.linspace(0, torch.pi, count + 2, device=device)[1:-1].sin()
