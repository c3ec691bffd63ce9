"""Restoring one tomogram. Whatever can fail goes through the world, so all ranks fail together."""

import time
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np

from ddw.distributed.world import World
from ddw.errors import DdwError, Rejected
from ddw.inference.restorer import Restorer
from ddw.models.model import Model
from ddw.project.results import Result, record_result
from ddw.project.stamps import Stamp, hashed
from ddw.refining.choices import check_choices
from ddw.refining.naming import Part, companion_names, longer_names, parts_asked
from ddw.refining.restoration import Restoration
from ddw.refining.result_files import ResultFiles
from ddw.settings.groups import flag
from ddw.settings.stages import Refining
from ddw.storage.atomic import check_name, check_space
from ddw.storage.lease import Lease, leased
from ddw.storage.remote import Destination
from ddw.tomograms.record import MadeFrom, TomogramRecord
from ddw.tomograms.tomogram import Tomogram
from ddw.version import VERSION
from ddw.volumes.mrc_sink import check_precision
from ddw.volumes.sink import gathered, sink_at
from ddw.volumes.source import open_source

CLAIMS = ".ddw-claims"

# With the model and the tomogram, these options decide the voxels of a result.
_OPTIONS = (
    *("recompute_normalization", "standardize_full_tomos", "output_dtype"),
    *("erase_beads", "fill_wedge", "strength", "invert_contrast"),
)


@dataclass(frozen=True)
class Outcome:
    name: str
    status: Literal["refined", "up to date", "skipped", "failed"]
    detail: str  # the output, or the error
    volume: np.ndarray | None = None
    error: DdwError | None = None
    tomogram: Tomogram | None = None  # with its statistics, if it had to be measured
    companions: tuple["Outcome", ...] = ()  # the separate halves, and the confidence map


