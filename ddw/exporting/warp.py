"""Warp: denoised/NAME_10.00Apx.mrc, beside reconstruction/."""

from collections.abc import Sequence
from pathlib import Path

from ddw.exporting.item import Copy, Item, Layout
from ddw.settings.handover import ExportSettings


def layout(items: Sequence[Item], settings: ExportSettings) -> Layout:
    folder = Path(settings.output_dir) / "denoised"
    copies = [
        Copy(one, folder / f"{one.name}_{one.known_voxel_size('Warp'):.2f}Apx.mrc", one.placement)
        for one in items
    ]
    return Layout(copies, f"They are in {folder}.")
