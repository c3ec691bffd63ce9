"""How fast a tomogram is restored, and in how much memory. Each measurement is a subcommand.

Times on one core are CPU seconds, so a busy machine changes them little.
"""

import math
import os
import shlex
import shutil
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import typer

import ddw
from benchmarks.scale import Cost, cost_of, measured, write_pair
from ddw.formats.mrc import MrcFile
from ddw.models.general import SHIPPED_WEIGHTS
from ddw.models.model import Model
from ddw.models.weights import Weights
from ddw.networks.streams import Rows
from ddw.networks.whitened import WhitenedNet

app = typer.Typer()

Shape = tuple[int, int, int]
LARGE = (240, 900, 960)
_BARE = (128, 256, 256)
# The halves are noise, so their result is not held to them.
_RUN = ["run", "even.mrc", "odd.mrc", "--mw-angle", "60", "--no-report", "--no-check-result"]


@contextmanager
def _pair(shape: Shape) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as name:
        write_pair(Path(name), shape)
        yield Path(name)


def _run(folder: Path, *words: str, **environ: str) -> Cost:
    shutil.rmtree(folder / "project", ignore_errors=True)
    return measured(folder, *_RUN, "--project-dir", "project", *words, **environ)


def _threads(count: int) -> dict[str, str]:
    return dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS"], str(count))


def _shown(name: str, cost: Cost, shape: Shape) -> float:
    """Microseconds a voxel."""
    each = 1e6 * cost.cpu_seconds / math.prod(shape)
    print(f"{name}, {shape}: {cost.cpu_seconds:.1f} s, {each:.3f} µs a voxel, {cost.gib:.2f} GiB")
    return each


@app.command()
def speed(shape: Shape = LARGE) -> None:
    """A whole `ddw run --no-fit` against its U-Net alone, and against a tenth of the volume."""
    torch.set_num_threads(1)
    network, times = WhitenedNet(**Weights.read(SHIPPED_WEIGHTS).network), []
    for volume in torch.randn(2, 1, *_BARE):
        began = time.process_time()
        with torch.no_grad():
            network(volume)
        times.append(1e6 * (time.process_time() - began) / volume.numel())
    print(f"the U-Net alone, {_BARE} in one pass: {min(times):.3f} µs a voxel")
    for size in ((shape[0] // 2, shape[1] * 2 // 5, shape[2] // 2), shape):
        with _pair(size) as folder:
            each = _shown(
                "ddw run --no-fit", _run(folder, "--no-fit", "--precision", "float32"), size
            )
        print(f"  {each / min(times):.2f} times the U-Net's", flush=True)


@app.command()
def release(source: Path, shape: Shape = LARGE) -> None:
    """Against the ddw in another checkout, both with that one's default network."""
    theirs = {"PYTHONPATH": str(source.absolute())}
    model = "import pathlib, benchmarks.scale as scale; scale.write_model(pathlib.Path())"
    with _pair(shape) as folder:
        cost_of([sys.executable, "-c", model], folder, **theirs)
        other = _shown(str(source), _run(folder, "--model", "model.ckpt", **theirs), shape)
        ours = _shown("this ddw", _run(folder, "--model", "model.ckpt"), shape)
    print(f"{other / ours:.2f} times as fast")


@app.command()
def peer(command: str, shape: Shape = (96, 96, 192)) -> None:
    """Another program's time for a voxel. Its command line reads even.mrc."""
    with _pair(shape) as folder:
        _shown(command, cost_of(shlex.split(command), folder), shape)


@app.command()
def cores(shape: Shape = LARGE, precision: str = "auto") -> None:
    """Two cores against one, by the clock: the machine must be quiet."""
    own, times = sorted(os.sched_getaffinity(0)), {}
    with _pair(shape) as folder:
        for ranks, threads in ((1, 1), (1, 2), (2, 1)):
            os.sched_setaffinity(0, own[: ranks * threads])
            words = "--no-fit", "--precision", precision, "--num-processes", str(ranks)
            cost = _run(folder, *words, **_threads(threads))
            times[ranks, threads] = cost.seconds
            print(
                f"{ranks} rank(s) of {threads} thread(s): {cost.seconds:.1f} s, "
                f"{cost.gib:.2f} GiB, {times[1, 1] / cost.seconds:.2f} times as fast",
                flush=True,
            )


@app.command()
def memory(shape: Shape = (100, 4096, 4096), threads: int = 1) -> None:
    """The peak of `ddw run --no-fit`."""
    with _pair(shape) as folder:
        _shown("ddw run --no-fit", _run(folder, "--no-fit", **_threads(threads)), shape)


@app.command()
def reads(shape: Shape = LARGE) -> None:
    """How often `ddw run --no-fit` reads the halves, with its report. The stream is left out."""
    voxels, read = Counter[str](), MrcFile.read

    def counted(file: MrcFile, *box: Any) -> np.ndarray:
        block = read(file, *box)
        if file.path.name in ("even.mrc", "odd.mrc"):
            modules = (frame.f_globals["__name__"] for frame, _ in traceback.walk_stack(None))
            ours = (name for name in modules if name.startswith("ddw."))
            plumbing = ("ddw.volumes", "ddw.tomograms.tomogram", "ddw.inference.adapted")
            reader = next(name for name in ours if not name.startswith(plumbing))
            voxels[reader] += len(block) * block.shape[1] * file.shape[2]  # it reads whole rows
        return block

    def passed_on(model: Model, planes: Rows, size: Shape, first: int, *_: Any) -> Rows:
        return islice(planes, first, None)

    with (
        _pair(shape) as folder,
        patch.object(MrcFile, "read", counted),
        patch.object(Model, "streamed", passed_on),
    ):
        options = {"mw_angle": 60, "fit": False, "check_result": False, "verbose": False}
        ddw.run(folder / "even.mrc", folder / "odd.mrc", project_dir=folder / "p", **options)
    for reader, count in [*voxels.most_common(), ("in all", voxels.total())]:
        print(f"{reader}: {count / (2 * math.prod(shape)):.2f} times")


if __name__ == "__main__":
    app()
