import numpy as np
import pytest
import torch
from scipy import ndimage

from ddw.physics.rotation import permuted, random_rotation, rotated


def waves(points, frequency, seed):
    directions = np.random.default_rng(seed).normal(size=(20, 3))
    directions *= frequency / np.linalg.norm(directions, axis=1, keepdims=True)
    return np.cos(2 * np.pi * points @ directions.T + np.arange(20)).sum(-1)


def grid(size):
    return np.moveaxis(np.indices((size,) * 3), 0, -1) - (size - 1) / 2


@pytest.mark.parametrize("frequency", [0.1, 0.25, 0.4])
def test_rotation_is_about_as_exact_as_cubic_splines(frequency):
    matrix = random_rotation(np.random.default_rng(3))
    cube, points = waves(grid(32), frequency, 0), grid(14) @ matrix.T
    truth = waves(points, frequency, 0)
    ours = rotated(torch.tensor(cube).float()[None, None], torch.tensor(matrix).float()[None], 14)
    splines, linear = (
        ndimage.map_coordinates(cube, np.moveaxis(points + 15.5, -1, 0), order=n) for n in (3, 1)
    )
    error = (ours[0, 0].numpy() - truth).std()
    assert error < (splines - truth).std() + 0.02 * truth.std()
    assert error < (linear - truth).std() / 4


def test_a_symmetry_with_a_shift_is_what_the_general_rotation_gives():
    cube = torch.tensor(waves(grid(20), 0.1, 1)).float()[None]
    symmetry, shift = np.array([[0, -1.0, 0], [0, 0, 1], [1, 0, 0]]), np.array([2.0, -1, 0])
    general = rotated(
        cube[None], torch.tensor(symmetry[None]).float(), 8, torch.tensor(shift[None]).float()
    )
    assert torch.allclose(general[0], permuted(cube, symmetry, 8, shift), atol=0.1)


def test_random_rotations_are_proper_and_uniform():
    rng = np.random.default_rng(0)
    matrices = np.stack([random_rotation(rng) for _ in range(3000)])
    assert np.allclose(np.linalg.det(matrices), 1)
    assert np.allclose(matrices.mean(0), 0, atol=0.04)
    assert np.allclose((matrices**2).mean(0), 1 / 3, atol=0.02)
