"""Memory and time on large inputs. Each measurement is a subcommand."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import mrcfile
import numpy as np
import torch
import typer

from benchmarks.trial import Phantom, show
from ddw.checkpoints.checkpoint import Checkpoint, read_checkpoint, weights_of
from ddw.distributed.world import World
from ddw.formats.mrc import Placement
from ddw.models.model import ModelCard
from ddw.models.registry import new_model
from ddw.recipes.registry import recipe_named
from ddw.volumes.mrc_sink import MrcSink
from ddw.volumes.volume import Axes, slabs

app = typer.Typer()
HALVES = ["--tomo0-files", "even.mrc", "--tomo1-files", "odd.mrc", "--mw-angle", "60"]
REFINE = [
    "refine-tomogram",
    *HALVES,
    "--output-dir",
    "out",
    "--model-checkpoint-file",
    "model.ckpt",
]


def write_pair(folder: Path, shape: tuple[int, int, int]) -> None:
    """Noise, part of which the halves share. Cost does not depend on what a volume shows."""
    for half, name in enumerate(("even", "odd"), 1):
        block = (shape[0], len(slabs(shape)[0]), shape[2])
        values = sum(
            torch.randn(block, generator=torch.Generator().manual_seed(s)) for s in (0, half)
        )
        output = MrcSink(folder / f"{name}.mrc", shape, Axes(), Placement((10.0,) * 3), [])
        output.write(
            ((rows.start, values[:, : len(rows)]) for rows in slabs(shape)), World()
        ).commit()


def write_model(folder: Path, width: int | None = None) -> None:
    """The matched recipe's network, not fitted."""
    recipe = recipe_named("matched")
    network = recipe.default_network(0) | ({"width": width} if width else {})
    card = ModelCard(recipe=recipe.name, network=network)
    (folder / "model.ckpt").write_bytes(
        Checkpoint(card, weights_of(new_model(card)), 1, 1, [], None).to_bytes()
    )


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float  # of all its processes
    gib: float  # the peak resident memory of its largest process


def cost_of(command: list[str], folder: Path, **environ: str) -> Cost:
    """With one thread in each process, unless `environ` says otherwise."""
    began, environ = time.monotonic(), os.environ | {"OMP_NUM_THREADS": "1"} | environ
    # A small process in between: a child starts with its parent's peak as its own.
    report = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
        "print(*resource.getrusage(resource.RUSAGE_CHILDREN)[:3])"
    )
    said = subprocess.check_output(
        [sys.executable, "-c", report, *command], cwd=folder, env=environ
    )
    user, system, kilobytes = map(float, said.split()[-3:])
    return Cost(time.monotonic() - began, user + system, kilobytes / 2**20)


def measured(folder: Path, *words: str, **environ: str) -> Cost:
    """A command of ddw's."""
    return cost_of([sys.executable, "-m", "ddw", *words, "--no-verbose"], folder, **environ)


@app.command()
def memory(width: int = 8) -> None:
    """Prepare and refine two sizes, of which one has ten times the voxels."""
    for shape in ((150, 450, 450), (300, 1000, 1000)):
        with tempfile.TemporaryDirectory() as name:
            write_pair(Path(name), shape)
            write_model(Path(name), width)
            for words in (
                ["prepare-data", *HALVES, "--project-dir", ".", "--subtomo-size", "32"],
                REFINE,
            ):
                seconds, _, peak = measured(Path(name), *words)
                print(f"{shape} {words[0]}: {seconds:.1f} s, {peak:.2f} GiB", flush=True)


@app.command()
def fitting(phantom: Path | None = None, seed: int = 0, epochs: int | None = None) -> None:
    """The default fit on one rank and on two, with a core each. `epochs` shortens a rehearsal."""
    cores, found = sorted(os.sched_getaffinity(0)), []
    with tempfile.TemporaryDirectory() as name:
        data = Phantom(phantom.absolute()) if phantom else Phantom.simulated(Path(name), seed=seed)
        for count in (1, 2):
            project = Path(name, f"project-{count}")
            words = ["run", *(str(data.folder / f"{half}.mrc") for half in ("even", "odd"))]
            words += ["--project-dir", str(project), "--seed", str(seed), "--no-report"]
            words += ["--num-epochs", str(epochs), "--no-check-result"] if epochs else []
            os.sched_setaffinity(0, cores[:count])
            seconds, *_ = measured(Path(name), *words, "--num-processes", str(count))
            state = read_checkpoint(project / "logs/version_0/resume.ckpt").fit.state
            (result,) = project.glob("refined_tomograms/*_refined.mrc")
            times = {"steps": state.step, "fit s": state.seconds, "run s": seconds}
            found.append(times | data.score(mrcfile.read(result)))
            show(f"{count} rank(s) on {len(cores[:count])} core(s)", found[-1])
    one, two = found
    show("two over one", {key: two[key] / one[key] for key in times})
    show("two less one", {key: two[key] - one[key] for key in one if key not in times})


@app.command()
def subtomos() -> None:
    """A fit of 3 s on 200 subtomograms and on 20,000, which are links to the same few files."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_pair(folder, (46, 92, 92))
        measured(folder, "prepare-data", *HALVES, "--project-dir", ".", "--subtomo-size", "32")
        manifest = json.loads((folder / "subtomos/manifest.json").read_text())
        for count in (200, 20_000):
            for split, total in (("fitting", count * 9 // 10), ("val", count // 10)):
                for number, half in np.ndindex(total, 2):
                    path = folder / f"subtomos/{split}_subtomos/subtomo{half}/{number}.pt"
                    if not path.exists():
                        path.hardlink_to(path.with_name("0.pt"))
                manifest["cubes"][split] = manifest["cubes"][split][:1] * total
            (folder / "subtomos/manifest.json").write_text(json.dumps(manifest))
            seconds, _, peak = measured(
                folder, "fit-model", "--project-dir", ".", "--time-limit", "3s"
            )
            print(f"{count} subtomograms: {seconds:.1f} s, {peak:.2f} GiB")


if __name__ == "__main__":
    app()
