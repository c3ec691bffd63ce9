"""A real cell has no truth, so outer tilts are kept back to test the filled wedge."""

from pathlib import Path

import mrcfile
import numpy as np
import torch
from scipy import ndimage

from benchmarks.scores import SHELLS, Comparison, standardized
from ddw.physics.projection import detector_width, reconstruct


def withhold(series: Path, angles: Path, folder: Path, limit: float, depth: int) -> Path:
    """Make a real cell's folder from an aligned series, withholding the tilts beyond ±limit."""
    with mrcfile.open(series) as file:
        images, voxel_size = torch.tensor(file.data).float(), float(file.voxel_size.x)
    tilts, width = np.loadtxt(angles), images.shape[-1]
    margin = (detector_width(depth, width) - width) // 2
    images = torch.nn.functional.pad(images, (margin, margin), mode="replicate")
    outer = abs(tilts).round() > limit
    kept = np.flatnonzero(~outer)
    folder.mkdir(parents=True, exist_ok=True)
    for name, chosen in {"even": kept[::2], "odd": kept[1::2], "withheld": outer}.items():
        volume = reconstruct(images[chosen], tilts[chosen].tolist(), depth, width)
        mrcfile.write(folder / f"{name}.mrc", volume.contiguous().numpy(), True, voxel_size)
    np.savetxt(folder / "angles.tlt", tilts[kept], "%.2f")
    np.savetxt(folder / "withheld.tlt", tilts[outer], "%.2f")
    return folder


def withheld_scores(
    withheld: np.ndarray, volume: np.ndarray, tilts: np.ndarray, voxel_size: float
) -> dict[str, float]:
    """Mean shell correlations in the Fourier sector that only the withheld tilts measured.

    The first is up to half Nyquist. The second is from 500 to 100 Å, without rows that hold gold.
    """
    # Without a window, the faces of the box would leak measured directions into the sector.
    z, y, x = np.ix_(*((2 * np.hanning(n)).clip(max=1) for n in volume.shape))
    withheld, volume = standardized(withheld), standardized(volume)

    def mean_correlation(window: np.ndarray, edges: np.ndarray) -> float:
        pair = Comparison(withheld * window, volume * window)
        in_sector = (abs(tilts).min() <= abs(pair.tilt)) & (abs(pair.tilt) <= abs(tilts).max())
        bands = np.digitize(pair.radius, edges) * in_sector
        return float(pair.correlations(bands, len(edges))[1:].mean())

    blurred = ndimage.gaussian_filter(withheld, 30 / voxel_size)
    gold = abs(blurred).max(axis=(0, 2)) > 7 * blurred.std()
    clear = ~ndimage.maximum_filter1d(gold, round(90 / voxel_size))
    rows = ndimage.gaussian_filter1d(clear.astype(float), 30 / voxel_size)[:, None]
    shells = np.arange(1, SHELLS // 2 + 1) / (2 * SHELLS)
    coarse = voxel_size * np.linspace(1 / 500, 1 / 100, 7)
    return {
        "fsc_withheld": mean_correlation(z * y * x, shells),
        "withheld_to_100A": mean_correlation(z * y * rows * x, coarse),
    }
