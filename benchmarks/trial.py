"""One pass through the three commands on a phantom, on the subtomograms of the baseline."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import mrcfile
import numpy as np

import ddw
from benchmarks.scores import scores
from ddw.checkpoints.checkpoint import read_checkpoint

# The baseline: 64 subtomograms from a 64 × 160 × 160 phantom, and 960 steps of the paper recipe.
SUBTOMOS = {"subtomo_size": 32, "subtomo_extraction_strides": [18, 22, 22], "seed": 42}
PAPER = {
    "unet_params_dict": {"chans": 16, "num_downsample_layers": 3},
    "adam_params_dict": {"lr": 0.0004},
    "batch_size": 4,
    "subtomo_size": 32,
}
PAPER_EPOCHS = 60


@dataclass(frozen=True)
class Phantom:
    """A folder with truth.mrc, even.mrc, odd.mrc and angles.tlt."""

    folder: Path
    options: dict[str, Any] = field(default_factory=dict)  # for prepare-data and refine-tomogram

    @classmethod
    def simulated(cls, folder: Path, **options: Any) -> "Phantom":
        ddw.simulate(folder, verbose=False, overwrite=True, **options)
        return cls(folder)

    @property
    def tilts(self) -> tuple[float, float]:
        angles = np.loadtxt(self.folder / "angles.tlt")
        return float(angles.min()), float(angles.max())

    def read(self, name: str) -> np.ndarray:
        return mrcfile.read(self.folder / f"{name}.mrc")

    def mean(self) -> np.ndarray:
        return (self.read("even") + self.read("odd")) / 2

    def score(self, volume: np.ndarray) -> dict[str, float]:
        return scores(self.read("truth"), volume, *self.tilts)

    def variant(self, folder: Path, even: np.ndarray, odd: np.ndarray, **options: Any) -> "Phantom":
        """The same truth and angles, with other halves."""
        folder.mkdir(exist_ok=True)
        for name, volume in (("truth", self.read("truth")), ("even", even), ("odd", odd)):
            mrcfile.write(folder / f"{name}.mrc", volume.astype(np.float32), True, 12.5)
        (folder / "angles.tlt").write_text((self.folder / "angles.tlt").read_text())
        return Phantom(folder, options)


def _inputs(phantoms: Sequence[Phantom]) -> dict[str, Any]:
    return {
        "tomo0_files": [phantom.folder / "even.mrc" for phantom in phantoms],
        "tomo1_files": [phantom.folder / "odd.mrc" for phantom in phantoms],
        "tilt_range": [phantom.tilts for phantom in phantoms],
        "verbose": False,
    } | phantoms[0].options


@contextmanager
def fitted(phantoms: Sequence[Phantom], **options: Any) -> Iterator[Path]:
    """The last checkpoint of a fit, in a project that lasts as long as the context."""
    with tempfile.TemporaryDirectory() as project:
        ddw.prepare_data(**_inputs(phantoms), **SUBTOMOS, project_dir=project)
        yield Path(
            ddw.fit_model(project_dir=project, seed=42, logger="csv", verbose=False, **options)
        )


def refined(phantom: Phantom, checkpoint: Path, **options: Any) -> np.ndarray:
    volumes = ddw.refine_tomogram(
        **_inputs([phantom]), model_checkpoint_file=checkpoint, return_tomos=True, **options
    )
    return volumes[0].numpy()


def restored(phantom: Phantom, **options: Any) -> np.ndarray:
    with fitted([phantom], **options) as checkpoint:
        return refined(phantom, checkpoint, check_result=False)


def fitting_seconds(checkpoint: Path) -> float:
    return read_checkpoint(checkpoint).fit.state.seconds


def show(label: str, values: dict[str, float]) -> None:
    print(f"{label:<46}", *(f"{name} {value:.3f}" for name, value in values.items()), flush=True)
