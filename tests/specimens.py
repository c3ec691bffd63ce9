"""Halves of a known specimen, split by frame or by tilt, at any noise."""

import mrcfile
import numpy as np
import torch

from ddw.physics.projection import detector_width, project, reconstruct

TILTS = list(range(-60, 61, 3))
SHAPE = 48, 48, 96


def balls_and_bilayer():
    """Dark balls, and a flat bilayer along the beam."""
    grid = torch.stack(torch.meshgrid(*map(torch.arange, SHAPE), indexing="ij"), -1).float()
    centres = torch.tensor(np.random.default_rng(0).uniform((10, 0, 0), (38, 48, 60), (16, 3)))
    balls = (4.5 - torch.cdist(grid, centres.float()).amin(-1)).clamp(0, 1)
    leaflets = torch.exp(-(((grid[..., 2] - 75).abs() - 2) ** 2)) * (grid[..., 0] - 24).abs().lt(18)
    return -(balls + leaflets)


def halves_of(truth, noise, seed=0):
    """By the projector of `ddw simulate`, which the model was not trained with."""
    generator = torch.Generator().manual_seed(seed)
    images = project(truth, TILTS, detector_width(*SHAPE[::2]))
    noisy = (images + noise * torch.randn(images.shape, generator=generator) for _ in range(2))
    return [reconstruct(one, TILTS, *SHAPE[::2]).numpy() for one in noisy]


def recorded(truth, noise, by_tilt, seed=0):
    """(2, z, y, x). `noise` is in deviations of the images."""
    truth, generator = torch.as_tensor(truth), torch.Generator().manual_seed(seed)
    depth, _, width = truth.shape
    images = project(truth - truth.mean(), TILTS, detector_width(depth, width))
    halves = []
    for half in (0, 1):
        own = slice(half, None, 2) if by_tilt else slice(None)
        added = noise * images.std() * torch.randn(images[own].shape, generator=generator)
        halves.append(reconstruct(images[own] + added, TILTS[own], depth, width))
    return torch.stack(halves)


def written(folder, halves, voxel_size=12.5):
    """The paths of even.mrc and odd.mrc."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = folder / "even.mrc", folder / "odd.mrc"
    for path, half in zip(paths, halves, strict=True):
        mrcfile.write(path, np.ascontiguousarray(half, "f4"), True, voxel_size)
    return paths
