"""The CUDA tests and short benchmarks, with a table of what passed. Needs no network."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.trial import Phantom, fitted, refined, show
from ddw.checkpoints.checkpoint import read_checkpoint

# Each with the seconds that it may take: under eight minutes in all.
CHECKS = {
    "CUDA tests": ("pytest -q -p no:cacheprovider tests/gpu", 200),
    "sample and step": ("benchmarks.speed --device cuda", 60),
    "refining": ("benchmarks.scale refining --gpu 0", 90),
    "a tuned fit of 45 s": ("benchmarks.gpu fit", 120),
}


def fit() -> None:
    with tempfile.TemporaryDirectory() as folder:
        phantom = Phantom.simulated(Path(folder))
        with fitted([phantom], gpu=0, time_limit=45) as last:
            checkpoint = read_checkpoint(last)
            show(
                f"{checkpoint.step} steps, {checkpoint.card.network}",
                phantom.score(refined(phantom, last, gpu=0)),
            )


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} sees no GPU, so there is nothing to check.")
    rows = []
    for name, (words, limit) in CHECKS.items():
        began = time.monotonic()
        try:
            done = subprocess.run([sys.executable, "-m", *words.split()], timeout=limit)
            result = "failed" if done.returncode else "passed"
        except subprocess.TimeoutExpired:
            result = "timed out"
        rows.append((name, result, f"{time.monotonic() - began:.0f} s"))
    print(f"\n| {torch.cuda.get_device_name()} | result | time |\n|---|---|---|")
    print(*(f"| {' | '.join(row)} |" for row in rows), sep="\n")
    sys.exit(any(result != "passed" for _, result, _ in rows))


if __name__ == "__main__":
    fit() if sys.argv[1:] == ["fit"] else main()
