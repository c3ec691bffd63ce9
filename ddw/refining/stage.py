"""refine-tomogram: every rank takes slabs of each pair in turn. One bad pair stops no other."""

import hashlib
import json
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ddw.console import Progress, note, table, warn
from ddw.errors import DdwError, InputError
from ddw.formats.mrc import HEADER_BYTES, Moments, MrcFile
from ddw.inference.memory import Allowance
from ddw.inference.model import memory_advice
from ddw.inference.restorer import Restorer
from ddw.inference.results import Result, record_result
from ddw.parallel.team import Team
from ddw.refining import choices
from ddw.refining.naming import output_names
from ddw.settings.stages import RefineSettings
from ddw.storage.atomic import check_space
from ddw.storage.lease import Lease, leased, live_leases
from ddw.storage.remote import Destination, absolute
from ddw.tomograms.output import VolumeOutput, check_precision
from ddw.tomograms.pair import Pair, open_pair
from ddw.version import VERSION

_CLAIMS = ".ddw-claims"


@dataclass(frozen=True)
class Outcome:
    name: str
    status: str  # "refined", "up to date", "skipped" or "failed"
    detail: str  # the output, or the error
    volume: np.ndarray | None = None
    error: DdwError | None = None


def refine_tomogram(settings: RefineSettings, team: Team) -> list[Tensor] | None:
    outcomes = refine_all(settings, team)
    raise_failures(outcomes)
    if not settings.return_tomos:
        return None
    return [torch.from_numpy(outcome.volume) for outcome in outcomes if outcome.volume is not None]


def raise_failures(outcomes: list[Outcome]) -> None:
    """Show each pair's status, as an error if any failed."""
    rows = table([("tomogram", "status", ""), *((o.name, o.status, o.detail) for o in outcomes)])
    failed = [outcome for outcome in outcomes if outcome.status == "failed"]
    if failed and len(outcomes) == 1:
        raise failed[0].error or InputError(failed[0].detail)
    if failed:
        raise InputError(f"{len(failed)} of {len(outcomes)} tomograms failed.\n{rows}")
    note(rows if outcomes else "This shard has no tomograms.")


def refine_all(settings: RefineSettings, team: Team) -> list[Outcome]:
    names = output_names(settings.tomo0_files, settings.tomo1_files)
    location, checkpoint = team.lead(lambda: choices.load_checkpoint(settings))
    with memory_advice(team.device, "Free it, or choose another --gpu"):
        model = checkpoint.model().placed(team.device, settings.precision).eval()
        allowance = Allowance.of(team)
    team.warn_of_idle_gpus()
    cube, overlap = choices.cube_and_overlap(settings, model)
    restorer = Restorer(model, allowance, cube, overlap, settings.tile_size, settings.batch_size)
    folder = (
        Destination.at(settings.output_folder, settings.staging_dir)
        if settings.writes_files
        else None
    )
    if folder:
        team.lead(lambda: folder.check_writable(0, "results"))
        team.lead(lambda: live_leases(folder.local / _CLAIMS))  # clears what dead runs left
        team.require_shared(folder.local, "--scratch-dir" if folder.url else "--output-dir")

    outcomes = []
    for index in range(len(names))[settings.shard_slice]:
        job = _Refinement(settings, team, restorer, location, checkpoint.digest, index)
        try:
            outcomes.append(job.to_file(folder, names[index]) if folder else job.to_memory())
        except DdwError as error:
            outcomes.append(Outcome(settings.tomo0_files[index], "failed", str(error), error=error))
            if team.leads and len(names) > 1:
                warn(f"{error} Going on with the others.")
    if folder and team.leads:
        with suppress(OSError):
            (folder.local / _CLAIMS).rmdir()
    return outcomes


