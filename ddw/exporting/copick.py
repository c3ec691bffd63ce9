"""copick: ExperimentRuns/RUN/VoxelSpacing10.000/TYPE.zarr, and a config that opens the folder."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

from ddw.exporting.layout import Copy, Layout, known_voxel_size, series_name
from ddw.formats.mrc import Placement
from ddw.project.results import Result
from ddw.settings.export import ExportSettings
from ddw.storage.extras import require_extra


def layout(results: Sequence[Result], settings: ExportSettings) -> Layout:
    require_extra("zarr", "--to copick")
    root, copies = Path(os.path.abspath(settings.output_dir)), []
    for result in results:
        size = round(known_voxel_size(result, "copick"), 3)
        folder = root / "ExperimentRuns" / series_name(result) / f"VoxelSpacing{size:.3f}"
        # copick counts positions from the first voxel, so the header's origin is left out.
        copies.append(Copy(result, folder / f"{settings.tomo_type}.zarr", Placement((size,) * 3)))
    config = {
        "config_type": "filesystem",
        "name": root.name,
        "description": "Tomograms restored by ddw.",
        "pickable_objects": [],
        "overlay_root": f"local://{root}",
        "overlay_fs_args": {"auto_mkdir": True},
    }
    path = root / "copick_config.json"
    documents = {} if os.path.lexists(path) else {path: json.dumps(config, indent=2) + "\n"}
    return Layout(copies, f"Open {path} in copick.", documents)