@dataclass(frozen=True)
class Refiner:
    settings: Refining
    world: World
    model: Model
    restorer: Restorer
    checkpoint: str
    digest: str

    def made_from(self, tomogram: TomogramRecord) -> MadeFrom:
        """A result is up to date for as long as this stays equal."""
        return tomogram.made_from | {
            "header": tomogram.model_dump(mode="json", include={"placement"}),
            "model": self.digest,
            "tiles": list(self.restorer.tiling.effect),
            **{flag(name): getattr(self.settings, name) for name in _OPTIONS},
        }

    def to_memory(self, tomogram: Tomogram, title: str) -> Outcome:
        check_choices(tomogram, self.settings)
        tomogram, outcomes = tomogram.measured(self.world), []
        for part in parts_asked(self.settings):
            made = Restoration(tomogram, part, self.model, self.restorer)
            with closing(made.slabs(title)) as slabs:
                volume = gathered(slabs, tomogram.axes, self.world)
            self.world.on_rank_zero(tomogram.require_unchanged)
            if fault := made.fault():
                raise DdwError(fault)
            outcomes.append(Outcome(made.tomogram.name, "refined", "", volume))
        return replace(outcomes[0], companions=tuple(outcomes[1:]))

    def to_folder(self, tomogram: Tomogram, folder: Destination, name: str, title: str) -> Outcome:
        """Under this name, or under a longer one if this is another tomogram's."""
        check_choices(tomogram, self.settings)
        world, names = self.world, longer_names(name, tomogram)
        while True:
            name = next(names)
            for one in (name, *companion_names(name, self.settings)):
                check_name(one, tomogram.name)
            claim = partial(leased, folder.local / CLAIMS / name, str(folder / name))
            with world.holding(claim) as lease:
                digests = world.on_rank_zero(partial(self._known_digests, tomogram, folder, name))
                tomogram = tomogram if digests else tomogram.measured(world)
                files = self._files(TomogramRecord.of(tomogram, digests), folder, name)
                if not world.on_rank_zero(files.belong_to_another):
                    return self._brought_up_to_date(tomogram, files, lease, title)

    def _files(self, record: TomogramRecord, folder: Destination, name: str) -> ResultFiles:
        return ResultFiles(folder, name, record, self.made_from(record), self.settings.project)

    def _known_digests(self, tomogram: Tomogram, folder: Destination, name: str) -> tuple[str, ...]:
        """Those in the result's stamp, if that spares reading a tomogram with nothing to do."""
        stamp = Stamp.on(folder / name)
        if tomogram.is_measured or not stamp or stamp.fingerprint != _fingerprint(tomogram):
            return ()
        files = self._files(TomogramRecord.of(tomogram, stamp.digests), folder, name)
        return () if self._due(files) else stamp.digests

    def _due(self, files: ResultFiles) -> list[Part]:
        """Without --resume, all but what a command started beside this one has just written."""

        def is_kept(part: Part) -> bool:
            may_stay = self.settings.resume or self.world.written_meanwhile(files.file(part).local)
            return may_stay and files.is_current(part)

        return [part for part in parts_asked(self.settings) if not is_kept(part)]

    def _brought_up_to_date(
        self, tomogram: Tomogram, files: ResultFiles, lease: Lease | None, title: str
    ) -> Outcome:
        world, outcomes = self.world, []
        due = world.on_rank_zero(lambda: self._due(files))
        for part in parts_asked(self.settings):
            began, file = time.monotonic(), files.file(part)
            if part in due:
                tomogram = tomogram.measured(world)
                self._write(tomogram, files, part, lease, title)
            if part in ("result", "confidence"):
                seconds = time.monotonic() - began if part == "result" and part in due else None
                world.on_rank_zero(partial(self._record, files, seconds))
            wanted = self.settings.return_tomos and world.is_rank_zero
            volume = open_source(file.local).read() if wanted and file.retrieve() else None
            status: Literal["refined", "up to date"] = "refined" if part in due else "up to date"
            source = tomogram.files[part == "half2"]
            outcomes.append(Outcome(source, status, str(file), volume, tomogram=tomogram))
        return replace(outcomes[0], companions=tuple(outcomes[1:]))

    def _write(
        self, tomogram: Tomogram, files: ResultFiles, part: Part, lease: Lease | None, title: str
    ) -> None:
        world, dtype, path = self.world, self.settings.output_dtype, files.file(part).local
        made = Restoration(tomogram, part, self.model, self.restorer)
        stamp = files.stamp(_fingerprint(tomogram))
        labels = [f"ddw {VERSION}, checkpoint {self.digest}", *stamp.labels, *made.labels]
        sink = sink_at(path, tomogram.shape, tomogram.axes, tomogram.placement, labels, dtype)
        if part != "confidence":
            check_precision(dtype, made.tomogram.statistics.moments[0], path)
        world.on_rank_zero(tomogram.require_unchanged)
        world.on_rank_zero(lambda: check_space(files.folder.local, sink.size, path.name))
        with closing(made.slabs(title)) as slabs:
            written = sink.write(slabs, world, lease.folder if lease else None)
        fault = made.fault()
        name = f"{path.stem}_REJECTED{path.suffix}" if fault else path.name

        def commit() -> None:
            assert lease is not None
            lease.check()
            tomogram.require_unchanged()
            if part == "result" and not fault:
                files.clear_away()
            files.free_backup_name(name)
            written.commit(keep_old=True, name=name)
            (files.folder / name).publish(keep_old=True)

        world.on_rank_zero(commit)
        if fault:
            raise Rejected(f"{fault} The volume is kept as {files.folder / name}.")

    def _record(self, files: ResultFiles, seconds: float | None) -> None:
        if not files.project:
            return
        record, earlier = files.tomogram, files.earlier_result()
        if earlier and earlier.made_from == files.made_from and seconds is None:
            measured = {
                fact: getattr(earlier.tomogram, fact) for fact in ("scale", "beads", "slab")
            }
            record, seconds = record.model_copy(update=measured), earlier.seconds
        confidence = files.file("confidence").local.name
        result = Result(
            output=str(files.file().local.absolute()),
            tomogram=record,
            made_from=files.made_from,
            checkpoint=self.checkpoint,
            checkpoint_digest=self.digest,
            seconds=seconds,
            choices=self.settings.choices,
            confidence=confidence if files.is_current("confidence") else "",
        )
        record_result(files.project, result)


def _fingerprint(tomogram: Tomogram) -> str:
    view = tomogram.view
    return hashed([[mark for _, mark in tomogram.fingerprints], view.region, view.factor])