@dataclass(frozen=True)
class _Refinement:
    """One pair. Whatever can fail goes through the team, so all ranks fail it together."""

    settings: RefineSettings
    team: Team
    restorer: Restorer
    checkpoint: str
    digest: str
    index: int

    def to_memory(self) -> Outcome:
        pair = self._open().measured(self.team)
        shares = self.team.each(lambda: [(row, slab.numpy()) for row, slab in self._slabs(pair)])
        slabs = [
            slab
            for _, slab in sorted(
                (part for share in shares for part in share), key=lambda part: part[0]
            )
        ]
        volume = np.concatenate(slabs, axis=1).transpose(pair.volumes[0].axes.inverse)
        return Outcome(pair.name, "refined", "", np.ascontiguousarray(volume))

    def to_file(self, folder: Destination, name: str) -> Outcome:
        began = time.monotonic()
        pair, team, file = self._open(), self.team, folder / name
        labels = [f"ddw {VERSION}, checkpoint {self.digest}", team.lead(lambda: self._stamp(pair))]
        with team.holding(lambda: leased(folder.local / _CLAIMS / name, str(file))) as lease:
            fresh = team.lead(lambda: self._is_up_to_date(file, labels[1]))
            if not fresh:
                self._write(pair.measured(team), file, labels, lease)
            team.lead(
                lambda: self._record(pair, file.local, None if fresh else time.monotonic() - began)
            )
        wanted = self.settings.return_tomos and team.leads
        volume = MrcFile.open(file.local).read() if wanted and file.retrieve() else None
        return Outcome(pair.name, "up to date" if fresh else "refined", str(file), volume)

    def _open(self) -> Pair:
        settings, card = self.settings, self.restorer.model.card
        return self.team.lead(
            lambda: choices.suited_to(
                open_pair(settings, self.index, settings.staging_dir), card, settings
            )
        )

    def _stamp(self, pair: Pair) -> str:
        """A header label that changes with the inputs, the model, or an option that matters."""
        facts = [
            self.digest,
            [(volume.file.fingerprint(), volume.axes.order) for volume in pair.volumes],
            pair.ctf and asdict(pair.ctf),
            pair.wedge and [pair.wedge.limits, self.restorer.cube, self.restorer.overlap],
            self.settings.model_dump(
                include={"recompute_normalization", "standardize_full_tomos", "output_dtype"}
            ),
        ]
        return (
            "ddw job " + hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:16]
        )

    def _is_up_to_date(self, file: Destination, stamp: str) -> bool:
        """With --resume, or when a command started beside this one has just written it."""
        if not (self.settings.resume or self.team.written_meanwhile(file.local)):
            return False
        with suppress(InputError):
            if file.url:
                return stamp.encode() in file.head(HEADER_BYTES)
            return stamp in MrcFile.open(file.local).labels
        return False

    def _write(self, pair: Pair, file: Destination, labels: list[str], lease: Lease | None) -> None:
        source, team = pair.volumes[0], self.team
        output = VolumeOutput(
            file.local,
            pair.shape,
            source.axes,
            source.file.placement,
            labels,
            self.settings.output_dtype,
        )
        check_precision(output.dtype, sum(pair.moments, Moments()), file.local)
        team.lead(lambda: check_space(file.local.parent, output.size, file.local.name))
        draft = output.write(self._slabs(pair), team, lease.folder if lease else None)

        def commit() -> None:
            assert lease is not None
            lease.check()
            draft.commit(keep_old=True)
            file.publish(keep_old=True)

        team.lead(commit)

    def _record(self, pair: Pair, output: Path, seconds: float | None) -> None:
        if self.settings.project_dir:
            axes = pair.volumes[0].axes
            result = Result(
                output=str(output.absolute()),
                files=[absolute(file) for file in self.settings.files_of(self.index)],
                beam_axis=axes.beam,
                tilt_axis=axes.tilt,
                wedge=pair.wedge,
                ctf=pair.ctf,
                voxel_size=pair.voxel_size,
                checkpoint=self.checkpoint,
                checkpoint_digest=self.digest,
                seconds=seconds,
            )
            record_result(Path(self.settings.project_dir), result)

    def _slabs(self, pair: Pair) -> Iterator[tuple[int, Tensor]]:
        scales = choices.scales_for(pair, self.settings, self.restorer.model)
        count = len(self.settings.tomo0_files)
        with Progress(f"Refining {Path(pair.name).name} ({self.index + 1}/{count})") as progress:
            yield from self.restorer.restored(
                pair, scales, self.team, self.settings.num_workers, progress.show
            )
