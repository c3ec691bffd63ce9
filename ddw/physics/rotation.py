"""Rotating cubes about as sharply as cubic splines do, with operations that any device has."""

import math
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional


def random_rotation(rng: np.random.Generator) -> np.ndarray:
    """A rotation matrix, uniformly distributed."""
    q, r = np.linalg.qr(rng.standard_normal((3, 3)))
    orthogonal = q * np.sign(np.diag(r))
    return orthogonal * np.sign(np.linalg.det(orthogonal))


@lru_cache(maxsize=4)
def _upsampler(length: int, device: torch.device) -> Tensor:
    """Cosine-series interpolation to every half voxel, sharpened against linear interpolation."""
    k = torch.arange(length, dtype=torch.float64, device="cpu")
    half_steps = torch.arange(2 * length - 1, dtype=torch.float64, device="cpu") / 2
    analysis = torch.cos(math.pi * k[:, None] * (k + 0.5) / length)
    synthesis = torch.cos(math.pi * k * (half_steps[:, None] + 0.5) / length)
    gain = torch.where(k == 0, 1.0, 2.0).double() / length / torch.sinc(k / (4 * length)) ** 2
    return ((synthesis * gain) @ analysis).float().to(device)


def _upsampled(cube: Tensor) -> Tensor:
    """(channel, n, n, n) at every half voxel. Channels are stored last, to be fetched together."""
    upsampler = _upsampler(cube.shape[-1], cube.device)
    rows = (cube @ upsampler.T).movedim(0, -1).flatten(2)
    fine = upsampler @ (upsampler @ rows).flatten(1)
    return fine.view(*[len(upsampler)] * 3, len(cube)).movedim(-1, 0)


def rotated(cubes: Tensor, rotations: Tensor, size: int, shifts: Tensor | None = None) -> Tensor:
    """out(p) = in(R p + shift) on a size³ grid, with p taken from each cube's centre.

    `cubes` is (batch, channel, n, n, n), `rotations` (batch, 3, 3) and `shifts` (batch, 3), all
    in zyx. Points outside the cube are 0.
    """
    length = cubes.shape[-1]
    steps = torch.arange(size, device=cubes.device) - (size - 1) / 2
    xyz = rotations.flip(1)[:, None, None, None] * (2 / (length - 1))
    grid = steps[:, None, None, None] * xyz[..., 0] + steps[:, None, None] * xyz[..., 1]
    if shifts is not None:
        grid = grid + shifts.flip(1)[:, None, None, None] * (2 / (length - 1))
    grid = grid + steps[:, None] * xyz[..., 2]
    # One cube at a time: its upsampled copy is eight times its size.
    turned = [
        functional.grid_sample(_upsampled(cube)[None], points[None], align_corners=True)
        for cube, points in zip(cubes, grid, strict=True)
    ]
    return torch.cat(turned)


def permuted(cube: Tensor, symmetry: np.ndarray, size: int, shift: np.ndarray) -> Tensor:
    """What `rotated` gives for one (channel, n, n, n) cube and a signed permutation, exactly."""
    corner = np.rint((cube.shape[-1] - size) / 2 + shift).astype(int)
    z, y, x = (slice(start, start + size) for start in corner)
    source_axes = np.abs(symmetry).argmax(axis=0)
    mirrored = [axis + 1 for axis in range(3) if symmetry[source_axes[axis], axis] < 0]
    return cube[:, z, y, x].permute(0, *(source_axes + 1).tolist()).flip(mirrored)
