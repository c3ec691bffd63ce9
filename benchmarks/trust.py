"""How well the report's estimates follow the truth, and which fits it flags.

    python -m benchmarks.trust FOLDER [--seed 21]

Fits that FOLDER already holds are measured again without being refitted.
"""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import mrcfile
import numpy as np
import torch
from scipy.stats import spearmanr

import ddw
from benchmarks.scores import scores
from ddw.checkpoints.checkpoint import read_checkpoint, weights_of
from ddw.formatting import table
from ddw.inference.evidence import AGREEING, SHELLS, shell_frequencies
from ddw.recipes.registry import new_model

PHANTOMS = ((0.5, 60), (0.1, 60), (3.0, 54), (0.5, 45))  # SNR and largest tilt
EPOCHS = (1, 4, 16)
VOXEL_SIZE = 12.5

Report = dict[str, Any]


def restore(data: Path, project: Path, tilt: float, **options: Any) -> Report:
    halves = data / "even.mrc", data / "odd.mrc"
    options |= {"tilt_range": [-tilt, tilt], "report": False, "verbose": False}
    ddw.run(*halves, project_dir=project, **options)
    return ddw.report(project_dir=project, verbose=False)


def wedge_curve(truth: np.ndarray, volume: np.ndarray, tilt: float) -> np.ndarray:
    """The true correlation in the missing wedge, in the report's shells."""
    first, second = (np.fft.fftn(v - v.mean(dtype=float)) for v in (truth, volume))
    kz, ky, kx = np.meshgrid(*map(np.fft.fftfreq, truth.shape), indexing="ij")
    missing = abs(kz) > np.tan(np.radians(tilt)) * abs(kx)
    shell = (2 * SHELLS * np.sqrt(kz**2 + ky**2 + kx**2)).astype(int)[missing]
    cross, one, other = (
        np.bincount(shell, (a * b.conj()).real[missing])[1:SHELLS]
        for a, b in ((first, second), (first, first), (second, second))
    )
    return cross / np.sqrt(one * other)


def resolution(curve: np.ndarray) -> float | None:
    """In Å: where a curve first falls through the report's limit."""
    frequencies = shell_frequencies()
    for shell in range(1, len(curve)):
        if curve[shell] < AGREEING <= curve[shell - 1]:
            pair = [shell, shell - 1]
            return VOXEL_SIZE / float(np.interp(AGREEING, curve[pair], np.take(frequencies, pair)))
    return None


def ranking(folder: Path, seed: int) -> None:
    rows = [("SNR", "tilts", "steps", "score", "cc_wedge", "down to", "truly", "verdict")]
    pairs, errors = [], []
    for index, (snr, tilt) in enumerate(PHANTOMS):
        data = folder / f"phantom{index}"
        if not data.exists():
            ddw.simulate(data, snr=snr, tilts=[-tilt, tilt, 3], seed=seed + index, verbose=False)
        truth = mrcfile.read(data / "truth.mrc")
        for epochs in EPOCHS:
            report = restore(data, data / f"epochs{epochs}", tilt, num_epochs=epochs, seed=seed)
            (tomogram,) = report["tomograms"]
            volume, wedge = mrcfile.read(tomogram["output"]), tomogram["wedge"]
            curve = wedge_curve(truth, volume, tilt)
            pairs.append((wedge["score"], scores(truth, volume, -tilt, tilt)["cc_wedge"]))
            errors.append(np.array(wedge["by_shell"], float) - curve)
            limits = wedge["agrees_down_to_angstrom"], resolution(curve)
            rows.append(
                (
                    *(f"{snr:g}", f"±{tilt}°", str(report["fit"]["steps"])),
                    *(f"{value:.2f}" for value in pairs[-1]),
                    *(f"{limit:.0f} Å" if limit else "none" for limit in limits),
                    report["verdict"],
                )
            )
    estimated, true = np.array(pairs).T
    orders = [values.reshape(len(PHANTOMS), -1).argsort() for values in (estimated, true)]
    print(table(rows))
    print(f"Spearman {spearmanr(estimated, true)[0]:.3f}")
    print(f"In the right order for {(orders[0] == orders[1]).all(1).sum()} of {len(PHANTOMS)}")
    print(f"score − cc_wedge: {_spread(estimated - true)}")
    for frequency, error in zip(shell_frequencies(), np.array(errors).T, strict=True):
        if len(known := error[~np.isnan(error)]):
            print(f"{VOXEL_SIZE / frequency:4.0f} Å: {_spread(known)}, {len(known)} fits")


def faults(folder: Path, seed: int) -> Iterator[tuple[str, Report]]:
    """Projects that must be flagged. It needs the fits of `ranking`."""
    data, (_, tilt) = folder / "phantom0", PHANTOMS[0]
    good = ddw.report(project_dir=data / f"epochs{EPOCHS[-1]}", verbose=False)
    fitted = read_checkpoint(Path(good["fit"]["checkpoint"]))
    for draw in range(seed, seed + 3):
        torch.manual_seed(draw)
        model = folder / f"untrained{draw}.ckpt"  # with a fitted one's record, to give no hint
        model.write_bytes(replace(fitted, weights=weights_of(new_model(fitted.card))).to_bytes())
        yield "untrained", restore(data, folder / f"untrained{draw}", tilt, model=model)

    rng = np.random.default_rng(seed)
    halves = {name: mrcfile.read(data / f"{name}.mrc") for name in ("even", "odd")}
    noise = _written(folder / "noise", {n: rng.normal(size=h.shape) for n, h in halves.items()})
    dark = _written(folder / "dark", {name: -half for name, half in halves.items()})
    short = {"num_epochs": 4, "seed": seed, "allow_uncorrelated": True}
    yield "fitted on pure noise", (on_noise := restore(noise, noise / "fit", tilt, **short))
    model = on_noise["fit"]["checkpoint"]
    yield "that model on the phantom", restore(data, noise / "reuse", tilt, model=model)
    reuse = {"model": good["fit"]["checkpoint"], "allow_uncorrelated": True}
    yield "a good model on pure noise", restore(noise, noise / "good", tilt, **reuse)
    yield "a good model on inverted contrast", restore(dark, dark / "good", tilt, **reuse)
    other = folder / "phantom3"
    yield "a good model on another phantom", restore(other, other / "good", PHANTOMS[3][1], **reuse)

    few, noisy = {"project_dir": folder / "few", "verbose": False}, folder / "phantom1"
    ddw.prepare_data(
        tomo0_files=[noisy / "even.mrc"],
        tomo1_files=[noisy / "odd.mrc"],
        subtomo_size=16,
        max_subtomos=3,
        val_split="region",
        seed=seed,
        **few,
    )
    ddw.fit_model(num_epochs=1500, seed=seed, resume=True, **few)
    yield "1,500 steps on two subtomograms", ddw.report(**few)


def _written(folder: Path, halves: dict[str, np.ndarray]) -> Path:
    if not folder.exists():
        folder.mkdir()
        for name, half in halves.items():
            mrcfile.write(folder / f"{name}.mrc", half.astype(np.float32), voxel_size=VOXEL_SIZE)
    return folder


def _spread(errors: np.ndarray) -> str:
    return f"{errors.mean():+.2f} ({errors.min():+.2f} to {errors.max():+.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=21)
    args = parser.parse_args()
    ranking(args.folder, args.seed)
    for name, report in faults(args.folder, args.seed):
        score = report["tomograms"][0]["wedge"].get("score")
        print(f"{name}: {report['verdict']}" + ("" if score is None else f", score {score:.2f}"))


if __name__ == "__main__":
    main()
