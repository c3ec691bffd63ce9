"""How often the checks on a pair of halves refuse a good one, and how often they miss a bad one.

    python -m benchmarks.refusals --data FOLDER --pairs 204 --seed 2 --spoil-every 6

FOLDER has cell/ and lysosome/, each with an aligned tilt series and angles.tlt. Two thirds of the
pairs are crops of those, split by tilt, at any depth. The others are simulated, with many tilt
ranges, doses and filters, and are split by frame or by tilt. Some are also tried with one half
shifted, and with one half mirrored and moved, which makes it unrelated. Each pair is opened
as `ddw run` opens it, with no option and no angle file.

A crop of empty ice has no signal to share. So those that are less than a quarter full, by the mask
of their whole tomogram, are counted apart, and further crops are drawn in their place.
"""

import argparse
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

import mrcfile
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ddw.errors import InputError
from ddw.physics.projection import detector_width, project, reconstruct
from ddw.settings.groups import Halves
from ddw.simulating.specimen import specimen
from ddw.tomograms.mask import SpecimenMask
from ddw.tomograms.opening import open_tomogram
from ddw.volumes.arrays import ArraySource
from ddw.volumes.volume import Axes

SERIES = {"cell": ("tilt_series_10A.mrc", 208), "lysosome": ("tilt_series.mrc", 288)}  # and depth
_EDGES = (48, 64, 96, 128)
_LEAST_SPECIMEN = 0.25
_CELL = 4  # voxels


def real_pairs(folder: Path, rng: np.random.Generator) -> Iterator[tuple[Tensor, bool]]:
    """Each with whether it holds some of the specimen."""
    name, depth = SERIES[folder.name]
    images = torch.from_numpy(mrcfile.read(folder / name).astype(np.float32))
    tilts, width = np.loadtxt(folder / "angles.tlt"), images.shape[-1]
    margin = (detector_width(depth, width) - width) // 2
    images = functional.pad(images - images.mean((1, 2), True), (margin, margin), "replicate")
    volumes = []
    for limit in (90, 42):
        used = np.flatnonzero(abs(tilts) <= limit + 0.5)
        parts = used[::2], used[1::2]
        volumes.append([reconstruct(images[own], tilts[own], depth, width) for own in parts])
    cells = [functional.avg_pool3d(half[None], _CELL)[0] for half in volumes[0]]
    mask = SpecimenMask.found_in(cells, _CELL, 10)
    for halves in itertools.cycle(volumes):
        size = rng.choice(_EDGES, 3) * (1, 1, rng.integers(1, 3))
        corner = rng.integers(0, halves[0].shape - size + 1)
        box = tuple(map(slice, corner, corner + size))
        share = mask.fullness(list(map(range, corner, corner + size)))
        yield torch.stack([half[box] for half in halves]), share >= _LEAST_SPECIMEN


def simulated_pairs(rng: np.random.Generator) -> Iterator[tuple[Tensor, bool]]:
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
        halves = [reconstruct(one[own], tilts[own], depth, width) for one, own in pairs]
        yield torch.stack(halves), True


def outcome_of(halves: Tensor) -> tuple[str, str]:
    """In a word, and in full."""
    sources = [ArraySource.of(*one) for one in zip(halves, ("even", "odd"), strict=True)]
    settings = Halves(tomo0_files=["even"], tomo1_files=["odd"], voxel_size_angstrom=10)
    try:
        tomogram = open_tomogram(settings, 0, Path(), sources=sources)
    except InputError as error:
        return "refused", str(error)
    if tomogram.wedge is None:
        return "no wedge", ""
    level = tomogram.wedge.upright and not tomogram.wedge.gaps and tomogram.axes == Axes()
    return "accepted" if level else "misread", f"{tomogram.axes}, {tomogram.wedge}"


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
    counts = defaultdict[tuple[str, str], Counter[str]](Counter)
    for kind, pairs in kinds.items():
        while (index := counts[kind, "clean"].total()) < args.pairs // len(kinds):
            halves, holds_specimen = next(pairs)
            if not holds_specimen:
                counts[kind, "mostly ice"][outcome_of(halves)[0]] += 1
                continue
            cases = {"clean": halves}
            if index % args.spoil_every == 0:
                moved = halves[1].roll(int(rng.choice((-6, -3, 2, 4))), int(rng.integers(3)))
                cases["shifted"] = torch.stack([halves[0], moved])
                elsewhere = halves[1].flip(1).roll(halves.shape[2] // 3, 1).flip(2)
                cases["unrelated"] = torch.stack([halves[0], elsewhere])
            for case, pair in cases.items():
                word, text = outcome_of(pair)
                counts[kind, case][word] += 1
                if case == "clean" and word != "accepted":
                    print(f"{kind} {index}, {tuple(pair.shape[1:])}: {word}. {text}", flush=True)
    for (kind, case), words in counts.items():
        print(f"{kind:10} {case:10} of {words.total()}: {dict(words)}")


if __name__ == "__main__":
    main()
