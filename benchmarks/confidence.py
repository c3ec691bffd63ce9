"""The confidence map against the truth, on simulated tomograms.

Each folder holds even.mrc, odd.mrc and truth.mrc, at about 10 Å.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import mrcfile
import numpy as np
import torch
import typer
from safetensors.torch import save_file
from scipy import ndimage, stats
from torch import Tensor
from torch.nn import functional

import ddw
from ddw.checkpoints.checkpoint import read_checkpoint
from ddw.inference.judge import JUDGE_WEIGHTS, Judge, judge_network
from ddw.models.general import SHIPPED_WEIGHTS
from ddw.physics.fourier import filtered, radii
from ddw.pretraining.examples import SEAM, Simulation
from ddw.pretraining.specimen import log_uniform

app = typer.Typer()

_WINDOW, _BACKGROUND = 2, 5  # Gaussians, in voxels
_CONTRAST_WINDOWS = (1, 1.5, 2, 3, 5, 8)
_OTHER_VOXELS = 1 / 4000  # that are trained on beside the features, so that the whole map is right
_TESTS = 0.35, 0.65  # the weights of shape and height, at which both gain alike over local contrast
_MOST_PLACES = 3000  # of a simulation: noise has many peaks
_STEPS, _BATCH = 8000, 1024

Case = tuple[np.ndarray, np.ndarray, np.ndarray]  # an input, its result and the truth


@dataclass(frozen=True)
class Features:
    """The peaks of a result's density that stand one deviation above their background."""

    detail: np.ndarray  # the result without its background
    places: np.ndarray
    is_real: dict[str, np.ndarray]  # by two tests, for every voxel

    @classmethod
    def of(cls, result: np.ndarray, truth: np.ndarray) -> "Features":
        sign = np.sign(stats.skew(truth, axis=None))
        shown, true = (
            sign * (one - ndimage.gaussian_filter(one, _BACKGROUND)) for one in (result, truth)
        )
        places = (ndimage.maximum_filter(shown, 5) == shown) & (shown > shown.std())
        shared, own, its = (
            ndimage.gaussian_filter(product, _WINDOW)
            for product in (shown * true, shown**2, true**2)
        )
        true *= shown.var() / (shown * true).mean()
        tests = {"shape": shared > 0.5 * np.sqrt(own * its), "height": true > 0.5 * shown}
        return cls(shown, places, tests)

    def ranking(self, values: np.ndarray, test: str) -> float:
        """The chance that a real feature has a higher value than a false one."""
        values, is_real = values[self.places], self.is_real[test][self.places]
        real, false = values[is_real], values[~is_real]
        return float(stats.mannwhitneyu(real, false).statistic / len(real) / len(false))


@app.command()
def check(folders: list[Path]) -> None:
    """How well the map ranks features, and the share of real ones in each fifth of its range.

    The model is that of the fitted `project` in a folder, or else the general model.
    """
    for folder in folders:
        project = folder / "project"
        result, own = ddw.refine_tomogram(
            tomo0_files=folder / "even.mrc",
            tomo1_files=folder / "odd.mrc",
            model_checkpoint_file=project if project.exists() else SHIPPED_WEIGHTS,
            confidence_map=True,
            return_tomos=True,
            verbose=False,
        )
        features, own = Features.of(result.numpy(), mrcfile.read(folder / "truth.mrc")), own.numpy()
        contrasts = [ndimage.gaussian_filter(features.detail**2, s) for s in _CONTRAST_WINDOWS]
        for test, is_real in features.is_real.items():
            best = max(features.ranking(contrast, test) for contrast in contrasts)
            values = (one[features.places] for one in (own, is_real))
            shares = stats.binned_statistic(*values, "mean", 5, (0, 1))[0]
            print(
                f"{folder.name}, by {test}: the map {features.ranking(own, test):.3f}, "
                f"the best local contrast {best:.3f}; real: {shares.round(2)}"
            )


@app.command()
def train(folders: list[Path], simulations: int = 60, output: Path = JUDGE_WEIGHTS) -> None:
    """Train the judge: half on these folders, and half on the simulations of `ddw pretrain`."""
    rng = np.random.default_rng(0)
    sources = (map(_restored, folders), None), (_simulated(simulations, rng), _MOST_PLACES)
    tables = [torch.cat([_examples(case, rng, most) for case in cases]) for cases, most in sources]
    save_file(_trained(tables).state_dict(), output)


def _restored(folder: Path) -> Case:
    even, odd, truth = (mrcfile.read(folder / f"{name}.mrc") for name in ("even", "odd", "truth"))
    return (even + odd) / 2, ddw.restore((even, odd), voxel_size_angstrom=10), truth


@torch.no_grad()
def _simulated(count: int, rng: np.random.Generator) -> Iterator[Case]:
    """Some results have kept noise, as those of a poor fit do. Some specimens are empty."""
    model = read_checkpoint(SHIPPED_WEIGHTS).model()
    for number in range(count):
        made, is_empty = Simulation.random(rng), number % 6 == 0
        given, frequency = made.tomogram, radii(made.tomogram.shape)
        truth = filtered(made.structure, made.series.ideal_transfer(frequency))
        if is_empty:
            given = made.series.reconstruct(truth.zero_(), rng)
            made = replace(made, tomogram=given)
        results = [model.with_whitening(made.whitening(rng))(given[None])[0]]
        for _ in range(3 if is_empty else number % 3 == 1):
            kept = filtered(given, torch.exp(-((frequency / log_uniform(0.06, 2, rng)) ** 2)))
            results.append(results[0].lerp(kept, min(log_uniform(0.1, 2, rng), 1)))
        for result in results:
            yield tuple(one[:, SEAM:-SEAM].numpy() for one in (given, result, truth))


def _examples(case: Case, rng: np.random.Generator, most: int | None) -> Tensor:
    """A row for each place: its measures, and how far it passes the tests."""
    given, result, truth = case
    features, judge = Features.of(result, truth if truth.any() else result), Judge(10)
    places = features.places | (rng.random(features.places.shape) < _OTHER_VOXELS)
    shape, height, is_peak = (one[places] for one in (*features.is_real.values(), features.places))
    passed = np.where(is_peak, np.average([shape, height], 0, _TESTS), shape) * truth.any()
    given, result = torch.tensor(given), torch.tensor(result)
    measures = judge.measures(result, given, judge.variance(given))
    columns = [*(one[torch.from_numpy(places)] for one in measures), torch.tensor(passed).float()]
    return torch.stack(columns, 1)[rng.permutation(len(passed))[:most]]


def _trained(tables: list[Tensor]) -> torch.nn.Module:
    torch.manual_seed(0)
    network = judge_network()
    optimizer = torch.optim.AdamW(network.parameters(), 0.02)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, _STEPS)
    for _ in range(_STEPS):
        batch = torch.cat([table[torch.randint(len(table), (_BATCH,))] for table in tables])
        odds = network(batch[:, :-1])[:, 0]
        functional.binary_cross_entropy_with_logits(odds, batch[:, -1]).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return network


if __name__ == "__main__":
    app()
