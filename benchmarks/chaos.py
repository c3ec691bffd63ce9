"""Kill a fit again and again, resume it, and check that it ends as an unbroken one does.

python -m benchmarks.chaos --recipe paper --ranks 1 --kills 50

Each fit is a fork of this process. With --cold it is a new interpreter, which takes far longer.
"""

import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext, suppress
from pathlib import Path

import psutil
import torch
import typer

import ddw
from benchmarks.forking import forked_commands
from ddw.checkpoints.checkpoint import read_checkpoint
from ddw.recipes.registry import NAMES
from ddw.subtomos.folder import read_subtomo

GONE_WITHIN_SECONDS = 30
HANG_SECONDS = 300
_TINY_UNET = ["--unet-params-dict", "{'chans': 4, 'num_downsample_layers': 2}"]


class Chaos:
    def __init__(self, folder: Path, recipe: str, ranks: int, seed: int) -> None:
        self.folder, self.recipe, self.ranks = folder, recipe, ranks
        self.random = random.Random(seed)
        self.moments: Counter[str] = Counter()
        self.slowest_end = 0.0
        self._checked: set[tuple[Path, int, int]] = set()
        ddw.simulate(folder, shape=[32, 48, 56], snr=2, seed=seed, verbose=False)
        ddw.prepare_data(
            tomo0_files=folder / "even.mrc",
            tomo1_files=folder / "odd.mrc",
            project_dir=folder,
            subtomo_size=16,
            subtomo_extraction_strides=[24, 12, 16],
            mw_angle=60,
            seed=seed,
            verbose=False,
        )

    def survive(self, kills: int) -> int:
        """The number of kills, if every check has held."""
        epochs = 8 + 3 * kills
        for _ in range(kills):
            self._kill_once(self._start("broken", epochs))
            self._check_files()
        for logs in ("broken", "unbroken"):
            fit = self._start(logs, epochs)
            for goal in range(1, epochs + 1):
                self._await_epoch(fit, logs, goal)
            assert fit.wait(HANG_SECONDS) == 0, (self.folder / "output").read_text()
        first, second = (self.folder / logs / "version_0" for logs in ("broken", "unbroken"))
        ours, theirs = (
            read_checkpoint(v / f"checkpoints/epoch/epoch={epochs - 1}.ckpt").weights
            for v in (first, second)
        )
        assert all(torch.equal(ours[name], theirs[name]) for name in ours), "the weights differ"
        assert (first / "metrics.csv").read_text() == (second / "metrics.csv").read_text(), (
            "the metrics differ"
        )
        names = [sorted(path.relative_to(v) for path in v.rglob("*")) for v in (first, second)]
        assert names[0] == names[1], "the log folders differ"
        assert not (self.folder / "subtomos" / ".ddw").exists(), "leftovers were not reclaimed"
        return self.moments.total()

    def _start(self, logs: str, epochs: int) -> subprocess.Popen:
        options = (
            f"--num-epochs {epochs} --num-processes {self.ranks} --batch-size 1 --seed 1 --resume "
            "--update-subtomo-missing-wedges-every-n-epochs 1 --check-val-every-n-epochs 1 "
            f"--save-model-every-n-epochs 2 --logger csv --project-dir . --logdir {logs}"
        )
        network = {"paper": _TINY_UNET, "matched": ["--width", "8"]}.get(self.recipe, [])
        command = [sys.executable, "-m", "ddw", "fit-model", "--recipe", self.recipe]
        command += [*options.split(), *network]
        environ = os.environ | {"OMP_NUM_THREADS": "1", "TMPDIR": str(self.folder)}
        with (self.folder / "output").open("w") as output:
            return subprocess.Popen(
                command, cwd=self.folder, env=environ, stdout=output, stderr=output
            )

    def _kill_once(self, fit: subprocess.Popen) -> None:
        _wait(
            lambda: "recipe" in (self.folder / "output").read_text() or fit.poll() is not None,
            HANG_SECONDS,
        )
        launcher = psutil.Process(fit.pid)
        ranks = launcher.children(recursive=True)
        moment = self.random.choice(["any", "update", "checkpoint"])
        # Counted in epochs, so that the kills move through the fit on a slow machine too.
        self._await_epoch(fit, "broken", self._epochs_logged("broken") + self.random.randrange(3))
        time.sleep(self.random.uniform(0, 0.15))
        drafts = {
            "update": "subtomos/.ddw/*/*/generation-*/.*partial",
            "checkpoint": "broken/*/.lease/.*partial",
        }
        if moment in drafts:
            _wait(lambda: self._holds(drafts[moment]) or fit.poll() is not None, HANG_SECONDS, 5e-4)
        assert fit.poll() is None, (self.folder / "output").read_text()
        for victim in self.random.choice(
            [[launcher, *ranks], [launcher], *([rank] for rank in ranks)]
        ):
            with suppress(psutil.NoSuchProcess):
                victim.kill()
        began = time.monotonic()
        _wait(lambda: fit.poll() is not None and not any(map(_lives, ranks)), GONE_WITHIN_SECONDS)
        assert fit.returncode != 0, "the fit had ended before the kill"
        self.slowest_end = max(self.slowest_end, time.monotonic() - began)
        self.moments[moment] += 1

    def _await_epoch(self, fit: subprocess.Popen, logs: str, goal: int) -> None:
        _wait(lambda: self._epochs_logged(logs) >= goal or fit.poll() is not None, HANG_SECONDS)

    def _epochs_logged(self, logs: str) -> int:
        with suppress(OSError):
            return (self.folder / logs / "version_0/metrics.csv").read_text().count("\n") - 2
        return 0

    def _holds(self, pattern: str) -> bool:
        with suppress(OSError):
            return any(self.folder.glob(pattern))
        return False

    def _check_files(self) -> None:
        """Those that are new or have changed."""
        for pattern, read in (("*.ckpt", read_checkpoint), ("*.pt", read_subtomo)):
            for path in self.folder.rglob(pattern):
                status = path.stat()
                if (mark := (path, status.st_mtime_ns, status.st_size)) not in self._checked:
                    read(path)
                    self._checked.add(mark)


def _lives(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def _wait(condition: Callable[[], bool], seconds: float, pause: float = 0.01) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "a process hung or was orphaned"
        time.sleep(pause)


def main(
    recipe: str = NAMES[0], kills: int = 50, ranks: int = 2, seed: int = 0, cold: bool = False
) -> None:
    torch.set_num_threads(1)  # a fork would wait for threads that it does not have
    starts = nullcontext() if cold else forked_commands(reload=False)
    with tempfile.TemporaryDirectory() as folder, starts:
        chaos = Chaos(Path(folder), recipe, ranks, seed)
        chaos.survive(kills)
    print(f"{recipe}, {ranks} ranks: the same bits after {kills} kills {dict(chaos.moments)}.")
    print(f"Every process was gone within {chaos.slowest_end:.1f} s of a kill.")


if __name__ == "__main__":
    typer.run(main)
