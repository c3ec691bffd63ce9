"""How much of a cap the general model draws on a vesicle that has one, and on those that have none.

Lengths are in voxels of 10 Å.
"""

import numpy as np
import torch
import typer
from torch import Tensor

import ddw
from benchmarks.invention import halves

RADIUS, SHAPE = 40, (112, 64, 176)
Z, Y, X = torch.meshgrid(*(torch.arange(n) - (n - 1) / 2 for n in SHAPE), indexing="ij")
_AWAY = (torch.stack([Z, Y, X]).norm(dim=0) - RADIUS).abs()
VESICLE = torch.exp(-(((_AWAY - 2) / 1.1) ** 2))


def cap_contrast(truth: Tensor, snr: float = 0.01) -> float:
    """What the result shows of a whole vesicle's top and bottom, as a share of its left side."""
    pair = halves(truth.numpy(), snr, np.random.default_rng(0))
    result = torch.tensor(ddw.restore(pair, voxel_size_angstrom=10, beam_axis="z", tilt_axis="y"))
    near = (_AWAY < 6) & (Y.abs() < 10)
    caps, side = (
        torch.cov(torch.stack([VESICLE[where], result[where]]))[0, 1]
        for where in (near & (X.abs() < 10), near & (Z.abs() < 10) & (X < 0))
    )
    return float(caps / side)


def main(snr: float = 0.01) -> None:
    """The SNR is that of one half."""
    present = {"whole": torch.tensor(True), "only its left side": X < -18}
    present |= {f"{10 * cut} Å cut off each end": Z.abs() < RADIUS - cut for cut in (8, 12, 16)}
    for name, where in present.items():
        print(f"{name}: {cap_contrast(VESICLE * where, snr):.2f}", flush=True)


if __name__ == "__main__":
    typer.run(main)
