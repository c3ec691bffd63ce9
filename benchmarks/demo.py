"""Restore a phantom with `ddw run`, score it, and draw it before and after."""

import subprocess
import sys
from pathlib import Path

import mrcfile
import numpy as np
import typer
from matplotlib.figure import Figure

from benchmarks.scores import best_blur
from benchmarks.trial import Phantom, show


def main(out: Path = Path("demo"), time_limit: str | None = None) -> None:
    """With the general model, or with a fit of `time_limit`."""
    phantom = Phantom(out) if (out / "truth.mrc").exists() else Phantom.simulated(out)
    words = ["ddw", "run", f"{out}/even.mrc", f"{out}/odd.mrc", "--project-dir", f"{out}/project"]
    words += ["--time-limit", time_limit] if time_limit else ["--no-fit"]
    print("$", *words, flush=True)
    subprocess.run([sys.executable, "-m", *words], check=True)
    volumes = {
        "mean of the halves": phantom.mean(),
        "restored": mrcfile.read(out / "project/refined_tomograms/even+odd_refined.mrc"),
        "truth": phantom.read("truth"),
    }
    figure = Figure(figsize=(9, 4.6), layout="constrained")
    for (top, side), (title, volume) in zip(
        figure.subplots(2, 3, height_ratios=(5, 2)).T, volumes.items(), strict=True
    ):
        low, high = np.percentile(volume, (0.5, 99.5))
        for axes, picture in (
            (top, volume[len(volume) // 2]),
            (side, volume[:, volume.shape[1] // 2]),
        ):
            axes.imshow(picture, cmap="gray", vmin=low, vmax=high)
            axes.set_axis_off()
        top.set_title(f"{title}: XY, XZ")
    figure.savefig(out / "before-and-after.png", dpi=90)

    print("\nCorrelation with the truth:")
    show("mean of the halves", phantom.score(phantom.mean()))
    show("its best Gaussian blur", best_blur(volumes["truth"], phantom.mean(), *phantom.tilts))
    show("restored", phantom.score(volumes["restored"]))
    print(f"\nSee {out}/before-and-after.png and {out}/project/report.html.")


if __name__ == "__main__":
    typer.run(main)
