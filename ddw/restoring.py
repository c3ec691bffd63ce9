"""`ddw.restore`. Like the commands, it imports torch only when it is called."""

from collections.abc import Callable
from os import PathLike
from typing import TYPE_CHECKING, Any

from ddw.console import Console

if TYPE_CHECKING:
    from numpy import ndarray


def restore(
    volume: Any,
    *,
    voxel_size_angstrom: float | None = None,
    model: str | PathLike[str] | None = None,
    gpu: int | None = None,
    on_progress: Callable[[float], None] | None = None,
    verbose: bool = False,
    **options: Any,
) -> "ndarray":
    """Restore an array with no fit, no project and no files. Returns a float32 array like it.

    ddw.restore(tomogram, voxel_size_angstrom=10)

    volume: A (z, y, x) array or tensor, or a pair of halves.
    model: A checkpoint or a project folder. Default: the general model.
    on_progress: Is called with the share of the work that is done.
    options: As for refine_tomogram: beam_axis, tilt_axis, tilt_range, fill_wedge, strength,
        erase_beads, precision, allow_uncorrelated and check_result.
    """
    from ddw.refining.in_memory import restore_arrays

    arrays = volume if isinstance(volume, list | tuple) and len(volume) == 2 else [volume]
    options |= {"voxel_size_angstrom": voxel_size_angstrom, "gpu": gpu}
    return restore_arrays(arrays, model, options, Console(not verbose), on_progress)
