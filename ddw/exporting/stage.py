"""export: check every name first, then write the volumes, and last the files that list them."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from ddw.distributed.signals import interruptible
from ddw.distributed.world import World
from ddw.errors import InputError, SettingsError, StorageError
from ddw.events import Progress, note, warn
from ddw.exporting import copick, relion, warp
from ddw.exporting.contrast import to_invert
from ddw.exporting.layout import Copy
from ddw.exporting.selection import selected
from ddw.formats.mrc import Moments, Placement
from ddw.layout import Project
from ddw.project.results import Result, read_results
from ddw.settings.export import ExportSettings
from ddw.storage.atomic import check_name, check_space, make_folder, write_file
from ddw.storage.lease import leased
from ddw.volumes.sink import VoxelSink, sink_at
from ddw.volumes.source import open_source
from ddw.volumes.volume import Axes, Volume, slabs

_LAYOUTS = {"relion": relion.layout, "warp": warp.layout, "copick": copick.layout}
_LABEL = "ddw export"


def export(settings: ExportSettings) -> list[str]:
    """Returns where the volumes are."""
    root, results = Path(settings.output_dir), _results(settings)
    layout = _LAYOUTS[settings.to](results, settings)
    copies = _one_for_each_name(layout.copies, settings)
    outputs = to_invert(results, settings)
    copies = [replace(one, inverted=one.result.output in outputs) for one in copies]
    with interruptible(), leased(root / ".ddw-export", str(root)) as lease:
        due = [copy for copy in copies if _is_due(copy, settings.overwrite)]
        check_space(root, sum(_sink(copy).size for copy in due), "the export")
        with Progress("Exporting") as progress:
            for index, copy in enumerate(due):
                progress.show(index / len(due))
                make_folder(copy.path.parent)
                shared = copy.path.parent.stat().st_dev == lease.folder.stat().st_dev
                workspace = lease.folder if shared else None
                _sink(copy).write(_slabs(copy), World(), workspace).commit()
        for path, text in layout.documents.items():
            if not (path.exists() and path.read_bytes() == os.fsencode(text)):
                write_file(path, os.fsencode(text), keep_old=True)
    kept = len(copies) - len(due)
    note(f"Exported {len(due)} tomogram(s); {kept} were up to date. {layout.advice}")
    return [str(copy.path) for copy in copies]


def _results(settings: ExportSettings) -> list[Result]:
    project, results = Project(Path(settings.project_dir)), []
    for result in selected(read_results(project), project, settings):
        tomogram = result.tomogram
        if tomogram.view.crops:
            warn(f"{result.output} is left out: positions in a --region are not the tomogram's.")
            continue
        if tomogram.axes.beam != 0:
            warn("The beam is not along z in the results. They are exported with their own axes.")
        size = {"voxel_size": settings.voxel_size_angstrom or tomogram.voxel_size}
        results.append(result.model_copy(update={"tomogram": tomogram.model_copy(update=size)}))
    if not results:
        raise InputError(
            f"{settings.project_dir} has no whole restored tomograms. Check --project-dir, or run "
            "`ddw run` first."
        )
    return results


def _one_for_each_name(copies: Sequence[Copy], settings: ExportSettings) -> list[Copy]:
    """Of one tomogram's results at several voxel sizes, a layout may have room for the newest."""
    if not copies:
        raise InputError(f"No result in {settings.project_dir} is of use to {settings.to}.")
    taken: dict[Path, Result] = {}
    for copy in sorted(copies, key=lambda copy: -copy.result.recorded):
        own, other = copy.result, taken.setdefault(copy.path, copy.result)
        check_name(copy.path.name, own.output)
        if other.tomogram.files != own.tomogram.files:
            raise SettingsError(
                f"{other.output} and {own.output} would both become {copy.path}. Move one of them "
                "away, or give each tomogram's halves a name of their own."
            )
    return [copy for copy in copies if taken[copy.path] is copy.result]


def _is_due(copy: Copy, overwrite: bool) -> bool:
    """Refuses to replace a file that is not an export, whatever the options say."""
    if not os.path.lexists(copy.path):
        return True
    labels: Sequence[str] = ()
    with suppress(InputError):
        labels = open_source(copy.path).labels
    if _stamp(copy) in labels:
        return False
    # Programs that change a volume keep its labels and add their own.
    if not (labels and labels[-1].startswith(_LABEL)):
        raise StorageError(
            f"{copy.path} was not written by `ddw export`. Move it away, or choose another "
            "--output-dir."
        )
    if not overwrite:
        raise StorageError(f"{copy.path} is an export of another result. Give --overwrite.")
    return True


def _stamp(copy: Copy) -> str:
    facts = open_source(copy.result.output).fingerprint(), _placement(copy)
    digest = hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
    return f"{_LABEL} {digest}{', contrast inverted' * copy.inverted}"


def _sink(copy: Copy) -> VoxelSink:
    source = open_source(copy.result.output)
    labels = [*source.labels[:9], _stamp(copy)]
    return sink_at(copy.path, source.shape, Axes(), _placement(copy), labels)


def _placement(copy: Copy) -> Placement:
    own = open_source(copy.result.output).placement
    return copy.placement or own.with_voxel_size(copy.result.tomogram.voxel_size)


def _slabs(copy: Copy) -> Iterator[tuple[int, Tensor]]:
    """Inverting about the mean keeps the mean and the deviation."""
    volume = Volume(open_source(copy.result.output), Axes())
    boxes = [(range(volume.shape[0]), y, range(volume.shape[2])) for y in slabs(volume.shape)]
    parts = (Moments.of(volume.read(box).numpy()) for box in boxes if copy.inverted)
    mean = sum(parts, Moments()).mean
    for box in boxes:
        slab = volume.read(box)
        yield box[1].start, slab.neg_().add_(2 * mean) if copy.inverted else slab
