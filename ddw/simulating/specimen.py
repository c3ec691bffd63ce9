"""A made-up specimen: a slab of vesicles, filaments and many copies of a few particles."""

from collections.abc import Sequence

import numpy as np

from ddw.physics.rotation import random_rotation

_MEMBRANE_WIDTH = 0.9  # voxels


def specimen(shape: Sequence[int], rng: np.random.Generator) -> np.ndarray:
    """Bright density on a background of 0, as crowded at any size."""
    volume, size = np.zeros(shape, np.float32), np.array(shape)
    megavoxels = volume.size / 1e6
    for _ in range(max(1, round(6 * megavoxels))):
        radius = rng.uniform(0.4, 1) * min(20, min(shape) / 2 - 3)
        view, offsets = _around(volume, rng.uniform(radius + 2, size - radius - 2), radius + 4)
        np.maximum(view, _wall(np.linalg.norm(offsets, axis=-1), radius), out=view)
    for _ in range(max(1, round(4 * megavoxels))):
        view, offsets = _around(volume, rng.uniform(0.2, 0.8, 3) * size, 60)
        direction = rng.normal(size=3) * (0.3, 1, 1)
        along = offsets @ (direction / np.linalg.norm(direction))
        across = np.sqrt(np.maximum((offsets**2).sum(-1) - along**2, 0))
        np.maximum(view, 0.8 * _wall(across, 3.5) * (np.abs(along) < 56), out=view)
    kinds = rng.uniform(-3.2, 3.2, (3, 12, 3))
    for _ in range(round(500 * megavoxels)):
        view, offsets = _around(volume, rng.uniform(6, size - 7), 8)
        if view[np.linalg.norm(offsets, axis=-1) < 6].max() < 0.2:
            for blob in kinds[rng.integers(3)] @ random_rotation(rng):
                view += 0.65 * np.exp(-((offsets - blob) ** 2).sum(-1) / 2.6)
    return volume


def _around(volume: np.ndarray, centre: np.ndarray, reach: float) -> tuple[np.ndarray, np.ndarray]:
    """A view of the voxels near a point, and each one's offset from it."""
    box = tuple(
        slice(max(int(middle - reach), 0), min(int(middle + reach) + 1, length))
        for middle, length in zip(centre, volume.shape, strict=True)
    )
    return volume[box], np.moveaxis(np.mgrid[box], 0, -1) - centre


def _wall(distance: np.ndarray, radius: float) -> np.ndarray:
    return np.exp(-0.5 * ((distance - radius) / _MEMBRANE_WIDTH) ** 2)
