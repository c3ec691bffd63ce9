"""The confidence map against the truth, on simulated tomograms.

Each folder holds even.mrc, odd.mrc and truth.mrc. The model is that of the fitted `project` in it,
or else the general model.
"""

from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import mrcfile
import numpy as np
import typer
from scipy import ndimage, optimize, special, stats

import ddw
from ddw.inference import confidence
from ddw.models.general import SHIPPED_WEIGHTS

app = typer.Typer()

_WINDOW, _BACKGROUND = 2, 5  # Gaussians, in voxels
_CONTRAST_WINDOWS = (1, 1.5, 2, 3, 5, 8)
_PROBE = 0.25  # a weight that takes no value of the map near 0 or 1


@dataclass(frozen=True)
class Features:
    """The peaks of a result's density that stand one deviation above their background."""

    detail: np.ndarray  # the result without its background
    places: np.ndarray
    is_real: dict[str, np.ndarray]  # by two tests

    @classmethod
    def of(cls, result: np.ndarray, truth: np.ndarray) -> "Features":
        sign = np.sign(stats.skew(truth, axis=None))
        shown, true = (
            sign * (one - ndimage.gaussian_filter(one, _BACKGROUND)) for one in (result, truth)
        )
        places = (ndimage.maximum_filter(shown, 5) == shown) & (shown > shown.std())
        shared, own, its = (
            ndimage.gaussian_filter(product, _WINDOW)[places]
            for product in (shown * true, shown**2, true**2)
        )
        true *= shown.var() / (shown * true).mean()
        tests = {
            "shape": shared > 0.5 * np.sqrt(own * its),
            "height": true[places] > 0.5 * shown[places],
        }
        return cls(shown, places, tests)

    def ranking(self, values: np.ndarray, test: str) -> float:
        """The chance that a real feature has a higher value than a false one."""
        values, is_real = values[self.places], self.is_real[test]
        real, false = values[is_real], values[~is_real]
        return float(stats.mannwhitneyu(real, false).statistic / len(real) / len(false))


def _restored(folder: Path) -> tuple[Features, np.ndarray]:
    project = folder / "project"
    result, own = ddw.refine_tomogram(
        tomo0_files=folder / "even.mrc",
        tomo1_files=folder / "odd.mrc",
        model_checkpoint_file=project if project.exists() else SHIPPED_WEIGHTS,
        confidence_map=True,
        return_tomos=True,
        verbose=False,
    )
    return Features.of(result.numpy(), mrcfile.read(folder / "truth.mrc")), own.numpy()


@app.command()
def calibrate(folders: list[Path]) -> None:
    """Fit the `WEIGHTS` of ddw/inference/confidence.py."""
    terms, labels = [], []
    for folder in folders:
        logs = []
        for weights in _PROBE * np.eye(len(confidence.WEIGHTS))[:-1]:
            with mock.patch.object(confidence, "WEIGHTS", weights):
                features, alone = _restored(folder)
            logs.append(special.logit(alone[features.places]) / _PROBE)
        terms.append(np.stack([*logs, np.ones(len(logs[0]))], 1))
        labels.append(np.mean([*features.is_real.values()], 0))
    x, y = np.concatenate(terms), np.concatenate(labels)
    best = optimize.minimize(lambda w: (np.logaddexp(0, x @ w) - y * (x @ w)).mean(), np.zeros(4))
    print(best.x.round(2))


@app.command()
def check(folders: list[Path]) -> None:
    """How well the map ranks features, and the share of real ones in each fifth of its range."""
    for folder in folders:
        features, own = _restored(folder)
        contrasts = [ndimage.gaussian_filter(features.detail**2, s) for s in _CONTRAST_WINDOWS]
        for test, is_real in features.is_real.items():
            best = max(features.ranking(contrast, test) for contrast in contrasts)
            shares = stats.binned_statistic(own[features.places], is_real, "mean", 5, (0, 1))[0]
            print(
                f"{folder.name}, by {test}: the map {features.ranking(own, test):.3f}, "
                f"the best local contrast {best:.3f}; real: {shares.round(2)}"
            )


if __name__ == "__main__":
    app()
