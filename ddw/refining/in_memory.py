"""What `ddw.restore` does: arrays become a tomogram, which is refined like any other."""

from collections.abc import Callable, Sequence
from os import PathLike
from typing import Any

import numpy as np
import torch

from ddw.distributed import gpus
from ddw.distributed.world import World
from ddw.errors import SettingsError
from ddw.events import Advance, Event, Listener, listening
from ddw.models.general import SHIPPED_WEIGHTS
from ddw.refining.stage import raise_failures, refine_all
from ddw.settings.config import checked
from ddw.settings.stages import RefineSettings
from ddw.tomograms.opening import open_tomogram
from ddw.volumes.arrays import ArraySource

_OPTIONS = {"voxel_size_angstrom", "gpu", "precision", "beam_axis", "tilt_axis", "tilt_range"}
_OPTIONS |= {"fill_wedge", "strength", "erase_beads", "allow_uncorrelated", "check_result"}


def restore_arrays(
    arrays: Sequence[Any],
    model: str | PathLike[str] | None,
    options: dict[str, Any],
    console: Listener,
    on_progress: Callable[[float], None] | None,
) -> np.ndarray:
    if unknown := sorted(options.keys() - _OPTIONS):
        raise SettingsError(
            f"ddw.restore takes no {unknown[0]}. Its options are {', '.join(sorted(_OPTIONS))}."
        )
    names = ["volume"] if len(arrays) == 1 else ["volume[0]", "volume[1]"]
    given = {name: value for name, value in options.items() if value is not None}
    given |= dict(zip(("tomo0_files", "tomo1_files"), names, strict=False))
    given |= {"model_checkpoint_file": str(model or SHIPPED_WEIGHTS), "return_tomos": True}
    settings = checked(RefineSettings, given | {"single": len(arrays) == 1})
    sources = [ArraySource.of(*one) for one in zip(arrays, names, strict=True)]

    def listener(event: Event) -> None:
        if not (on_progress and isinstance(event, Advance)):
            console(event)
        elif event.fraction is not None:
            on_progress(event.fraction)

    if len(settings.gpu) > 1:
        raise SettingsError("ddw.restore uses one GPU. Give one, or call ddw.refine_tomogram.")
    world = World(device=torch.device(f"cuda:{settings.gpu[0]}" if settings.gpu else "cpu"))
    if settings.gpu:
        gpus.take(world.device)
    with listening(listener):
        tomogram = open_tomogram(settings, 0, settings.staging_dir, sources=sources)
        outcomes = refine_all([names], lambda _: tomogram, settings, world)
        raise_failures(outcomes)
    assert outcomes[0].volume is not None
    return outcomes[0].volume
