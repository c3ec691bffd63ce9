"""What a step of the default fit costs the host, at a GPU's sizes: python -m tests.gpu.step_cost.

The network is narrow, which changes the stand-in's work and not the host's. To measure another
release, put it first in PYTHONPATH and run this with `python -P`.
"""

from tests.gpu import standin  # isort: skip

import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import median

import mrcfile
import numpy as np
import torch
from pytorch_lightning.accelerators import AcceleratorRegistry, CPUAccelerator

import ddw

EPOCHS, STEPS = 4, 6  # in an epoch


class ForTrainer(CPUAccelerator):
    """Earlier releases use Lightning's Trainer."""

    parse_devices = staticmethod(lambda indices: indices)
    get_parallel_devices = staticmethod(lambda indices: [torch.device(standin.NAME, 0)])
    setup_device = staticmethod(lambda device: None)


def prepare(folder):
    rng, shape = np.random.default_rng(0), (92, 92, 92 + 4 * 2 * STEPS)
    signal = rng.standard_normal(shape, np.float32)
    for name in ("even.mrc", "odd.mrc"):
        mrcfile.write(
            folder / name, signal + 5 * rng.standard_normal(shape, np.float32), True, 12.5
        )
    halves = {"tomo0_files": folder / "even.mrc", "tomo1_files": folder / "odd.mrc"}
    options = {"subtomo_extraction_strides": [4] * 3, "max_subtomos": 2 * STEPS, "val_fraction": 0}
    ddw.prepare_data(**halves, **options, subtomo_size=64, mw_angle=60, project_dir=folder, seed=0)


def main():
    marks, backward = [], torch.Tensor.backward

    def marked(*arguments, **options):
        marks.append((time.process_time() - standin.clock.computing, standin.ledger.copy()))
        backward(*arguments, **options)

    def count_reads(event, arguments):
        if event == "open" and str(arguments[0]).endswith(".pt"):
            standin.count("file")

    AcceleratorRegistry.register(standin.NAME, ForTrainer)
    torch.Tensor.backward = marked
    sys.addaudithook(count_reads)
    with tempfile.TemporaryDirectory() as folder:
        prepare(Path(folder))
        updates = {"update_subtomo_missing_wedges_every_n_epochs": 2}
        ddw.fit_model(project_dir=folder, gpu=0, width=4, num_epochs=EPOCHS, seed=0, **updates)
    # The last epoch, whose subtomograms are filled and have been used before.
    steps = [(b[0] - a[0], b[1] - a[1]) for a, b in pairwise(marks[-STEPS:])]
    print(f"Medians: {1e3 * median(seconds for seconds, _ in steps):.1f} ms in all threads")
    for kind in ("operation", "upload", "wait", "file"):
        counts = [sum(n for (one, _), n in ledger.items() if one == kind) for _, ledger in steps]
        print(f"{median(counts)} {kind}s")


if __name__ == "__main__":
    main()
