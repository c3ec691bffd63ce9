"""RELION 5: tomograms/rec_NAME.mrc, and the job's tomograms.star with one more column."""

import os
from collections.abc import Sequence
from pathlib import Path

from ddw.errors import InputError, SettingsError, StorageError
from ddw.events import warn
from ddw.exporting.layout import Copy, Layout, series_name
from ddw.exporting.star_column import quoted, with_column
from ddw.formats.text import read_text
from ddw.formats.tomogram_list import HALVES, NAME, SERIES, WHOLE, TomogramList, name_of
from ddw.project.results import Result
from ddw.settings.export import ExportSettings

DENOISED = "rlnTomoReconstructedTomogramDenoised"

_MARK = "# Written by ddw export\n"


def layout(results: Sequence[Result], settings: ExportSettings) -> Layout:
    root = Path(os.path.abspath(settings.output_dir))
    path = root / "tomograms.star"
    if os.path.lexists(path) and not read_text(path).startswith(_MARK):
        raise StorageError(f"{path} was not written by `ddw export`. Choose another --output-dir.")
    source = Path(settings.star) if settings.star else _listing_beside(results)
    copies, text = _added(results, source, root) if source else _made_anew(results, root)
    return Layout(copies, f"Give {path} to RELION.", {path: _MARK + text.removeprefix(_MARK)})


def _listing_beside(results: Sequence[Result]) -> Path | None:
    """JOB/tomograms/rec_NAME_half1.mrc is listed in JOB/tomograms.star."""
    folders = {Path(result.tomogram.files[0]).parent for result in results}
    stars = {folder.parent / "tomograms.star" for folder in folders if folder.name == "tomograms"}
    found = sorted(filter(os.path.isfile, stars))
    if len(found) > 1:
        raise SettingsError(f"Both {found[0]} and {found[1]} list tomograms. Choose with --star.")
    return found[0] if found else None


def _added(results: Sequence[Result], source: Path, root: Path) -> tuple[list[Copy], str]:
    listing, copies, cells = TomogramList.read(source), [], {}
    for result in results:
        if result.tomogram.view.resamples:
            warn(f"{result.output} is left out: its voxel size is not the one in {source}.")
            continue
        row = listing.row(result.tomogram.files[0])
        if NAME not in row:
            raise InputError(f"{source} has no {NAME}. Give RELION's tomograms.star with --star.")
        copies.append(copy := _copy(result, name_of(row), root))
        # RELION's paths start at its project, so that the project can be moved.
        inside = copy.path.is_relative_to(listing.root) and _is_relative(listing)
        cells[row[NAME].text] = str(copy.path.relative_to(listing.root) if inside else copy.path)
    others = [name_of(row) for row in listing.rows if NAME in row and row[NAME].text not in cells]
    if copies and others:
        warn(f"{len(others)} tomogram(s) of {source} have no result here, such as {others[0]}.")
    return copies, with_column(source, read_text(source), NAME, DENOISED, cells)


def _is_relative(listing: TomogramList) -> bool:
    """With only absolute paths, a STAR file does not show where its project is."""
    cells = (
        row[one].text for row in listing.rows for one in (*HALVES, WHOLE, SERIES) if one in row
    )
    return not all(map(os.path.isabs, cells))


def _made_anew(results: Sequence[Result], root: Path) -> tuple[list[Copy], str]:
    warn(
        "No tomograms.star was found beside the halves, so the new one only names the volumes. "
        "For RELION's jobs, give the reconstruction job's file with --star."
    )
    copies = [_copy(result, series_name(result), root) for result in results]
    halves = HALVES if all(len(result.tomogram.files) == 2 for result in results) else ()
    cells = [
        [series_name(one.result), *one.result.tomogram.files[: len(halves)], str(one.path)]
        for one in copies
    ]
    rows = [" ".join(map(quoted, row)) for row in cells]
    labels = [f"_{label} #{n}" for n, label in enumerate((NAME, *halves, DENOISED), 1)]
    lines = ["", "data_global", "", "loop_", *labels, *dict.fromkeys(rows)]
    return copies, "\n".join(lines) + "\n"


def _copy(result: Result, name: str, root: Path) -> Copy:
    return Copy(result, root / "tomograms" / f"rec_{name}.mrc")
