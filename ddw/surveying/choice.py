"""Which tomograms to fit on: good ones, which together resemble all the good ones."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from ddw.tomograms.slab import flaws
from ddw.tomograms.tomogram import Tomogram

_CANDIDATES = 8  # for each that is chosen; only these are read whole before the fit


def good_and_varied(
    tomograms: Sequence[Tomogram], count: int, measure: Callable[[list[Tomogram]], list[Tomogram]]
) -> list[Tomogram]:
    """At most `count` whose wedge is known. `measure` leaves out those that cannot be read."""
    usable = [one for one in tomograms if one.wedge]
    usable = [one for one in usable if not one.doubts] or usable
    most = min(_CANDIDATES * count, len(usable))
    read = measure([usable[(2 * index + 1) * len(usable) // (2 * most)] for index in range(most)])
    found = flaws([one.slab for one in read])
    good = [one for one, flaw in zip(read, found, strict=True) if not flaw]
    if len(good := good or read) <= count:
        return good
    traits = [_traits(one, index / len(good)) for index, one in enumerate(good)]
    return [good[index] for index in _representatives(np.array(traits), count)]


def _traits(tomogram: Tomogram, place: float) -> list[float]:
    """Each in units of a difference that matters to a model. NaN: not known."""
    assert tomogram.wedge
    slab = tomogram.slab
    return [
        math.log(slab.thickness_nm or math.nan) / 0.3,
        math.log(slab.snr or math.nan) / 0.5,
        math.log(tomogram.angstrom_per_voxel) / 0.1,
        math.nan if slab.slope_degrees is None else slab.slope_degrees / 10,
        *(tilt / 10 for tilt in tomogram.wedge.limits),
        tomogram.ctf.defocus_um if tomogram.ctf else math.nan,
        2 * place,  # in the order of the names, where neighbours often show the same cell
    ]


def _representatives(traits: np.ndarray, count: int) -> list[int]:
    """Each in turn is the one that brings all the others nearest to a chosen one."""
    distances = np.nansum((traits[:, None] - traits) ** 2, axis=2)
    nearest, chosen = np.full(len(traits), np.inf), []
    for _ in range(count):
        chosen.append(int(np.minimum(distances, nearest).sum(1).argmin()))
        nearest = np.minimum(nearest, distances[chosen[-1]])
    return sorted(chosen)
