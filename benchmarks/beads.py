"""How true a result is near gold beads that move between tilts. The folder needs a truth.mrc."""

from pathlib import Path

import numpy as np
import torch
import typer
from scipy.ndimage import gaussian_filter, gaussian_filter1d

import ddw
from benchmarks.samples import Sample
from ddw.physics.projection import detector_width, reconstruct

_PLACES = (0.3, 0.2, 0.25), (0.5, 0.4, 0.75), (0.7, 0.6, 0.45), (0.45, 0.8, 0.6)  # z, y, x
_DENSITY = -5.0  # in deviations of a half, as in the real cell
_NEAR = 45  # voxels


def gold(
    shape: tuple[int, ...], centres: np.ndarray, radius: float, tilts: np.ndarray, moves: float
) -> np.ndarray:
    """Reconstructed balls of density 1. `moves` is the deviation of their places, in pixels."""
    depth, height, width = shape
    rng, angles, columns = np.random.default_rng(0), np.radians(tilts), detector_width(depth, width)
    rows, across = np.mgrid[:height, :columns][..., None]
    images = np.zeros((height, columns, len(tilts)))
    for z, y, x in centres:
        track = (x - (width - 1) / 2) * np.cos(angles) + (z - (depth - 1) / 2) * np.sin(angles)
        shifts = gaussian_filter1d(rng.normal(size=(2, len(tilts))), 1.5)
        shifts *= moves / shifts.std()
        away = np.hypot(across - (columns - 1) / 2 - track - shifts[0], rows - y - shifts[1])
        images += 2 * np.sqrt(np.maximum(radius**2 - away**2, 0))
    blurred = torch.from_numpy(gaussian_filter(images, (0.7, 0.7, 0))).float().movedim(2, 0)
    return reconstruct(blurred, tilts.tolist(), depth, width).numpy()


def main(folder: Path, radius: float = 4.5) -> None:
    """`cc` of --no-fit in the beads' rows, from just outside a bead to 45 voxels from it."""
    sample, tilts = Sample(folder), np.loadtxt(folder / "angles.tlt")
    even, odd, truth = map(sample.read, ("even", "odd", "truth"))
    centres = np.multiply(_PLACES, sample.shape)
    voxels = np.moveaxis(np.indices(sample.shape), 0, 3)
    away = np.min([np.linalg.norm(voxels - centre, axis=3) for centre in centres], axis=0)
    in_rows = (abs(np.arange(sample.shape[1])[:, None] - centres[:, 1]) < 5).any(1, keepdims=True)
    near = (away > radius + 5) & (away < _NEAR) & in_rows
    added = {"no gold": np.float32(0)}
    for moves in range(3):
        beads = gold(sample.shape, centres, radius, tilts, moves)
        added[f"beads that move by {moves} pixel(s)"] = _DENSITY * even.std() * beads
    for name, beads in added.items():
        options = {"voxel_size_angstrom": sample.voxel_size, "tilt_range": sample.tilts}
        result = ddw.restore((even + beads, odd + beads), **options)
        print(f"{name}: {np.corrcoef(result[near], truth[near])[0, 1]:.3f}", flush=True)


if __name__ == "__main__":
    typer.run(main)
