"""The settings that `ddw run` chooses for cutting subtomograms, and what they will cost."""

import math
from collections.abc import Sequence
from typing import Any

from ddw.physics.resampling import resampling_factor
from ddw.recipes.base import Recipe
from ddw.settings.stages import enlarged
from ddw.tomograms.tomogram import Tomogram

_SMALLEST_BOX = 16
_SMALL_BOX = 32  # is never made smaller for the sake of validation
_LEAST_AREA = 5  # stored edges squared; in less, validation would take half of the tomogram
_STRIDE = 0.55  # of the stored edge, at most
_LEAST_GROWTH, _MOST_GROWTH = 0.72, 1.75  # a fit from random weights can use those too


def subtomo_options(
    tomograms: Sequence[Tomogram], recipe: type[Recipe], device_type: str, box: int | None
) -> dict[str, Any]:
    """Subtomograms that overlap by about half and reach both ends of the smallest tomogram.

    If the fit will resample them, they have about the usual edge afterwards, and no more voxels.
    """
    defaults = recipe.defaults[device_type]
    factor = max(resampling_factor(one.voxel_size, recipe.voxel_sizes) for one in tomograms)
    growth = min(max(factor, _LEAST_GROWTH), _MOST_GROWTH)
    shapes = [[len(span) for span in one.data_box] for one in tomograms]
    shape = [min(lengths) for lengths in zip(*shapes, strict=True)]
    sizes = range(_SMALLEST_BOX, round(defaults.subtomo_size * growth) + 1, 4)
    area = sum(height * width for _, height, width in shapes)
    room = min(*shape, max(math.sqrt(area / _LEAST_AREA), enlarged(_SMALL_BOX)))
    box = box or max((size for size in sizes if enlarged(size) <= room), default=_SMALLEST_BOX)
    edge, grown = enlarged(box), max(min(box / defaults.subtomo_size, growth), 1)
    steps = [math.ceil((length - edge) / (_STRIDE * edge)) for length in shape]
    return {
        "subtomo_size": box,
        "subtomo_extraction_strides": [
            max((length - edge) // count, edge // 4) if count > 0 else edge
            for length, count in zip(shape, steps, strict=True)
        ],
        "pad_before_subtomo_extraction": edge > min(shape),
        "max_subtomos": round(defaults.max_subtomos / grown**3),
        "val_split": "region",
    }


def disk_bytes(
    fitted: Sequence[Tomogram], tomograms: Sequence[Tomogram], subtomos: dict[str, Any]
) -> int:
    """At most: the subtomograms, two generations of filled ones, the masks and the results."""
    edge, strides = enlarged(subtomos["subtomo_size"]), subtomos["subtomo_extraction_strides"]
    count = sum(
        math.prod(
            max(length - edge, 0) // stride + 1
            for length, stride in zip(one.shape, strides, strict=True)
        )
        for one in fitted
    )
    voxels = [sum(math.prod(one.shape) for one in group) for group in (fitted, tomograms)]
    return min(count, subtomos["max_subtomos"]) * 16 * edge**3 + voxels[0] + 4 * voxels[1]
