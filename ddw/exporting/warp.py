"""Warp: denoised/NAME_10.00Apx.mrc, beside reconstruction/."""

from collections.abc import Sequence
from pathlib import Path

from ddw.exporting.layout import Copy, Layout, known_voxel_size, series_name
from ddw.project.results import Result
from ddw.settings.export import ExportSettings


def layout(results: Sequence[Result], settings: ExportSettings) -> Layout:
    folder = Path(settings.output_dir) / "denoised"
    copies = [
        Copy(one, folder / f"{series_name(one)}_{known_voxel_size(one, 'Warp'):.2f}Apx.mrc")
        for one in results
    ]
    return Layout(copies, f"They are in {folder}.")
