"""What is invented on a noisy specimen of flat membranes and of shapes that no simulation holds.

Lengths are in voxels of 10 Å.
"""

import tempfile
from pathlib import Path

import mrcfile
import numpy as np
import torch
import typer
from scipy import ndimage
from scipy.spatial.transform import Rotation

import ddw
from benchmarks.scores import scores
from benchmarks.trial import show
from ddw.physics.projection import detector_width, project, reconstruct

SHAPE = (96, 160, 192)
TILTS = list(range(-60, 61, 3))
SLAB = slice(16, 80)  # of Z; ice lies above and below
SINGLE, DOUBLE = 20, 48  # the X of each membrane's middle
LEAFLET = 2  # from the double one's middle
GAPS = {11: 45, 7: 110}  # in the double membrane: the width, and the Y where it starts
OBJECTS_FROM = 72  # in X
_REACH = 11


def specimen(rng: np.random.Generator) -> np.ndarray:
    volume = np.zeros(SHAPE, np.float32)
    volume[SLAB, :, [SINGLE, DOUBLE - LEAFLET, DOUBLE + LEAFLET]] = 2.5
    for width, start in GAPS.items():
        volume[:, start : start + width, DOUBLE - LEAFLET : DOUBLE + LEAFLET + 1] = 0
    side = 2 * _REACH + 1
    grid = np.indices((side,) * 3).reshape(3, -1).T - _REACH
    lowest, highest = (SLAB.start, 0, OBJECTS_FROM), (SLAB.stop, *SHAPE[1:])
    for index in range(150):
        points = abs(Rotation.random(random_state=rng).apply(grid))
        ordered = np.sort(points, axis=1)
        cube = ordered[:, 2] < 4.5
        ring = np.hypot(np.hypot(points[:, 0], points[:, 1]) - 7, points[:, 2]) < 2
        cross = (ordered[:, 1] < 1.7) & (ordered[:, 2] < 9)
        corner = rng.integers(lowest, np.subtract(highest, side))
        place = volume[tuple(slice(start, start + side) for start in corner)]
        place[(cube, ring, cross)[index % 3].reshape(place.shape)] = 1
    return ndimage.gaussian_filter(volume, 0.8)


def halves(truth: np.ndarray, snr: float, rng: np.random.Generator) -> list[np.ndarray]:
    depth, _, width = truth.shape
    images = project(torch.tensor(truth), TILTS, detector_width(depth, width))
    noises = torch.tensor(rng.standard_normal((2, *images.shape), np.float32))
    signal, *noise = (reconstruct(one, TILTS, depth, width).numpy() for one in (images, *noises))
    return [signal + own * signal.std() / own.std() / snr**0.5 for own in noise]


def measures(truth: np.ndarray, volume: np.ndarray) -> dict[str, float]:
    """Membranes are measured from the level of the ice beside them."""
    across = volume[SLAB][8:-8].mean(axis=0)
    across = across - across[:, SINGLE + 8 : DOUBLE - 10].mean()
    leaflets = across[:, [DOUBLE - LEAFLET, DOUBLE + LEAFLET]].mean(axis=1)
    whole, sheet = leaflets[8:36].mean(), across[8:36].mean(axis=0)
    beside = np.r_[sheet[SINGLE - 6 : SINGLE - 2], sheet[SINGLE + 3 : SINGLE + 7]]
    objects = np.s_[:, :, OBJECTS_FROM:]
    overall = scores(truth, volume, TILTS[0], TILTS[-1])
    return (
        scores(truth[objects], volume[objects], TILTS[0], TILTS[-1])
        | {f"whole_{name}": overall[name] for name in ("cc", "cc_wedge", "fsc")}
        | {f"gap_{10 * width}A": leaflets[y + width // 2] / whole for width, y in GAPS.items()}
        | {"beside_single": beside.max() / sheet[SINGLE], "inside_double": sheet[DOUBLE] / whole}
    )


def main(epochs: int = 20, snr: float = 0.01, seed: int = 0) -> None:
    """With no fit; and unless `epochs` is 0, after a default fit and one with no prior.

    The SNR is that of one half, as in a crowded lamella.
    """
    rng = np.random.default_rng(seed)
    truth = specimen(rng)
    show("truth", measures(truth, truth))
    pair = halves(truth, snr, rng)
    show("with no fit", measures(truth, ddw.restore(pair, voxel_size_angstrom=10)))
    noise = pair[0] - pair[1]
    left = ddw.restore(noise, voxel_size_angstrom=10, check_result=False)
    show("pure noise, with no fit", {"deviation_left": left.std() / noise.std()})
    if not epochs:
        return
    with tempfile.TemporaryDirectory() as name:
        files = [Path(name) / f"{half}.mrc" for half in ("even", "odd")]
        for file, half in zip(files, pair, strict=True):
            mrcfile.write(file, np.ascontiguousarray(half), voxel_size=10)
        for label, prior in (("the default fit", True), ("with no prior", False)):
            (result,) = ddw.run(
                *files,
                project_dir=Path(name) / label,
                tilt_range=[TILTS[0], TILTS[-1]],
                num_epochs=epochs,
                prior=prior,
                seed=seed,
                mask=False,
                report=False,
                verbose=False,
            )
            show(label, measures(truth, mrcfile.read(result)))


if __name__ == "__main__":
    typer.run(main)
