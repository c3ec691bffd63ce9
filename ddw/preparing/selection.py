"""Which subtomograms of a tomogram are kept, and which of them validate."""

import math
import random
from collections.abc import Sequence

import numpy as np

from ddw.errors import InputError, SettingsError
from ddw.settings.stages import Cutting, enlarged
from ddw.subtomos.manifest import Split
from ddw.volumes.volume import Volume

MAX_CORNERS = 5_000_000

_FULL_ENOUGH = 0.85  # of a typical subtomogram that lies on the specimen
_MOST_SPARE = 100  # subtomograms that are tried as further ones for validation
# Where validation may lie, as shares of y and x: first the corners, then along the edges.
_CORNERS = ((0, 0), (0, 1), (1, 0), (1, 1))
_EDGES = [place for a in (0, 1) for b in (0.25, 0.5, 0.75) for place in ((a, b), (b, a))]


def grid_corners(shape: Sequence[int], settings: Cutting, name: str) -> np.ndarray:
    """(n, 3) corners at multiples of the strides, in C order."""
    edge = settings.stored_edge
    starts = []
    for length, stride in zip(
        shape, settings.subtomo_extraction_strides or [edge] * 3, strict=True
    ):
        if settings.pad_before_subtomo_extraction:
            length = max(edge, length + stride - (length - edge) % stride)
        starts.append(np.arange(0, length - edge + 1, stride))
    count = math.prod(map(len, starts))
    if count == 0:
        grown = enlarged if settings.extract_larger_subtomos_for_rotating else int
        fits = max(
            (size for size in range(8, min(shape) + 1, 8) if grown(size) <= min(shape)), default=0
        )
        raise InputError(
            f"{name} is {min(shape)} voxels thin, but --subtomo-size {settings.subtomo_size} "
            f"stores subtomograms of {edge}. Give --pad-before-subtomo-extraction"
            + (f", or --subtomo-size {fits}, the largest that fits." if fits else ".")
        )
    if count > MAX_CORNERS:
        raise SettingsError(
            f"{name} would give {count:,} subtomograms, past the limit of {MAX_CORNERS:,}. "
            "Raise --subtomo-extraction-strides."
        )
    return np.stack(np.meshgrid(*starts, indexing="ij"), axis=-1).reshape(-1, 3)


def inside_mask(corners: np.ndarray, mask: Volume, edge: int, least: float) -> np.ndarray:
    """The corners whose subtomograms hold at least the fraction `least` of mask."""
    depth, _, width = corners.max(axis=0) + edge
    z, y, x = corners.T
    counts = np.zeros(len(corners), np.int64)
    for first in range(0, y.max() + edge, 16):
        rows = mask.read((range(depth), range(first, first + 16), range(width))).numpy()
        if rows.min() in (-128, -127):  # how IMOD stores the bytes 0 and 1
            rows = rows + 128
        if ((rows != 0) & (rows != 1)).any():
            raise InputError(
                f"{mask.source.path} holds values other than 0 and 1. Threshold it first."
            )
        for start in np.unique(y[(y < first + 16) & (y + edge > first)]):
            plane = rows[:, max(start - first, 0) : start + edge - first].sum(
                axis=1, dtype=np.int64
            )
            table = np.pad(plane.cumsum(axis=0).cumsum(axis=1), ((1, 0), (1, 0)))
            top, left = z[y == start], x[y == start]
            counts[y == start] += (
                table[top + edge, left + edge]
                - table[top, left + edge]
                - table[top + edge, left]
                + table[top, left]
            )
    return corners[counts / edge**3 >= least]


def quotas(counts: Sequence[int], total: int | None) -> list[int]:
    """How many each tomogram keeps: equal shares, as far as the small ones can fill them."""
    kept, left = list(counts), sum(counts) if total is None else total
    for place, index in enumerate(sorted(range(len(counts)), key=counts.__getitem__)):
        kept[index] = min(counts[index], left // (len(counts) - place))
        left -= kept[index]
    return kept


def split_corners(
    corners: np.ndarray,
    quota: int,
    settings: Cutting,
    seed: int,
    fullness: np.ndarray | None = None,
) -> dict[Split, np.ndarray]:
    """At most `quota` of a tomogram's corners, for fitting and for validation, each in C order.

    `fullness` is how much specimen each subtomogram holds.
    """
    fraction = settings.val_fraction
    if settings.val_split == "region":
        wanted = math.ceil(min(quota, len(corners)) * fraction)
        validates, fits = _regions(corners, settings.stored_edge, wanted, fullness)
    else:
        validates = np.zeros(len(corners), bool)
        validates[
            random.Random(seed).sample(range(len(corners)), math.ceil(len(corners) * fraction))
        ] = True
        fits = ~validates
    if quota >= len(corners):
        return {"fitting": corners[fits], "val": corners[validates]}
    rng = np.random.default_rng([seed, *corners.sum(axis=0)])
    val_quota = math.ceil(quota * fraction) if quota > 1 else 0
    val = _thinned(corners[validates], val_quota, rng)
    return {"fitting": _thinned(corners[fits], quota - len(val), rng), "val": val}


def _thinned(corners: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    return corners[np.sort(rng.permutation(len(corners))[:count])]


def _regions(
    corners: np.ndarray, edge: int, wanted: int, fullness: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Validation subtomograms on the specimen where they cost least, and those clear of them."""
    options = []
    places = [*_CORNERS, *([] if fullness is None else _EDGES)]
    held = np.ones(len(corners)) if fullness is None else fullness
    enough = _FULL_ENOUGH * (held**2).sum() / max(held.sum(), 1e-9)
    for place in places if wanted else ():
        anchor = corners[:, 1:].min(axis=0) + np.ptp(corners[:, 1:], axis=0) * place
        position = abs(corners[:, 1:] - anchor)
        order = np.lexsort((-held, position.sum(axis=1), position.max(axis=1)))
        for count in {wanted, max(wanted // 2, 1), 1}:
            validates = np.isin(np.arange(len(corners)), order[:count])
            low, high = corners[validates].min(axis=0), corners[validates].max(axis=0)
            fits = ((corners + edge <= low) | (corners >= high + edge)).any(axis=1)
            if fits.any():
                affordable = fits.mean() >= 0.7
                full = min(held[validates].min(), enough)
                merits = affordable, full * affordable, count * affordable, fits.sum()
                options.append((merits, (validates, fits)))
    if not options:
        return np.zeros(len(corners), bool), np.ones(len(corners), bool)
    validates, fits = max(options, key=lambda option: option[0])[1]
    # Those above and below the chosen ones often cost no further fitting subtomogram.
    spare = np.flatnonzero(~validates & ~fits & (held >= enough / 2))
    for index in spare[np.argsort(-held[spare], kind="stable")][:_MOST_SPARE]:
        if validates.sum() < wanted and (abs(corners[fits] - corners[index]).max(1) >= edge).all():
            validates[index] = True
    return validates, fits
