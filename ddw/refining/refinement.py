"""Restoring one tomogram. Whatever can fail goes through the world, so all ranks fail together."""

import time
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np

from ddw.distributed.world import World
from ddw.errors import DdwError, Rejected
from ddw.events import note
from ddw.inference.restorer import Restorer
from ddw.project.reports import mark_outdated
from ddw.project.results import Result, record_result, result_at
from ddw.project.stamps import Stamp, hashed, is_restored
from ddw.refining.choices import check_choices
from ddw.refining.naming import confidence_name, half_names, longer_names
from ddw.refining.replacing import belongs_to_another, free_backup_name, place_of, set_aside
from ddw.refining.restoration import Restoration
from ddw.settings.groups import flag
from ddw.settings.stages import Refining
from ddw.storage.atomic import check_name, check_space
from ddw.storage.lease import Lease, leased
from ddw.storage.remote import Destination
from ddw.tomograms.record import MadeFrom, TomogramRecord, differences
from ddw.tomograms.tomogram import Tomogram
from ddw.version import VERSION
from ddw.volumes.sink import check_precision, gathered, sink_at
from ddw.volumes.source import open_source

CLAIMS = ".ddw-claims"

# With the model and the tomogram, these options decide the voxels of a result.
_OPTIONS = (
    *("recompute_normalization", "standardize_full_tomos", "output_dtype"),
    *("erase_beads", "fill_wedge", "strength", "invert_contrast"),
)

