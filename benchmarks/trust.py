"""How well the report follows the truth, and which fits it flags.

Fits that the work folder already holds are measured again without being refitted.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import mrcfile
import numpy as np
import torch
import typer
from scipy.stats import spearmanr
from torch import Tensor

import ddw
from ddw.checkpoints.checkpoint import read_checkpoint, weights_of
from ddw.formatting import table
from ddw.models.registry import new_model
from ddw.physics.fourier import multiplicity, radii, spectrum
from ddw.physics.wedge import Wedge
from ddw.returns import Report

PHANTOMS = ((0.5, 60), (0.1, 60), (3.0, 54), (0.5, 45))  # SNR and largest tilt
STEPS = [500]
SMALL_SHAPE, SMALL_FIT = [40, 64, 80], {"subtomo_size": 16, "width": 16}
BLURS = np.arange(0, 4.1, 0.25)  # voxels

app = typer.Typer(help=__doc__)


@dataclass(frozen=True)
class Truth:
    """Of a folder with truth.mrc and angles.tlt."""

    spectrum: Tensor
    missing: Tensor
    radius: Tensor
    counts: Tensor

    @classmethod
    def of(cls, data: Path) -> "Truth":
        volume, tilts = _read(data / "truth.mrc"), np.loadtxt(data / "angles.tlt")
        missing = 1 - Wedge(tilts.min(), tilts.max()).mask(volume.shape)
        return cls(spectrum(volume), missing, radii(volume.shape), multiplicity(volume.shape[-1]))

    def correlation(self, other: Tensor, region: Tensor | int = 1) -> float:
        first, second = (
            torch.view_as_real(one * (self.counts.sqrt() * region)).flatten().double()
            for one in (self.spectrum, other)
        )
        return float(torch.cosine_similarity(first, second, 0))

    def best_blur(self, volume: Tensor) -> float:
        given = spectrum(volume)
        gains = (torch.exp(-2 * (np.pi * sigma * self.radius) ** 2) for sigma in BLURS)
        return max(self.correlation(given * gain) for gain in gains)


def restore(data: Path, project: Path, **options: Any) -> Report:
    halves = data / "even.mrc", data / "odd.mrc"
    ddw.run(*halves, project_dir=project, report=False, verbose=False, **options)
    return ddw.report(project_dir=project, verbose=False)


@app.command()
def ranking(
    work: Path,
    data: Annotated[
        list[Path] | None,
        typer.Argument(help="Folders like those of `ddw simulate`. Default: four phantoms."),
    ] = None,
    steps: Annotated[list[int], typer.Option(help="Of the fits after one of one epoch.")] = STEPS,
    seed: int = 21,
) -> None:
    """The wedge score and the verdict of short and long fits, beside their true scores."""
    rows = [("data", "steps", "verdict", "cc", "blur", "cc_wedge", "score", "support", "unseen")]
    pairs = []
    for folder in data or [_phantom(work, index, seed) for index in range(len(PHANTOMS))]:
        truth = Truth.of(folder)
        blur = truth.best_blur(_read(folder / "even.mrc") + _read(folder / "odd.mrc"))
        for report in _fits(folder, work, steps, seed):
            (tomogram,) = report["tomograms"]
            result, wedge = spectrum(_read(Path(tomogram["output"]))), tomogram["wedge"]
            pairs.append((truth.correlation(result, truth.missing), wedge.get("score", 0.0)))
            figures = truth.correlation(result), blur, *pairs[-1], wedge.get("support", 0.0)
            rows.append(
                (
                    *(folder.name, str(report["fit"]["steps"]), report["verdict"]),
                    *(f"{figure:.3f}" for figure in figures),
                    "yes" if wedge.get("on_unseen_data") else "no",
                )
            )
            print(*rows[-1], flush=True)
    true, estimated = np.array(pairs).T
    errors = estimated - true
    print(table(rows))
    print(f"Spearman {spearmanr(estimated, true)[0]:.3f}")
    print(f"score − cc_wedge: {errors.mean():+.2f} ({errors.min():+.2f} to {errors.max():+.2f})")


@app.command()
def faults(
    work: Path,
    seed: int = 21,
    small: Annotated[bool, typer.Option(help="Small fits that take a minute in all.")] = False,
) -> None:
    """Models and data that the report must flag, and three that it must not."""
    for name, report in _faulty(work, seed, small):
        score = report["tomograms"][0]["wedge"].get("score")
        score = "none" if score is None else f"{score:.2f}"
        print(f"{name}: {report['verdict']}, wedge score {score}. {report['reason']}", flush=True)


def _fits(data: Path, work: Path, steps: list[int], seed: int) -> Iterator[Report]:
    yield (first := restore(data, work / f"{data.name}-1", num_epochs=1, seed=seed))
    for epochs in sorted({round(count / first["fit"]["steps"]) for count in steps} - {0, 1}):
        yield restore(data, work / f"{data.name}-{epochs}", num_epochs=epochs, seed=seed)


def _faulty(work: Path, seed: int, small: bool) -> Iterator[tuple[str, Report]]:
    size, fit = ({"shape": SMALL_SHAPE}, SMALL_FIT) if small else ({}, {})
    data, other, clean = (_phantom(work, index, seed, **size) for index in range(3))
    if small:
        good = restore(data, work / "good", num_epochs=22, seed=seed, **fit)
    else:
        *_, good = _fits(data, work, STEPS, seed)
    yield "a good model", good
    # The guard would withhold some of these results, and leave the report nothing to judge.
    anyway = {"allow_uncorrelated": True, "check_result": False, "tilt_range": [-60, 60]}
    fitted = read_checkpoint(Path(good["fit"]["checkpoint"]))
    torch.manual_seed(seed)
    untrained = work / "untrained.ckpt"  # with a fitted one's record, to give no hint
    untrained.write_bytes(replace(fitted, weights=weights_of(new_model(fitted.card))).to_bytes())
    yield "an untrained model", restore(data, work / "untrained", model=untrained, **anyway)
    yield "that model on a clean phantom", restore(clean, clean / "bad", model=untrained, **anyway)

    even, odd = _read(data / "even.mrc"), _read(data / "odd.mrc")
    noises = even - odd, _read(other / "even.mrc") - _read(other / "odd.mrc")
    noise = _written(work / "noise", *(one / one.std() for one in noises))
    dark = _written(work / "dark", -even, -odd)
    on_noise = restore(
        noise, noise / "fit", num_epochs=22 if small else 4, seed=seed, **fit, **anyway
    )
    yield "a fit on pure noise", on_noise
    model = on_noise["fit"]["checkpoint"]
    yield "that model on the phantom", restore(data, noise / "reuse", model=model, **anyway)
    reuse = anyway | {"model": good["fit"]["checkpoint"]}
    yield "the good model on pure noise", restore(noise, noise / "good", **reuse)
    yield "the good model on inverted contrast", restore(dark, dark / "good", **reuse)
    yield "the good model on a noisier phantom", restore(other, other / "good", **reuse)
    if small:
        return

    few: dict[str, Any] = {"project_dir": work / "few", "verbose": False}
    ddw.prepare_data(
        tomo0_files=[other / "even.mrc"],
        tomo1_files=[other / "odd.mrc"],
        subtomo_size=16,
        max_subtomos=3,
        val_split="region",
        seed=seed,
        **few,
    )
    ddw.fit_model(num_epochs=1500, seed=seed, resume=True, **few)
    yield "1,500 epochs on two subtomograms", ddw.report(**few)


def _phantom(work: Path, index: int, seed: int, **options: Any) -> Path:
    snr, tilt = PHANTOMS[index]
    data = work / f"snr{snr:g}_tilt{tilt}"
    if not data.exists():
        tilts = [-tilt, tilt, 3]
        ddw.simulate(data, snr=snr, tilts=tilts, seed=seed + index, verbose=False, **options)
    return data


def _read(path: Path) -> Tensor:
    volume = torch.tensor(mrcfile.read(path))
    return volume - volume.mean()


def _written(folder: Path, even: Tensor, odd: Tensor) -> Path:
    if not folder.exists():
        folder.mkdir()
        for name, half in (("even", even), ("odd", odd)):
            mrcfile.write(folder / f"{name}.mrc", half.numpy(), voxel_size=12.5)
    return folder


if __name__ == "__main__":
    app()
