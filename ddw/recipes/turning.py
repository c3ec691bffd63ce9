"""Random boxes from a subtomogram: upright, or rotated."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ddw.physics.placing import constants
from ddw.physics.rotation import permuted, random_rotation, rotated
from ddw.physics.wedge import Wedge
from ddw.subtomos.dataset import Subtomo

_TIPPING = ((1, 0, 2), (1, 2, 0), (2, 0, 1), (2, 1, 0))  # orders of z, y and x


def upright(volumes: Tensor, box: int, wedge: Wedge, rng: np.random.Generator) -> Tensor:
    """A box from anywhere in (n, z, y, x), mirrored in a way that keeps the wedge."""
    corner = rng.integers(0, volumes.shape[-1] - box + 1, 3).tolist()
    z, y, x = (slice(start, start + box) for start in corner)
    drawn = [mirror for mirror in wedge.mirrors if rng.random() < 0.5]
    return volumes[:, z, y, x].flip([axis + 1 for mirror in drawn for axis in mirror])


def randomly_rotated(
    subtomo: Subtomo,
    box: int,
    exact_share: float,
    rng: np.random.Generator,
    as_noise: Callable[[Tensor], Tensor],
) -> tuple[Tensor, np.ndarray]:
    """The filled mean and ± the half difference, turned and cut from anywhere, and the matrix.

    `exact_share` of the turns are symmetries of the cube, which need no interpolation. Those
    all move the beam's axis; the others would hide little that was measured.
    """
    mean = subtomo.halves.mean(0)
    difference = as_noise(subtomo.halves[0] - mean) * rng.choice([-1, 1])
    both, edge = (
        torch.stack([mean if subtomo.filled is None else subtomo.filled, difference]),
        len(mean),
    )
    if rng.random() < exact_share:
        order = rng.choice(_TIPPING)
        symmetry = np.eye(3)[order] * rng.choice([-1, 1], 3)
        shift = rng.integers(0, edge - box + 1, 3) - (edge - box) / 2
        return permuted(both, symmetry, box, shift), symmetry
    matrix = random_rotation(rng) * rng.choice([-1, 1])
    room = np.maximum(edge - 1 - 0.85 * np.abs(matrix).sum(axis=1) * (box - 1), 0) / 2
    shifts = constants(room * rng.uniform(-1, 1, (1, 3)), both.device)
    return rotated(both[None], constants(matrix[None], both.device), box, shifts)[0], matrix
