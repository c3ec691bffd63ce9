"""Whether an export is inverted. Density is the rare, far side of a restored tomogram's values."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ddw.errors import SettingsError
from ddw.events import note
from ddw.exporting.item import Item
from ddw.settings.handover import ExportSettings
from ddw.volumes.source import VoxelSource
from ddw.volumes.volume import sample_boxes

_CLEAR_SKEW = 0.2  # restored lamellae and cells have more than 2


def to_invert(items: Sequence[Item], settings: ExportSettings) -> set[str]:
    """The outputs of those results whose export is inverted."""
    if settings.contrast != "auto" or settings.to != "warp":
        return {item.result.output for item in items if settings.contrast == "invert"}
    dark = not all(map(_is_warps, items)) and _halves_are_dark(items)
    return {item.result.output for item in items if dark != item.is_inverted}


def _halves_are_dark(items: Sequence[Item]) -> bool:
    """One answer for all, since the tomograms of a project were made alike."""
    some = items[:: len(items) // 9 + 1]
    skew = float(np.median([_skew(one.source) * (-1 if one.is_inverted else 1) for one in some]))
    if abs(skew) < _CLEAR_SKEW:
        raise SettingsError(
            "Warp expects bright density, and the results do not show which contrast they have. "
            "Give --contrast invert if membranes are dark in them, or else --contrast keep."
        )
    dark = (skew < 0) != some[0].is_inverted
    seen, done, other = ("dark", "inverted", "keep") if dark else ("bright", "kept", "invert")
    note(
        f"Density seems to be {seen} in the results, so their contrast is {done} for Warp. If "
        f"that is wrong, give --contrast {other} --overwrite."
    )
    return skew < 0


def _is_warps(item: Item) -> bool:
    """Then its halves have the contrast of Warp's other volumes, whichever that is."""
    return "reconstruction" in Path(item.result.files[0]).parts[-3:-1]


def _skew(source: VoxelSource) -> float:
    blocks = [source.read(box) for box in sample_boxes(source.shape, 128)]
    values = np.concatenate([(block - block.mean()).ravel() for block in blocks]).astype(float)
    return float((values * values * values).mean() / values.std() ** 3) if values.any() else 0.0
