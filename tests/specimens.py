"""Halves of a known specimen, split by frame or by tilt, at any noise."""

import mrcfile
import numpy as np
import torch

from ddw.physics.projection import detector_width, project, reconstruct

TILTS = list(range(-60, 61, 3))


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
