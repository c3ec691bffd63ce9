"""What many tests share: tiny settings, and real processes of the command."""

import csv
import os
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import mrcfile
import numpy as np
import psutil
import torch

from ddw.checkpoints.checkpoint import read_checkpoint
from ddw.distributed.memory import MemoryBudget

RECIPES = ("paper", "matched", "adapted")
TINY_SUBTOMOS = {
    "subtomo_size": 16,
    "subtomo_extraction_strides": [24, 12, 16],
    "val_fraction": 0.2,
    "mw_angle": 60,
    "seed": 0,
}


def halves_in(folder):
    return {"tomo0_files": [folder / "even.mrc"], "tomo1_files": [folder / "odd.mrc"]}


def tiny_fit(recipe, **changes):
    network = {"unet_params_dict": {"chans": 2, "num_downsample_layers": 2}}
    return {
        "recipe": recipe,
        **{"paper": network, "matched": {"width": 4}, "adapted": {}}[recipe],
        "num_epochs": 3,
        "batch_size": 2,
        "update_subtomo_missing_wedges_every_n_epochs": 1,
        "check_val_every_n_epochs": 1,
        "precision": "float32",
        "logger": "csv",
        "seed": 5,
    } | changes


def flags(options):
    words = []
    for name, value in options.items():
        flag = "--" + name.replace("_", "-")
        for item in value if isinstance(value, list) else [value]:
            if item is False:
                words.append(f"--no-{flag[2:]}")
                continue
            words += [flag] if item is True else [] if item is None else [flag, str(item)]
    return words


@contextmanager
def started(command, options, launcher=(), environ=None, words=(), **arguments):
    """A running `ddw`, with both of its streams in `stdout`."""
    process = subprocess.Popen(
        [*(launcher or [sys.executable]), "-m", "ddw", command, *words, *flags(options)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=os.environ | (environ or {}),
        **arguments,
    )
    try:
        yield process
    finally:
        if process.poll() is None:
            for member in family(process):
                with suppress(psutil.NoSuchProcess):
                    member.kill()
        process.wait()
        process.stdout.close()


def finish(process, seconds=240):
    output = process.communicate(timeout=seconds)[0]
    return process.returncode, output


def run_command(command, options, **arguments):
    with started(command, options, **arguments) as process:
        return finish(process)


def family(process):
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(process.pid)
        return [parent, *parent.children(recursive=True)]
    return []


def is_gone(member):
    try:
        return member.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)


def with_hook(folder, source):
    """An environment in which every Python process runs `source` as it starts."""
    folder.mkdir(exist_ok=True)
    (folder / "sitecustomize.py").write_text(source)
    return {"PYTHONPATH": os.pathsep.join([str(folder), str(Path(__file__).parents[1])])}


def metrics(version):
    with open(Path(version) / "metrics.csv") as file:
        return [{k: float(v) for k, v in row.items() if v} for row in csv.DictReader(file)]


def assert_same_model(first, second):
    """Compares outputs: Adam turns rounding noise into steps of weights that have no effect."""
    subtomo = torch.randn(1, 16, 16, 16, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        a, b = (read_checkpoint(Path(path)).model().eval()(subtomo) for path in (first, second))
    assert (a - b).square().mean().sqrt() < 1e-2 * a.std()


def same_weights(first, second):
    a, b = (read_checkpoint(Path(path)).weights for path in (first, second))
    return all(torch.equal(a[name], b[name]) for name in a)


def rewritten(source, target, change, voxel_size=12.5):
    """A copy of a folder's halves, each passed through `change`."""
    target.mkdir(parents=True, exist_ok=True)
    for name in ("even.mrc", "odd.mrc"):
        values = np.ascontiguousarray(change(mrcfile.read(source / name)))
        mrcfile.write(target / name, values, overwrite=True, voxel_size=voxel_size)
    return target


def use_thin_slabs(monkeypatch):
    """Reads and writes take a few rows, and a network that needs slabs gets the thinnest."""
    monkeypatch.setattr("ddw.inference.restorer.Restorer.rows_at_once", lambda *_: 11)
    monkeypatch.setattr("ddw.inference.runner._MIN_SLAB_ROWS", 12)
    monkeypatch.setattr(MemoryBudget, "of", lambda _: MemoryBudget(2**30, 0, 0, 2**30))


def correlation(first, second):
    return np.corrcoef(np.ravel(first), np.ravel(second))[0, 1]


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in Path(folder).rglob("*") if p.is_file()}