Part = Literal["result", "half1", "half2", "confidence"]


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
    restorer: Restorer
    checkpoint: str
    digest: str
    kind: Part = "result"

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
        for part in self._parts():
            made = replace(self, kind=part)._restoration(tomogram)
            volume = gathered(made.slabs(title), tomogram.axes, self.world)
            self.world.on_rank_zero(tomogram.require_unchanged)
            if fault := made.fault():
                raise DdwError(fault)
            outcomes.append(Outcome(made.tomogram.name, "refined", "", volume))
        return replace(outcomes[0], companions=tuple(outcomes[1:]))

    def to_folder(self, tomogram: Tomogram, folder: Destination, name: str, title: str) -> Outcome:
        """Under this name, or under a longer one if this is another tomogram's."""
        check_choices(tomogram, self.settings)
        world, names = self.world, longer_names(name, tomogram)
        while name := next(names):
            for part in self._parts():
                check_name(_names(name)[part], tomogram.name)
            file = folder / name
            with world.holding(partial(leased, folder.local / CLAIMS / name, str(file))) as lease:
                digests = world.on_rank_zero(partial(self._known_digests, tomogram, folder, name))
                tomogram = tomogram if digests else tomogram.measured(world)
                record = TomogramRecord.of(tomogram, digests)
                taken = partial(belongs_to_another, file, record, self.settings.project)
                if not world.on_rank_zero(taken):
                    return self._brought_up_to_date(tomogram, record, folder, name, lease, title)
        raise AssertionError("the names never run out")

    def _parts(self) -> list[Part]:
        halves: list[Part] = ["half1", "half2"] if self.settings.separate_halves else []
        confidence: list[Part] = ["confidence"] if self.settings.confidence_map else []
        return ["result", *halves, *confidence]

    def _known_digests(self, tomogram: Tomogram, folder: Destination, name: str) -> tuple[str, ...]:
        """Those in the result's stamp, if that spares reading a tomogram with nothing to do."""
        stamp = Stamp.on(folder / name)
        if tomogram.is_measured or not stamp or stamp.fingerprint != _fingerprint(tomogram):
            return ()
        due = self._due(TomogramRecord.of(tomogram, stamp.digests), folder, name)
        return () if due else stamp.digests

    def _due(self, record: TomogramRecord, folder: Destination, name: str) -> list[Part]:
        """Without --resume, all but what a command started beside this one has just written."""

        def is_kept(file: Destination) -> bool:
            may_stay = self.settings.resume or self.world.written_meanwhile(file.local)
            return may_stay and self._is_current(file, record)

        return [part for part in self._parts() if not is_kept(folder / _names(name)[part])]

    def _is_current(self, file: Destination, record: TomogramRecord) -> bool:
        stamp = Stamp.on(file)
        return stamp is not None and stamp.made_from == hashed(self.made_from(record))

    def _brought_up_to_date(
        self,
        tomogram: Tomogram,
        record: TomogramRecord,
        folder: Destination,
        name: str,
        lease: Lease | None,
        title: str,
    ) -> Outcome:
        world, outcomes = self.world, []
        due = world.on_rank_zero(lambda: self._due(record, folder, name))
        for part in self._parts():
            began, file = time.monotonic(), folder / _names(name)[part]
            if part in due:
                refiner, tomogram = replace(self, kind=part), tomogram.measured(world)
                refiner._write(tomogram, record, folder, name, lease, title)
            if part in ("result", "confidence"):
                seconds = time.monotonic() - began if part == "result" and part in due else None
                world.on_rank_zero(partial(self._record, record, folder, name, seconds))
            wanted = self.settings.return_tomos and world.is_rank_zero
            volume = open_source(file.local).read() if wanted and file.retrieve() else None
            status: Literal["refined", "up to date"] = "refined" if part in due else "up to date"
            source = tomogram.files[part == "half2"]
            outcomes.append(Outcome(source, status, str(file), volume, tomogram=tomogram))
        return replace(outcomes[0], companions=tuple(outcomes[1:]))

    def _write(
        self,
        tomogram: Tomogram,
        record: TomogramRecord,
        folder: Destination,
        result_name: str,
        lease: Lease | None,
        title: str,
    ) -> None:
        world, dtype, name = self.world, self.settings.output_dtype, _names(result_name)[self.kind]
        made, path = self._restoration(tomogram), folder.local / name
        made_from = hashed(self.made_from(record))
        stamp = Stamp(
            place_of(record.files), _fingerprint(tomogram), tuple(record.digests), made_from
        )
        labels = [f"ddw {VERSION}, checkpoint {self.digest}", *stamp.labels, self._method()]
        labels += [f"ddw {', '.join(finish)}"] if (finish := self._finish()) else []
        sink = sink_at(path, tomogram.shape, tomogram.axes, tomogram.placement, labels, dtype)
        if self.kind != "confidence":
            check_precision(dtype, made.tomogram.statistics.moments[0], path)
        world.on_rank_zero(tomogram.require_unchanged)
        world.on_rank_zero(lambda: check_space(folder.local, sink.size, name))
        written = sink.write(made.slabs(title), world, lease.folder if lease else None)
        fault = made.fault()
        file = folder / (f"{path.stem}_REJECTED{path.suffix}" if fault else name)

        def commit() -> None:
            assert lease is not None
            lease.check()
            tomogram.require_unchanged()
            if self.kind == "result" and not fault:
                self._clear_away(record, folder, name)
            free_backup_name(folder, file.local.name, record)
            written.commit(keep_old=True, name=file.local.name)
            file.publish(keep_old=True)

        world.on_rank_zero(commit)
        if fault:
            raise Rejected(f"{fault} The volume is kept as {file}.")

    def _clear_away(self, record: TomogramRecord, folder: Destination, name: str) -> None:
        """What went with the result that is about to be replaced."""
        for other in folder.names() & {*half_names(name), confidence_name(name)}:
            if is_restored(folder / other) and not self._is_current(folder / other, record):
                set_aside(folder, other, record)
        if project := self.settings.project:
            mark_outdated(project)
            before = (earlier := result_at(project, folder.local / name)) and earlier.made_from
            if before and (changes := differences(before, self.made_from(record))):
                note(f"{name} is replaced, for a change in: {', '.join(changes)}.")

    def _record(
        self, record: TomogramRecord, folder: Destination, name: str, seconds: float | None
    ) -> None:
        if not (project := self.settings.project):
            return
        made_from, confidence = self.made_from(record), confidence_name(name)
        earlier = result_at(project, folder.local / name)
        if earlier and earlier.made_from == made_from and seconds is None:
            measured = {
                fact: getattr(earlier.tomogram, fact) for fact in ("scale", "beads", "slab")
            }
            record, seconds = record.model_copy(update=measured), earlier.seconds
        result = Result(
            output=str((folder.local / name).absolute()),
            tomogram=record,
            made_from=made_from,
            checkpoint=self.checkpoint,
            checkpoint_digest=self.digest,
            seconds=seconds,
            choices=self.settings.choices,
            confidence=confidence if self._is_current(folder / confidence, record) else "",
        )
        record_result(project, result)

    def _method(self) -> str:
        erased = ", beads erased" if self.settings.erase_beads else ""
        return f"ddw {self.restorer.model.card.method}{erased}"

    def _finish(self) -> list[str]:
        if self.kind == "confidence":
            return ["confidence map"]
        settings = self.settings
        made = {
            "wedge left empty": not settings.fill_wedge,
            f"strength {settings.strength:g}": settings.strength < 1,
            "contrast inverted": settings.invert_contrast,
        }
        return [choice for choice in made if made[choice]]

    def _restoration(self, tomogram: Tomogram) -> Restoration:
        """Of a measured tomogram."""
        own = tomogram.half(self.kind == "half2") if self.kind in ("half1", "half2") else tomogram
        return Restoration(own, self.restorer, self.settings, self.world, self.kind == "confidence")


def _names(result_name: str) -> dict[Part, str]:
    (first, second), confidence = half_names(result_name), confidence_name(result_name)
    return {"result": result_name, "half1": first, "half2": second, "confidence": confidence}


def _fingerprint(tomogram: Tomogram) -> str:
    view = tomogram.view
    return hashed([[mark for _, mark in tomogram.fingerprints], view.region, view.factor])
