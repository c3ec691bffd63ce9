"""The default recipe's defaults on data that they were not chosen on. Each case is a subcommand."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import mrcfile
import numpy as np
import torch
import typer

import ddw
from benchmarks.scores import best_blur
from benchmarks.trial import PAPER, Phantom, fitted, refined, restored, show
from ddw.physics.ctf import Ctf
from ddw.physics.fourier import filtered, radii
from ddw.physics.projection import detector_width, project, reconstruct

app = typer.Typer()
SEEDS = [201, 202, 203]
SHORT = 4  # epochs


@contextmanager
def simulated(**options: object) -> Iterator[Phantom]:
    with tempfile.TemporaryDirectory() as folder:
        yield Phantom.simulated(Path(folder), **options)


def imaged(volume: np.ndarray) -> np.ndarray:
    """What ±60° of noise-free tilts make of a volume."""
    tilts, (depth, _, width) = list(range(-60, 61, 3)), volume.shape
    images = project(torch.tensor(volume).float(), tilts, detector_width(depth, width))
    return reconstruct(images, tilts, depth, width).numpy()


@app.command()
def conditions(seconds: float = 100) -> None:
    """Both recipes for the same time, at other noise levels and tilts."""
    for options in ({"snr": 0.1}, {"snr": 10}, {"snr": 1e4}, {"tilts": [-45, 45, 3]}):
        with simulated(seed=SEEDS[0], **options) as phantom:
            show(f"{options} input", phantom.score(phantom.mean()))
            for name, recipe in (("paper", PAPER), ("default", {})):
                show(
                    f"{options} {name}",
                    phantom.score(restored(phantom, time_limit=seconds, **recipe)),
                )


@app.command()
def artefacts(epochs: int = SHORT) -> None:
    """Checkerboards, gold beads and pure noise."""
    with simulated(seed=SEEDS[0]) as phantom:
        even, odd, truth = (phantom.read(name) for name in ("even", "odd", "truth"))
        other, rng = phantom.folder / "variant", np.random.default_rng(0)
        points, plain = (
            np.moveaxis(np.indices(truth.shape), 0, -1),
            restored(phantom, num_epochs=epochs),
        )
        show("phantom", _checkerboard(plain))
        # Symmetry about a voxel gives a ball a peak of its own at Nyquist.
        for name, centre in (("a ball about a voxel", 0.5), ("a ball off the grid", 0.5037)):
            ball = imaged(np.linalg.norm(points / truth.shape - centre, axis=-1) < 0.4)
            halves = ball + 1e-3 * ball.std() * rng.standard_normal((2, *ball.shape))
            uniform = phantom.variant(other, *halves, beam_axis="z", tilt_axis="y")
            show(f"{name}, input", _checkerboard(ball))
            show(name, _checkerboard(restored(uniform, num_epochs=epochs)))

        centres = rng.uniform(10, np.subtract(truth.shape, 10), (6, 3))
        distance = np.min([np.linalg.norm(points - centre, axis=-1) for centre in centres], axis=0)
        beads = np.clip(3.5 - distance, 0, 1)
        rows = np.broadcast_to((distance.min(axis=(0, 2)) > 8)[:, None], truth.shape)
        for name, shape in (("beads", beads), ("beads with their streaks", imaged(beads))):
            gold = shape * 30 * even.std() / np.median(shape[distance < 2])
            result = restored(phantom.variant(other, even + gold, odd + gold), num_epochs=epochs)
            costs = {
                label: np.corrcoef(plain[at], truth[at])[0, 1]
                - np.corrcoef(result[at], truth[at])[0, 1]
                for label, at in (("16 voxels away", distance > 16), ("8 rows of Y away", rows))
            }
            show(f"{name}: cost in cc", costs)

        noise = even - odd
        empty = phantom.variant(other, noise, np.roll(noise, 80, axis=1), allow_uncorrelated=True)
        show(
            "pure noise", {"deviation kept": restored(empty, num_epochs=epochs).std() / noise.std()}
        )


def _checkerboard(volume: np.ndarray) -> dict[str, float]:
    """Power over that of the neighbouring frequencies, along the worst axis."""
    taper = np.einsum("i,j,k", *map(np.hanning, volume.shape))
    power = np.abs(np.fft.fftn((volume - volume.mean()) * taper)) ** 2
    lines = [np.moveaxis(power, axis, 0).sum(axis=(1, 2)) for axis in range(3)]
    return {
        name: max(
            line[len(line) // part] / line[len(line) // part + np.array([-3, -2, 2, 3])].mean()
            for line in lines
        )
        for name, part in (("Nyquist", 2), ("half Nyquist", 4))
    }


@app.command()
def mixed(epochs: int = SHORT, seed: int = SEEDS[0]) -> None:
    """One fit on two phantoms of other scales and tilts, against a fit of as many steps on each."""
    with simulated(seed=seed) as first, simulated(seed=seed + 1, tilts=[-48, 48, 3]) as plain:
        second = plain.variant(
            plain.folder / "scaled", 100 * plain.read("even"), 100 * plain.read("odd")
        )
        with fitted([first, second], num_epochs=epochs) as both:
            for name, phantom in (("±60°", first), ("±48°, × 100", second)):
                show(f"{name} together", phantom.score(refined(phantom, both)))
                show(f"{name} alone", phantom.score(restored(phantom, num_epochs=2 * epochs)))


@app.command()
def ctf(seeds: list[int] = SEEDS, epochs: int = SHORT) -> None:
    """The CTF in the loss, against no correction and against the best of five Wiener filters."""
    optics = Ctf(defocus_um=5, voxel_size=10)

    def wiener(volume: np.ndarray, snr: float) -> np.ndarray:
        transfer = optics.at(radii(volume.shape))
        return filtered(torch.tensor(volume), transfer / (transfer**2 + 1 / snr)).numpy()

    for seed in seeds:
        with simulated(seed=seed, defocus_um=5, voxel_size_angstrom=10) as phantom:
            plain = restored(phantom, num_epochs=epochs)
            show(f"{seed} uncorrected", phantom.score(plain))
            after = {snr: phantom.score(wiener(plain, snr)) for snr in (3, 10, 30, 100, 300)}
            snr = max(after, key=lambda snr: after[snr]["cc"])
            show(f"{seed} Wiener after, SNR {snr}", after[snr])
            before = phantom.variant(
                phantom.folder / "before", *(wiener(phantom.read(h), snr) for h in ("even", "odd"))
            )
            show(f"{seed} Wiener before", phantom.score(restored(before, num_epochs=epochs)))
            corrected = Phantom(phantom.folder, {"defocus_um": 5})
            show(f"{seed} in the loss", phantom.score(restored(corrected, num_epochs=epochs)))


@app.command()
def single(seeds: list[int] = SEEDS, epochs: int = SHORT) -> None:
    """From the mean of the halves alone."""
    for seed in seeds:
        with simulated(seed=seed) as phantom:
            mean = phantom.mean()
            alone = phantom.variant(
                phantom.folder / "mean", mean, mean, tomo1_files=[], single=True
            )
            show(f"{seed} best blur", best_blur(phantom.read("truth"), mean, *phantom.tilts))
            show(f"{seed} without halves", phantom.score(restored(alone, num_epochs=epochs)))


@app.command()
def reuse(seeds: list[int] = SEEDS, epochs: int = SHORT) -> None:
    """From a model of SNR 0.5 and ±60°, on SNR 0.2 and -51° to 57°, in a quarter of the steps."""
    with simulated(seed=200) as source, fitted([source], num_epochs=3 * epochs) as model:
        for seed in seeds:
            with simulated(seed=seed, snr=0.2, tilts=[-51, 57, 3]) as phantom:
                show(f"{seed} from scratch", phantom.score(restored(phantom, num_epochs=epochs)))
                show(f"{seed} not fitted on", phantom.score(refined(phantom, model)))
                show(
                    f"{seed} a quarter",
                    phantom.score(restored(phantom, num_epochs=epochs // 4, init_from=model)),
                )


@app.command()
def automatic(epochs: int = SHORT) -> None:
    """`ddw run` with no settings, against the three commands on hand-set subtomograms and tilts."""

    def run(
        phantom: Phantom,
        name: str,
        order: tuple[int, ...] = (0, 1, 2),
        scale: float = 1,
        dtype: str = "f4",
        **options: object,
    ) -> None:
        folder = Path(tempfile.mkdtemp(dir=phantom.folder))
        for half in ("even", "odd"):
            stored = (phantom.read(half).transpose(order) * scale).astype(dtype, order="C")
            mrcfile.write(folder / f"{half}.mrc", stored)
        (output,) = ddw.run(
            folder / "even.mrc",
            folder / "odd.mrc",
            project_dir=folder / "project",
            num_epochs=epochs,
            seed=0,
            report=False,
            verbose=False,
            **options,
        )
        show(name, phantom.score(mrcfile.read(output).transpose(np.argsort(order))))

    with simulated(seed=0) as phantom:
        show("by hand", phantom.score(restored(phantom, num_epochs=epochs)))
        run(phantom, "run")
        run(phantom, "run, stored (y, z, x) as float16", order=(1, 0, 2), dtype="f2")
        run(phantom, "run, scaled by 1e-6", scale=1e-6)
    with simulated(seed=0, tilts=[-48, 66, 3]) as phantom:
        run(phantom, "-48° to 66°, measured")
        for limit in (48, 57, 66):
            run(phantom, f"-48° to 66°, taken as ±{limit}°", mw_angle=180 - 2 * limit)


if __name__ == "__main__":
    app()
