"""Restored tomograms as arrays that read only the voxels that are asked for."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ddw.console import Console
from ddw.errors import InputError
from ddw.events import listening, warn
from ddw.formats.names import is_zarr, stem_of
from ddw.layout import Project
from ddw.physics.view import View
from ddw.project.results import Result, read_results, result_at
from ddw.project.run_record import RunRecord
from ddw.project.stamps import is_restored
from ddw.storage.remote import Destination, absolute
from ddw.tomograms.examine import require_same_shape
from ddw.volumes.source import VoxelSource, open_source


@dataclass(frozen=True)
class LazyVolume:
    """Slice it like a numpy array. Its axes are those of its file, and two halves give their mean.

    Voxel `i` lies at `start + i * step` of the input files, in their voxels, along each axis.
    """

    _sources: tuple[VoxelSource, ...]
    voxel_size_angstrom: float | None
    start: tuple[int, ...] = (0, 0, 0)
    step: float = 1.0
    beam_axis: str | None = None  # "z", "y" or "x", if a project has recorded it
    tilt_axis: str | None = None

    dtype = np.dtype(np.float32)
    ndim = 3

    @property
    def shape(self) -> tuple[int, ...]:
        return self._sources[0].shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def halves(self) -> list["LazyVolume"]:
        """Both, or only this volume if it has none."""
        return [replace(self, _sources=(source,)) for source in self._sources]

    def __getitem__(self, key: Any) -> np.ndarray:
        parts = list(key) if isinstance(key, tuple) else [key]
        gap = parts.index(...) if ... in parts else len(parts)
        parts[gap : gap + 1] = [slice(None)] * (3 - len(parts) + (... in parts))
        picks = [range(length)[part] for length, part in zip(self.shape, parts, strict=True)]
        spans = [pick if isinstance(pick, range) else range(pick, pick + 1) for pick in picks]
        if not all(spans):
            return np.broadcast_to(np.float32(0), self.shape)[key]
        box = [range(min(span), max(span) + 1) for span in spans]
        block = sum(source.read(box) for source in self._sources) / len(self._sources)
        steps = (slice(None, None, pick.step) if isinstance(pick, range) else 0 for pick in picks)
        return np.asarray(block)[tuple(steps)]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[...], dtype)


@dataclass(frozen=True)
class RestoredTomogram:
    name: str
    path: Path
    project_dir: Path | None = None  # None for a file that no project has recorded
    _result: Result | None = None

    def volumes(self) -> dict[str, LazyVolume]:
        """Those of "input", "result", "mask" and "confidence" that exist, in this order."""
        own, result = open_source(self.path), self._result
        if not (result and self.project_dir):
            kind = "result" if is_restored(Destination(self.path)) else "input"
            return {kind: LazyVolume((own,), own.voxel_size or None)}
        project, record, volumes = Project(self.project_dir), result.tomogram, {}
        size, beam, tilt = record.voxel_size, "zyx"[record.axes.beam], "zyx"[record.axes.tilt]

        def placed(sources: tuple[VoxelSource, ...], kind: str) -> LazyVolume:
            """An input, and a mask that a user drew on it, show more than the result's view."""
            shape, view = sources[0].shape, record.view
            require_same_shape(sources[0], sources[-1])
            if kind == "input" or shape != own.shape:
                if view.shape(shape) != own.shape:
                    raise InputError(f"{sources[0].path} no longer has the size of the tomogram.")
                view = View()
            start = tuple(span.start for span in view.spans(shape))
            voxel = size * view.factor / record.view.factor
            return LazyVolume(sources, voxel or None, start, view.factor, beam, tilt)

        with listening(Console(silent=True)):
            for kind, files in self._files(project, result):
                try:
                    sources = tuple(open_source(file, project.staging) for file in files)
                    volumes[kind] = placed(sources, kind)
                except InputError as error:
                    warn(f"The {kind} of {self.name} is left out. {error}")
        return volumes

    def _files(self, project: Project, result: Result) -> Iterator[tuple[str, list[str]]]:
        record, run = result.tomogram, RunRecord.of(project)
        yield "input", record.files
        yield "result", [result.output]
        for fitted, mask in zip(run.tomograms, run.masks, strict=False) if run else ():
            key = "digests" if fitted.digests and record.digests else "short_name"
            if fitted.view == record.view and getattr(fitted, key) == getattr(record, key):
                yield "mask", [absolute(mask, project.masks)]
        if result.confidence:
            yield "confidence", [str(self.path.with_name(result.confidence))]


def open_results(path: str | os.PathLike[str]) -> list[RestoredTomogram]:
    """The tomograms of a project's folder, or the one in an MRC or Zarr file. Reads no voxels.

    ddw.open_results("project")[0].volumes()["result"][100]  # one section
    """
    path = Path(os.path.abspath(os.path.expanduser(path)))
    if not path.is_dir() or is_zarr(path.name):
        open_source(path)
        for project in map(Project, path.parents):
            if project.result_records.is_dir() and (result := result_at(project, path)):
                return [_recorded(project, result)]
        return [RestoredTomogram(stem_of(path.name), path)]
    with listening(Console(silent=True)):
        results = read_results(Project(path))
    if not results:
        raise InputError(
            f"{path} has no restored tomograms. Give the --project-dir of `ddw run`, or one volume."
        )
    return [_recorded(Project(path), result) for result in results]


def _recorded(project: Project, result: Result) -> RestoredTomogram:
    name = result.tomogram.short_name + result.tomogram.view.tag
    return RestoredTomogram(name, Path(result.output), project.root, result)
