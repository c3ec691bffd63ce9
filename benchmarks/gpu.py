"""`make gpu-check`: what only a real GPU can show, in under ten minutes and with no network.

It writes one file. Each check has a process of its own, so a crash or a hang costs only that one.
`--cpu` rehearses the checks at a small size, with the CPU in place of the GPUs.
"""

import json
import platform
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any
from unittest.mock import patch

import psutil
import torch
import typer
from torch import Tensor
from torch.profiler import DeviceType, ProfilerActivity, profile

import ddw
from benchmarks.scale import write_model, write_pair
from ddw.checkpoints.checkpoint import read_checkpoint
from ddw.distributed import gpus
from ddw.distributed.memory import peak_host_bytes
from ddw.errors import DdwError
from ddw.fitting.fit import Fit
from ddw.recipes.registry import NAMES, recipe_named
from ddw.storage.atomic import write_file
from ddw.version import VERSION

Findings = dict[str, Any]  # `passed` is None for a check that does not apply
GIB = 2**30
_SAME_FIT, _SAME_VOLUME, _SAME_IN_16_BITS = 2e-2, 1e-3, 5e-2  # differences, in deviations


@dataclass(frozen=True)
class Bench:
    folder: Path
    gpus: int  # 0: a rehearsal

    def on(self, count: int) -> dict[str, Any]:
        return {"gpu": list(range(count))} if self.gpus else {"num_processes": count}

    def seconds(self, work: Callable[[], object]) -> float:
        began = time.perf_counter()
        work()
        if self.gpus:
            torch.cuda.synchronize()
        return time.perf_counter() - began

    def working(self, work: Callable[[], object]) -> float:
        """The seconds in which a kernel runs. The profiler slows the host, but not those."""
        with profile(
            activities=[ProfilerActivity.CUDA if self.gpus else ProfilerActivity.CPU]
        ) as run:
            self.seconds(work)
        kind = DeviceType.CUDA if self.gpus else DeviceType.CPU
        kernels = (one for one in run.profiler.kineto_results.events() if one.device_type() == kind)
        return covered([(one.start_ns(), one.end_ns()) for one in kernels]) / 1e9

    def pair(self, shape: tuple[int, int, int]) -> dict[str, Any]:
        write_pair(self.folder, shape)
        halves = {"tomo0_files": self.folder / "even.mrc", "tomo1_files": self.folder / "odd.mrc"}
        return halves | {"mw_angle": 60, "verbose": False}

    def prepare(self, pair: dict[str, Any], size: int, count: int) -> None:
        strides = [size // 4] * 3
        options = {"subtomo_extraction_strides": strides, "max_subtomos": count, "seed": 0}
        ddw.prepare_data(**pair, **options, subtomo_size=size, project_dir=self.folder)

    def prepare_as_run_does(self) -> None:
        """Fewer subtomograms, of the same size."""
        if self.gpus:
            size = recipe_named(None).defaults["cuda"].subtomo_size
            self.prepare(self.pair((2 * size, 4 * size, 4 * size)), size, 128)
        else:
            self.prepare(self.pair((32, 48, 48)), 16, 8)

    def fit(self, **options: Any) -> Path:
        common = {"project_dir": self.folder, "logger": "csv", "seed": 0, "verbose": False}
        return Path(ddw.fit_model(**common | options))

    def tiny_fit(self, recipe: str, **options: Any) -> Path:
        unet = {"unet_params_dict": {"chans": 4, "num_downsample_layers": 2}}
        short = {"num_epochs": 2, "batch_size": 2, "precision": "float32"}
        networks = {"paper": unet, "matched": {"width": 8}}
        network: dict[str, Any] = networks.get(recipe, {})
        return self.fit(recipe=recipe, **network | short | options)


def restored(pair: dict[str, Any], checkpoint: Path, **options: Any) -> Tensor:
    options = {"precision": "float32", "return_tomos": True} | options
    return ddw.refine_tomogram(**pair, model_checkpoint_file=checkpoint, **options)[0]


def difference(volume: Tensor, reference: Tensor) -> float:
    return float((volume - reference).square().mean().sqrt() / reference.std())


def results(bench: Bench) -> Findings:
    """The GPU fits and restores what the CPU does."""
    pair, found, passed = bench.pair((32, 48, 48)), {}, True
    bench.prepare(pair, 16, 8)
    for recipe in NAMES:
        cpu = bench.tiny_fit(recipe)
        reference = restored(pair, cpu)
        trials = {
            "fit": (restored(pair, bench.tiny_fit(recipe, **bench.on(1))), _SAME_FIT),
            "refining": (restored(pair, cpu, **bench.on(1)), _SAME_VOLUME),
            "refining in 16 bits": (
                restored(pair, cpu, precision="auto", **bench.on(1)),
                _SAME_IN_16_BITS,
            ),
        }
        for name, (volume, limit) in trials.items():
            found[f"{recipe}, {name}: difference"] = error = difference(volume, reference)
            passed = passed and error < limit
    if bench.gpus:
        options = bench.on(1) | {"precision": "auto", "num_epochs": 6}
        plain, replayed = (
            restored(pair, bench.tiny_fit(NAMES[0], cuda_graphs=graphs, **options))
            for graphs in (False, True)
        )
        found["fit with CUDA graphs: difference"] = error = difference(replayed, plain)
        passed = passed and error < _SAME_IN_16_BITS
    return {"passed": passed} | found


def several(bench: Bench) -> Findings:
    """All GPUs, over NCCL, fit what one does; and how much faster they are."""
    count = bench.gpus or 2
    if count == 1:
        return {"passed": None, "reason": "there is one GPU"}
    pair = bench.pair((32, 48, 48))
    bench.prepare(pair, 16, 8)
    one = bench.tiny_fit(NAMES[0], batch_size=count, **bench.on(1))
    many = bench.tiny_fit(NAMES[0], batch_size=1, **bench.on(count))
    error = difference(restored(pair, many), restored(pair, one))
    found = {"passed": error < _SAME_FIT, "difference": error}
    if bench.gpus:
        large = Bench(bench.folder / "large", bench.gpus)
        large.folder.mkdir()
        large.prepare_as_run_does()
        for ranks in (1, count):
            state = read_checkpoint(
                large.fit(recipe=NAMES[0], time_limit=20, **large.on(ranks))
            ).fit.state
            found[f"subtomograms a second on {ranks}"] = state.samples / state.seconds
    return found


def busy(bench: Bench) -> Findings:
    """A whole short fit of the default recipe, with its wedge updates and checkpoints."""
    bench.prepare_as_run_does()
    small = {"width": 8, "num_epochs": 1, "update_subtomo_missing_wedges_every_n_epochs": 1}
    options = bench.on(1) | ({"recipe": NAMES[0], "num_epochs": 6} if bench.gpus else small)
    run, fill, fits, updates = Fit.run, Fit._fill, [], []

    def timed_fill(*arguments: Any) -> None:
        updates.append(bench.seconds(lambda: fill(*arguments)))

    def timed_run(fit: Fit) -> None:
        clock = bench.working if fits else bench.seconds
        fits.append((clock(lambda: run(fit)), fit.state.step, list(updates)))

    graph = torch.cuda.CUDAGraph
    counted = patch.object(graph, "replay", autospec=True, side_effect=graph.replay)
    with patch.object(Fit, "run", timed_run), patch.object(Fit, "_fill", timed_fill):
        bench.fit(**options)
        with counted as replays:
            bench.fit(**options)
    (seconds, steps, updates), (working, *_) = fits
    return {
        "passed": working > 0 and bool(updates),
        "seconds": seconds,
        "steps": steps,
        "wedge updates": len(updates),
        "seconds in wedge updates": sum(updates),
        "graphs replayed a step": replays.call_count / steps,
        "busy share": working / seconds,
        "peak GiB on the GPU": torch.cuda.max_memory_allocated() / GIB if bench.gpus else 0,
    }


def covered(spans: list[tuple[float, float]]) -> float:
    """The length of the union of (start, end)s."""
    total, reached = 0.0, float("-inf")
    for start, end in sorted(spans):
        total, reached = total + max(end - max(start, reached), 0), max(reached, end)
    return total


def memory(bench: Bench) -> Findings:
    """How long refining takes, and that it stays within the formula of docs/clusters.md."""
    shape = (500, 1000, 1000) if bench.gpus else (32, 64, 64)
    pair = bench.pair(shape)
    write_model(bench.folder, 64 if bench.gpus else 8)
    allowed = torch.cuda.mem_get_info(0)[0] * 7 / 8 if bench.gpus else 0
    options = {"model_checkpoint_file": bench.folder / "model.ckpt", "output_dir": bench.folder}
    refine = partial(ddw.refine_tomogram, **pair, **options, **bench.on(1))
    seconds = bench.seconds(refine)
    host = 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    formula = peak_host_bytes(shape, "cuda" if bench.gpus else "cpu")
    device = torch.cuda.max_memory_allocated() if bench.gpus else 0
    return {
        "passed": host <= formula and device <= allowed,
        "voxels": shape,
        "seconds to refine": seconds,
        "busy share": bench.working(refine) / seconds,
        "peak GiB on the host": host / GIB,
        "by the formula": formula / GIB,
        "peak GiB on the GPU": device / GIB,
        "allowed there": allowed / GIB,
    }


# Each with the seconds that it may take.
CHECKS: dict[str, tuple[Callable[[Bench], Findings], int]] = {
    "results": (results, 100),
    "several": (several, 170),
    "busy": (busy, 130),
    "memory": (memory, 190),
}


def in_own_process(name: str, cpu: bool) -> Findings:
    with tempfile.TemporaryDirectory() as folder:
        answer, log = Path(folder, "answer.json"), Path(folder, "log")
        words = ["--output", str(answer), "--only", name, *["--cpu"] * cpu]
        with log.open("w") as stream:
            command = [sys.executable, "-m", "benchmarks.gpu", *words]
            try:
                done = subprocess.run(
                    command, stdout=stream, stderr=stream, timeout=CHECKS[name][1]
                )
                ending = f"exited with {done.returncode}"
            except subprocess.TimeoutExpired:
                ending = "took too long"
        lost = {"passed": False, "error": ending}
        found: Findings = json.loads(answer.read_text()) if answer.exists() else lost
        if found["passed"] is False:
            found["output"] = log.read_text(errors="replace")[-4000:]
        return found


def machine(cpu: bool) -> Findings:
    found: Findings = {
        "ddw": VERSION,
        "torch": torch.__version__,
        "python": platform.python_version(),
        "system": platform.platform(),
        "cores": len(psutil.Process().cpu_affinity()),
        "GiB of memory": psutil.virtual_memory().total / GIB,
    }
    with suppress(OSError, subprocess.SubprocessError):
        query = ["nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv"]
        found["GPUs"] = subprocess.check_output(query, text=True, timeout=15).splitlines()[1:]
    try:
        if not cpu:
            if not torch.cuda.device_count():
                raise DdwError(f"torch {torch.__version__} sees no GPU. Run this where one is.")
            gpus.take(torch.device("cuda", 0))
            found["cuDNN"] = torch.backends.cudnn.version()
    except DdwError as error:
        return {"passed": False, "error": str(error)} | found
    return {"passed": True, "rehearsal on the CPU": cpu} | found


def main(
    output: Path = Path("gpu-check.json"),
    cpu: bool = False,
    only: Annotated[str | None, typer.Option(hidden=True)] = None,
) -> None:
    if only:
        try:
            found = CHECKS[only][0](Bench(output.parent, 0 if cpu else torch.cuda.device_count()))
        except Exception:
            found = {"passed": False, "error": traceback.format_exc()}
        write_file(output, json.dumps(found).encode())
        return
    report: dict[str, Findings] = {}
    for name in ("machine", *CHECKS):
        report[name] = found = in_own_process(name, cpu) if report else machine(cpu)
        write_file(output, json.dumps({"format": 1} | report, indent=2).encode())
        verdict = {True: "passed", False: "FAILED", None: "skipped"}[found["passed"]]
        print(f"{name}: {verdict}", *found.get("error", "").strip().splitlines()[-1:], flush=True)
        if not report["machine"]["passed"]:
            break
    print(f"The findings are in {output}. Please send us that file, whatever it says.")
    raise typer.Exit(any(found["passed"] is False for found in report.values()))


if __name__ == "__main__":
    typer.run(main)
