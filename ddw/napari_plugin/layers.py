"""A tomogram's volumes as napari layers."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import ddw

LayerData = tuple[Any, dict[str, Any], str]

_OVERLAY = {"contrast_limits": (0, 1), "opacity": 0.4, "visible": False}
_LOOKS = {"mask": _OVERLAY | {"colormap": "green"}, "confidence": _OVERLAY | {"colormap": "magma"}}


def reader_for(path: str | list[str]) -> Callable[[str], list[LayerData]] | None:
    """None leaves a stack of files, or a folder that is no project, to napari's other readers."""
    if isinstance(path, list):
        return None
    try:
        tomograms = ddw.open_results(path)
    except ddw.InputError:
        if Path(path).is_dir():
            return None
        raise
    return lambda _: layers_of(tomograms, tomograms[0])


def layers_of(
    tomograms: list[ddw.RestoredTomogram], shown: ddw.RestoredTomogram
) -> list[LayerData]:
    """The first voxel of the input files lies at 0. The metadata lets the panel step on."""
    layers = []
    for kind, volume in shown.volumes().items():
        size = volume.voxel_size_angstrom or volume.step
        options = {
            "name": f"{shown.name} {kind}",
            "scale": (size,) * 3,
            "translate": np.multiply(volume.start, size / volume.step),
            "units": "angstrom" if volume.voxel_size_angstrom else "pixel",
            "axis_labels": ("z", "y", "x"),
            "rgb": False,
            "metadata": {"ddw_tomograms": tomograms, "ddw_tomogram": shown, "ddw_kind": kind},
        }
        looks = _LOOKS.get(kind) or {"contrast_limits": contrast_limits(volume)}
        layers.append((volume, options | looks, "image"))
    return layers


def contrast_limits(volume: Any) -> tuple[float, float]:
    """From the middle section, without its extremes, which may be gold."""
    low, high = np.percentile(volume[volume.shape[0] // 2], (0.2, 99.8))
    return float(low), float(high if high > low else low + 1)
