"""How often the checks on a pair of halves refuse a good one, and how often they miss a bad one.

    python -m benchmarks.refusals --data FOLDER --pairs 240

FOLDER has cell/ and lysosome/, each with an aligned tilt series and angles.tlt. Two thirds of the
pairs are crops of those, split by tilt, at any depth. The others are simulated, with many tilt
ranges, doses and filters, and are split by frame or by tilt. Some are also tried with one half
shifted, and with one half mirrored and moved, which makes it unrelated.
"""

import argparse
import itertools
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import mrcfile
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ddw.errors import InputError
from ddw.formats.mrc import MrcFile
from ddw.physics.projection import detector_width, project, reconstruct
from ddw.simulating.specimen import specimen
from ddw.tomograms.blank import find_blanks
from ddw.tomograms.examine import examine

SERIES = {"cell": ("tilt_series_10A.mrc", 208), "lysosome": ("tilt_series.mrc", 288)}  # and depth
_CROPS = 20  # of each reconstruction
_EDGES = (48, 64, 96, 128)


def real_pairs(folder: Path, rng: np.random.Generator) -> Iterator[Tensor]:
    name, depth = SERIES[folder.name]
    images = torch.from_numpy(mrcfile.read(folder / name).astype(np.float32))
    tilts, width = np.loadtxt(folder / "angles.tlt"), images.shape[-1]
    margin = (detector_width(depth, width) - width) // 2
    images = functional.pad(images - images.mean((1, 2), True), (margin, margin), "replicate")
    for limit in itertools.cycle((90, 42)):
        used = np.flatnonzero(abs(tilts) <= limit + 0.5)
        halves = [
            reconstruct(images[own], tilts[own], depth, width) for own in (used[::2], used[1::2])
        ]
        for _ in range(_CROPS):
            size = rng.choice(_EDGES, 3) * (1, 1, rng.integers(1, 3))
            corner = rng.integers(0, halves[0].shape - size + 1)
            box = tuple(map(slice, corner, corner + size))
            yield torch.stack([half[box] for half in halves])


def simulated_pairs(rng: np.random.Generator) -> Iterator[Tensor]:
    while True:
        depth, height, width = shape = (int(rng.choice((32, 48, 64))), *rng.choice(_EDGES[:3], 2))
        truth, step = torch.from_numpy(specimen(shape, rng)), rng.choice((2, 3))
        tilts = np.arange(-rng.integers(36, 67), rng.integers(36, 67), step).astype(float)
        images = project(truth - truth.mean(), tilts, detector_width(depth, width))
        noise = torch.from_numpy(rng.standard_normal((2, *images.shape), np.float32))
        stacks = images + noise * images.std() * 10 ** rng.uniform(-1, 0.8)
        k = torch.hypot(torch.fft.fftfreq(height)[:, None], torch.fft.fftfreq(images.shape[-1]))
        dose = torch.from_numpy(abs(tilts)).float()[:, None, None] * rng.choice((0, 0.5, 2))
        low_pass = torch.sigmoid((rng.choice((0.2, 0.35, 1, 1)) - k) / 0.03)
        stacks = torch.fft.ifft2(torch.fft.fft2(stacks) * (-dose * k**2 / 8).exp() * low_pass).real
        parts = (slice(0, None, 2), slice(1, None, 2)) if rng.random() < 0.5 else (slice(None),) * 2
        pairs = zip(stacks, parts, strict=True)
        yield torch.stack([reconstruct(one[own], tilts[own], depth, width) for one, own in pairs])


def fault_of(halves: Tensor, folder: Path) -> str | None:
    paths = folder / "even.mrc", folder / "odd.mrc"
    for path, half in zip(paths, halves, strict=True):
        mrcfile.write(path, half.contiguous().numpy(), overwrite=True)
    files = [MrcFile.open(path) for path in paths]
    try:
        return examine(files, find_blanks(files)).fault
    except InputError as error:
        return str(error)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--pairs", type=int, default=240)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--spoil-every", type=int, default=4, help="pairs, to try as bad ones too")
    args = parser.parse_args()
    rng = np.random.default_rng(args.seed)
    kinds = {name: real_pairs(args.data / name, rng) for name in SERIES}
    kinds["simulated"] = simulated_pairs(rng)
    tried, refused = Counter[tuple[str, str]](), Counter[tuple[str, str]]()
    with tempfile.TemporaryDirectory() as folder:
        for kind, pairs in kinds.items():
            for index, halves in enumerate(itertools.islice(pairs, args.pairs // len(kinds))):
                cases = {"clean": halves}
                if index % args.spoil_every == 0:
                    moved = halves[1].roll(int(rng.choice((-6, -3, 2, 4))), int(rng.integers(3)))
                    cases["shifted"] = torch.stack([halves[0], moved])
                    elsewhere = halves[1].flip(1).roll(halves.shape[2] // 3, 1).flip(2)
                    cases["unrelated"] = torch.stack([halves[0], elsewhere])
                for case, pair in cases.items():
                    fault = fault_of(pair, Path(folder))
                    tried[kind, case] += 1
                    refused[kind, case] += fault is not None
                    if fault and case == "clean":
                        print(f"{kind} {index}, {tuple(pair.shape[1:])}: {fault}", flush=True)
    for (kind, case), count in tried.items():
        print(f"{kind:10} {case:10} {refused[kind, case]} of {count} refused")


if __name__ == "__main__":
    main()
