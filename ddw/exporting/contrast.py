"""Whether an export is inverted. Density is the rare, far side of a restored tomogram's values."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from ddw.errors import SettingsError
from ddw.events import note
from ddw.project.results import Result
from ddw.settings.export import ExportSettings
from ddw.tomograms.cells import local_mean
from ddw.volumes.source import open_source
from ddw.volumes.volume import sample_boxes, whole_box

_REACH = 12  # voxels
_CLEAR_SKEW = 0.2  # restored lamellae and cells have more than 2


def to_invert(results: Sequence[Result], settings: ExportSettings) -> set[str]:
    """The outputs of those results whose export is inverted."""
    if settings.contrast != "auto" or settings.to != "warp":
        return {result.output for result in results if settings.contrast == "invert"}
    dark = not all(map(_is_warps, results)) and _halves_are_dark(results)
    return {result.output for result in results if dark != _is_inverted(result)}


def _halves_are_dark(results: Sequence[Result]) -> bool:
    """One answer for all, since the tomograms of a project were made alike."""
    some = results[:: len(results) // 9 + 1]
    skew = float(np.median([_skewness(one) * (-1 if _is_inverted(one) else 1) for one in some]))
    if abs(skew) < _CLEAR_SKEW:
        raise SettingsError(
            "Warp expects bright density, and the results do not show which contrast they have. "
            "Give --contrast invert if membranes are dark in them, or else --contrast keep."
        )
    dark = (skew < 0) != _is_inverted(some[0])
    seen, done, other = ("dark", "inverted", "keep") if dark else ("bright", "kept", "invert")
    note(
        f"Density seems to be {seen} in the results, so their contrast is {done} for Warp. If "
        f"that is wrong, give --contrast {other} --overwrite."
    )
    return skew < 0


def _is_inverted(result: Result) -> bool:
    """Against its halves."""
    return bool(result.choices.get("invert_contrast"))


def _is_warps(result: Result) -> bool:
    """Then its halves have the contrast of Warp's other volumes, whichever that is."""
    return "reconstruction" in Path(result.tomogram.files[0]).parts[-3:-1]


def _skewness(result: Result) -> float:
    source = open_source(result.output)
    blocks = map(source.read, sample_boxes(whole_box(source.shape), 128))
    values = np.concatenate([[0.0], *map(_detail, blocks)])
    return float((values * values * values).mean() / values.std() ** 3) if values.any() else 0.0


def _detail(block: np.ndarray) -> np.ndarray:
    """Without its background. Voxels that equal their neighbours along two axes are padding."""
    flat = np.zeros(block.shape, np.int8)
    for axis in range(3):
        flat += (block == np.roll(block, 1, axis)) | (block == np.roll(block, -1, axis))
    held, values = torch.from_numpy(flat < 2), torch.from_numpy(block - block.mean())
    around = local_mean(values * held, _REACH) / local_mean(held.float(), _REACH)
    return (values - around)[held].numpy()
