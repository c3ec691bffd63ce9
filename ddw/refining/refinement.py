"""Restoring one tomogram. Whatever can fail goes through the world, so all ranks fail together."""

import hashlib
import json
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from ddw.distributed.world import World
from ddw.errors import DdwError, InputError
from ddw.formats.mrc import HEADER_BYTES
from ddw.inference.restorer import Restorer
from ddw.project.reports import mark_outdated
from ddw.project.results import Result, record_result
from ddw.refining.choices import check_choices
from ddw.refining.naming import companion_names, confidence_name, half_names
from ddw.refining.restoration import Restoration
from ddw.settings.stages import Refining
from ddw.storage.atomic import check_name, check_space
from ddw.storage.lease import Lease, leased
from ddw.storage.remote import Destination, absolute
from ddw.tomograms.tomogram import Tomogram
from ddw.version import VERSION
from ddw.volumes.sink import check_precision, gathered, open_sink
from ddw.volumes.source import open_source

CLAIMS = ".ddw-claims"

Kind = Literal["result", "half", "confidence"]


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
    kind: Kind = "result"

    def refined(
        self, tomogram: Tomogram, folder: Destination | None, name: str, title: str
    ) -> Outcome:
        """Into the folder, or without one into memory."""

        def restore(own: Tomogram, name: str, kind: Kind) -> Outcome:
            refiner = replace(self, kind=kind)
            if folder is None:
                return refiner.to_memory(own, title)
            return refiner.to_file(own, folder, name, title)

        check_choices(tomogram, self.settings)
        for companion in companion_names(name, self.settings):
            check_name(companion, tomogram.name)
            tomogram = tomogram.measured(self.world)
        whole, companions = restore(tomogram, name, "result"), []
        if self.settings.separate_halves:
            for index, own in enumerate(half_names(name)):
                companions.append(restore(tomogram.half(index), own, "half"))
        if self.settings.confidence_map:
            companions.append(restore(tomogram, confidence_name(name), "confidence"))
        return replace(whole, companions=tuple(companions))

    def to_memory(self, tomogram: Tomogram, title: str) -> Outcome:
        made = self._restoration(tomogram.measured(self.world))
        volume = gathered(made.slabs(title), tomogram.axes, self.world)
        if fault := made.fault():
            raise DdwError(fault)
        return Outcome(tomogram.name, "refined", "", volume)

    def to_file(self, tomogram: Tomogram, folder: Destination, name: str, title: str) -> Outcome:
        began, world, file = time.monotonic(), self.world, folder / name
        with world.holding(lambda: leased(folder.local / CLAIMS / name, str(file))) as lease:
            prints = world.on_rank_zero(lambda: [v.source.fingerprint() for v in tomogram.volumes])
            stamps = [self._stamp("job", tomogram, prints)]
            if not (fresh := world.on_rank_zero(lambda: self._is_up_to_date(file, stamps[0]))):
                # A file with another date may still hold the same voxels.
                tomogram = tomogram.measured(world)
                stamps.append(self._stamp("data", tomogram, tomogram.statistics.digests))
                fresh = world.on_rank_zero(lambda: self._is_up_to_date(file, stamps[1]))
            if not fresh:
                self._write(tomogram, folder, name, stamps, lease, title)
            seconds = None if fresh else time.monotonic() - began
            if self.kind == "result":
                world.on_rank_zero(lambda: self._record(tomogram, file.local, seconds))
        wanted = self.settings.return_tomos and world.is_rank_zero
        volume = open_source(file.local).read() if wanted and file.retrieve() else None
        status: Literal["up to date", "refined"] = "up to date" if fresh else "refined"
        return Outcome(tomogram.name, status, str(file), volume, tomogram=tomogram)

    def _stamp(self, kind: str, tomogram: Tomogram, inputs: Sequence[str]) -> str:
        """A header label that changes with the inputs, the model, or an option that matters."""
        options = {"recompute_normalization", "standardize_full_tomos", "output_dtype"}
        facts = [
            self.digest,
            [(mark, tomogram.axes.order) for mark in inputs],
            tomogram.ctf and asdict(tomogram.ctf),
            tomogram.wedge and [tomogram.wedge.limits, *self.restorer.tiling.effect],
            self.settings.model_dump(include=options),
            *(["without beads"] if self.settings.erase_beads else []),
            *self._finish(),
        ]
        digest = hashlib.sha256(json.dumps(facts, sort_keys=True).encode())
        return f"ddw {kind} {digest.hexdigest()[:16]}"

    def _is_up_to_date(self, file: Destination, stamp: str) -> bool:
        """With --resume, or when a command started beside this one has just written it."""
        if not (self.settings.resume or self.world.written_meanwhile(file.local)):
            return False
        with suppress(InputError):
            if file.url:
                return stamp.encode() in file.head(HEADER_BYTES)
            return stamp in open_source(file.local).labels
        return False

    def _write(
        self,
        tomogram: Tomogram,
        folder: Destination,
        name: str,
        stamps: list[str],
        lease: Lease | None,
        title: str,
    ) -> None:
        world, path, dtype = self.world, folder.local / name, self.settings.output_dtype
        labels = [f"ddw {VERSION}, checkpoint {self.digest}", *stamps, self._method()]
        labels += [f"ddw {', '.join(finish)}"] if (finish := self._finish()) else []
        sink = open_sink(path, tomogram.volumes[0], labels, dtype)
        if self.kind != "confidence":
            check_precision(dtype, tomogram.statistics.moments[0], path)
        world.on_rank_zero(lambda: check_space(folder.local, sink.size, name))
        made = self._restoration(tomogram)
        written = sink.write(made.slabs(title), world, lease.folder if lease else None)
        fault = made.fault()
        file = folder / (f"{path.stem}_REJECTED{path.suffix}" if fault else name)

        def commit() -> None:
            assert lease is not None
            lease.check()
            if self.settings.project and not fault:
                mark_outdated(self.settings.project)
            written.commit(keep_old=True, name=file.local.name)
            file.publish(keep_old=True)

        world.on_rank_zero(commit)
        if fault:
            raise DdwError(f"{fault} The volume is kept as {file}.")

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

    def _record(self, tomogram: Tomogram, output: Path, seconds: float | None) -> None:
        if project := self.settings.project:
            result = Result(
                output=str(output.absolute()),
                files=[absolute(file) for file in tomogram.files],
                beam_axis=tomogram.axes.beam,
                tilt_axis=tomogram.axes.tilt,
                wedge=tomogram.wedge,
                ctf=tomogram.ctf,
                voxel_size=tomogram.voxel_size,
                checkpoint=self.checkpoint,
                checkpoint_digest=self.digest,
                seconds=seconds,
                sources=dict(tomogram.sources),
                choices=self.settings.choices,
                view=tomogram.view,
                confidence=confidence_name(output.name) if self.settings.confidence_map else "",
            )
            record_result(project, result)

    def _restoration(self, tomogram: Tomogram) -> Restoration:
        confidence = self.kind == "confidence"
        return Restoration(tomogram, self.restorer, self.settings, self.world, confidence)
