"""The host's share of the work on a GPU, measured on the stand-in device: `step` or `refining`.

Times are CPU seconds of all threads, less those that stand for the device's own work.
`--source FOLDER` measures the ddw in another checkout, such as that of an earlier release.
"""

from tests.gpu import standin  # isort: skip

import os
import sys
import tempfile
import time
from importlib import import_module
from itertools import islice, pairwise
from pathlib import Path
from statistics import median
from typing import Any

import mrcfile
import numpy as np
import torch
import typer
from pytorch_lightning.accelerators import AcceleratorRegistry, CPUAccelerator

app = typer.Typer()
_STEPS = 10  # in an epoch
_VOXELS_PER_BEAD = 5_000_000


class _ForTrainer(CPUAccelerator):
    """Earlier releases use Lightning's Trainer."""

    parse_devices = staticmethod(lambda indices: indices)
    get_parallel_devices = staticmethod(lambda indices: [torch.device(standin.NAME, 0)])
    setup_device = staticmethod(lambda device: None)


def _imported(source: Path | None) -> Any:
    os.environ["OMP_NUM_THREADS"] = "1"  # the work of further threads would count as the host's
    torch.set_num_threads(1)
    sys.path[:0] = [str(source)] if source else []
    AcceleratorRegistry.register(standin.NAME, _ForTrainer)
    return import_module("ddw")


def _host_seconds() -> float:
    return time.process_time() - standin.clock.computing


def _pair(folder: Path, shape: tuple[int, int, int], beads: int = 0) -> dict[str, Any]:
    rng = np.random.default_rng(0)
    signal = rng.standard_normal(shape, np.float32)
    ball = 200 * (np.linalg.norm(np.mgrid[-5:6, -5:6, -5:6], axis=0) <= 5)
    for z, y, x in rng.integers(0, np.subtract(shape, 11), (beads, 3)):
        signal[z : z + 11, y : y + 11, x : x + 11] += ball
    folder.mkdir(exist_ok=True)
    for name in ("even.mrc", "odd.mrc"):
        half = signal + 5 * rng.standard_normal(shape, np.float32)
        mrcfile.write(folder / name, half, voxel_size=10)
    return {"tomo0_files": folder / "even.mrc", "tomo1_files": folder / "odd.mrc", "mw_angle": 60}


@app.command()
def step(source: Path | None = None) -> None:
    """The default fit at a GPU's sizes. A narrow network changes only the device's work."""
    ddw, marks, backward = _imported(source), [], torch.Tensor.backward

    def marked(*arguments: Any, **options: Any) -> None:
        marks.append((_host_seconds(), standin.ledger.copy()))
        backward(*arguments, **options)

    def count_files(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and str(arguments[0]).endswith(".pt"):
            standin.count("file")

    torch.Tensor.backward = marked
    sys.addaudithook(count_files)
    with tempfile.TemporaryDirectory() as folder:
        common = {"project_dir": folder, "seed": 0, "verbose": False}
        ddw.prepare_data(
            **_pair(Path(folder), (92, 92, 92 + 8 * _STEPS)) | common,
            subtomo_size=64,
            subtomo_extraction_strides=[4] * 3,
            max_subtomos=2 * _STEPS,
            val_fraction=0,
        )
        ddw.fit_model(
            **common,
            gpu=0,
            width=4,
            num_epochs=4,
            update_subtomo_missing_wedges_every_n_epochs=2,
        )
    # The last epoch, whose subtomograms are filled and have been used before.
    steps = [(b[0] - a[0], b[1] - a[1]) for a, b in pairwise(marks[-_STEPS:])]
    print(f"The median step takes the host {1e3 * median(one for one, _ in steps):.1f} ms, with")
    for kind in ("operation", "upload", "wait", "file"):
        counts = [sum(n for (one, _), n in ledger.items() if one == kind) for _, ledger in steps]
        print(f"{median(counts)} {kind}s")


@app.command()
def refining(source: Path | None = None, depth: int = 250, side: int = 700) -> None:
    """With a CTF and beads. The network is left out: it is the device's work."""
    ddw, shape = _imported(source), (depth, side, side)
    with tempfile.TemporaryDirectory() as name:
        common = {"project_dir": name, "verbose": False}
        small = _pair(Path(name, "small"), (32, 48, 48)) | {"defocus_um": 3}
        ddw.prepare_data(**small, **common, subtomo_size=16, max_subtomos=4)
        ddw.fit_model(**common, width=4, num_epochs=1)
        large = _pair(Path(name, "large"), shape, depth * side**2 // _VOXELS_PER_BEAD)
        torch.nn.Module.__call__ = lambda _, tiles, *more: tiles * 0.5
        import_module("ddw.models.model").Model.streamed = lambda _, planes, shape, first: islice(
            planes, first, None
        )
        began = _host_seconds()
        ddw.refine_tomogram(**small | large, **common, gpu=0)
        print(f"Refining {shape} takes the host {_host_seconds() - began:.1f} s.")


if __name__ == "__main__":
    app()
