"""The confidence map against the truth, on finished projects of simulated tomograms.

Each folder holds even.mrc, odd.mrc, truth.mrc, and a `project` that was fitted on them.
"""

from pathlib import Path
from unittest import mock

import mrcfile
import numpy as np
import typer
from scipy import ndimage, optimize

import ddw
from ddw.inference import confidence

app = typer.Typer()

_EVERY_FOURTH = (slice(None, None, 4),) * 3


def _restored(folder: Path) -> tuple[np.ndarray, np.ndarray]:
    """The result about its mean, and its confidence."""
    result, own = ddw.refine_tomogram(
        tomo0_files=folder / "even.mrc",
        tomo1_files=folder / "odd.mrc",
        model_checkpoint_file=folder / "project",
        confidence_map=True,
        return_tomos=True,
        verbose=False,
    )
    return (result - result.mean()).numpy(), own.numpy()


def _squared_error(folder: Path, result: np.ndarray) -> np.ndarray:
    """In units of the result's variance. The truth is scaled so that the result is unbiased."""
    truth = mrcfile.read(folder / "truth.mrc").astype(float)
    truth -= truth.mean()
    return (truth * result.var() / (truth * result).mean() - result) ** 2 / result.var()


@app.command()
def calibrate(folders: list[Path]) -> None:
    """Fit the `WEIGHTS` of ddw/inference/confidence.py."""
    powers, errors = [], []
    for folder in folders:
        own = []
        for weights in np.eye(3).tolist():
            with mock.patch.object(confidence, "WEIGHTS", weights):
                result, alone = _restored(folder)
            own.append(1 / alone[_EVERY_FOURTH].ravel() - 1)
        error = ndimage.gaussian_filter(_squared_error(folder, result), 2)[_EVERY_FOURTH].ravel()
        powers.append(np.stack(own, 1) / error.mean())
        errors.append(error / error.mean())
    stacked = np.concatenate(powers)
    evened = 1 / np.sqrt(stacked @ confidence.WEIGHTS + 0.1)  # large errors also scatter more
    print(optimize.nnls(stacked * evened[:, None], np.concatenate(errors) * evened)[0].round(2))


@app.command()
def check(folders: list[Path]) -> None:
    """The true error in each fifth of the map, from the lowest confidence to the highest."""
    for folder in folders:
        result, own = _restored(folder)
        error, detail = _squared_error(folder, result), result - ndimage.gaussian_filter(result, 5)
        maps = {"confidence": own} | {
            f"local contrast over {sigma} voxels": -ndimage.gaussian_filter(detail**2, sigma)
            for sigma in (1, 1.5, 2, 3, 5, 8)
        }
        for name, values in maps.items():
            fifths = np.array_split(error.ravel()[values.argsort(axis=None)], 5)
            errors = np.sqrt([fifth.mean() for fifth in fifths])
            print(f"{folder.name}, {name}: {errors.round(2)}, ratio {errors[0] / errors[-1]:.2f}")


if __name__ == "__main__":
    app()
