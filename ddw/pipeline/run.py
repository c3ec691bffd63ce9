"""`ddw run`: find the tomograms, keep or make a fit, restore, and report."""

import math
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from ddw.checkpoints.finding import checkpoint_at
from ddw.distributed.world import World
from ddw.errors import InputError, Rejected, StorageError
from ddw.events import note
from ddw.formats.mrc import Moments
from ddw.layout import Project
from ddw.models.general import SHIPPED_WEIGHTS
from ddw.pipeline.arrivals import Arrivals
from ddw.pipeline.config import write_config
from ddw.pipeline.keeping import EarlierFit
from ddw.pipeline.selection import are_enough, leave_out
from ddw.pipeline.subtomos import kept_subtomos, new_subtomos
from ddw.project.reports import open_progress, warn_if_outdated
from ddw.project.results import read_results
from ddw.project.run_record import RunRecord, stated_options
from ddw.project.table import Row, Status, update_table
from ddw.refining.choices import check_choices
from ddw.refining.naming import companion_names, output_names, result_name
from ddw.refining.refinement import Outcome
from ddw.refining.stage import raise_failures, refine_all
from ddw.reporting.stage import report
from ddw.settings.workflows import ReportSettings, RunSettings
from ddw.storage.atomic import check_name, write_file
from ddw.storage.lease import leased
from ddw.storage.remote import Destination, absolute, fetched
from ddw.surveying.inventory import Inventory, take_inventory
from ddw.tomograms.tomogram import Tomogram
from ddw.volumes.mrc_sink import check_precision
from ddw.volumes.volume import sample_boxes, whole_box

_REPORT_SPACING = 5  # while watching, reports take at most a sixth of the time


def run(settings: RunSettings, world: World) -> list[str]:
    """Returns where the restored tomograms are."""
    project, arrivals = Project(Path(settings.project_dir).absolute()), Arrivals(settings)
    if model := settings.model:  # it may be a folder
        model = world.on_rank_zero(partial(checkpoint_at, model, settings.staging_dir))
    if settings.watch:
        world.on_rank_zero(arrivals.check)
        inventory = Inventory([], [])
    else:
        inventory = take_inventory(settings, settings.staging_dir, world)
        leave_out(inventory, settings)
        _check_names(inventory.tomograms, settings)
    with world.holding(lambda: leased(project.run_lease, str(project.root))):
        if not (model or settings.fit):
            model = world.on_rank_zero(partial(_general_model_of, project))
        record = None if model else world.on_rank_zero(partial(RunRecord.of, project))
        logdir = settings.logdir or (record.logs_of(project) if record else None)
        places = {"project_dir": str(project.root), "model": model, "logdir": logdir}
        settings = settings.model_copy(update=places)
        earlier = EarlierFit(record, settings, project, inventory, world) if record else None
        job = Run(settings, project, inventory, earlier, world)
        outcomes = job.watch(arrivals) if settings.watch else job.once()
    raise_failures(outcomes + [Outcome(name, "skipped", why) for name, why in inventory.skipped])
    return [outcome.detail for outcome in outcomes if outcome.status != "failed"]


@dataclass(frozen=True)
class Run:
    settings: RunSettings
    project: Project
    inventory: Inventory
    earlier: EarlierFit | None
    world: World

    def once(self) -> list[Outcome]:
        if self.world.is_rank_zero:
            self.inventory.describe()
        checkpoint, record = self._model()
        outcomes = self._refine(checkpoint)
        self._report(outcomes, checkpoint, record)
        return outcomes

    def watch(self, arrivals: Arrivals) -> list[Outcome]:
        """Takes tomograms in as they come, fits once there are enough, and restores each."""
        settings, world, tomograms = self.settings, self.world, self.inventory.tomograms
        note(f"Watching {settings.even} for tomograms that rest for {settings.settle_time:g} s.")
        done: dict[str, Outcome] = {}
        checkpoint, record, reported, report_due = "", None, True, 0.0
        has_model = settings.model or (self.earlier and self.earlier.logged)
        while True:
            came = world.on_rank_zero(partial(arrivals.wait, math.inf if reported else report_due))
            names, ended = came or [], came is None
            done = {name: outcome for name, outcome in done.items() if name not in names}
            self._take_in(names)
            waiting = [one.short_name for one in tomograms if one.short_name not in done]
            self.inventory.remove(world.on_rank_zero(partial(arrivals.written_again, waiting)))
            may_fit = has_model or ended or are_enough(tomograms, settings)
            if tomograms and not checkpoint and may_fit:
                checkpoint, record = self._model()
            due = [index for index, one in enumerate(tomograms) if one.short_name not in done]
            if checkpoint and due:
                world.on_rank_zero(partial(write_config, settings, self.project, tomograms, record))
                for index, outcome in zip(due, self._refine(checkpoint, due), strict=True):
                    done[tomograms[index].short_name], reported = outcome, False
                    note(f"{tomograms[index].short_name}: {outcome.status}. {outcome.detail}")
            elif names and not checkpoint:
                note(f"{len(tomograms)} tomogram(s) so far. Waiting for more (see --fit-on).")
            if ended:
                self.inventory.skipped.extend(world.on_rank_zero(arrivals.never_whole))
                leave_out(self.inventory, settings)
                reported = not done or (reported and not self.inventory.skipped)
            if not reported and (ended or world.broadcast(time.monotonic() >= report_due)):
                began, reported = time.monotonic(), True
                self._report(list(done.values()), checkpoint, record)
                report_due = time.monotonic() + _REPORT_SPACING * (time.monotonic() - began)
            if ended:
                break
        if not done:
            reasons = "".join(f"\n  {name}: {why}" for name, why in self.inventory.skipped[:3])
            raise InputError(
                f"No tomogram to restore came to {settings.even}. Check the path, or raise "
                f"--idle-time.{reasons}"
            )
        note(f"Nothing new has come for {settings.idle_time:g} s, so the run ends.")
        return list(done.values())

    def _take_in(self, names: list[str]) -> None:
        """Open these tomograms, in place of what the inventory held of them."""
        if not names:
            return
        try:
            new = take_inventory(self.settings, self.settings.staging_dir, self.world, names)
        except InputError as error:
            new = Inventory([], [(name, str(error)) for name in names])
        leave_out(new, self.settings)
        for tomogram in list(new.tomograms):
            try:
                _check_names([tomogram], self.settings)
            except StorageError as error:
                new.remove([tomogram.short_name])
                new.skipped.append((tomogram.short_name, str(error)))
        if self.world.is_rank_zero:
            new.describe()
        self.inventory.remove(names)
        self.inventory.add(new)

    def _model(self) -> tuple[str, RunRecord | None]:
        """The checkpoint to restore with, and the record of its fit if that is this project's."""
        settings, project, world = self.settings, self.project, self.world
        checkpoint, record = (settings.model, None) if settings.model else self._prepared()
        config = partial(write_config, settings, project, self.inventory.tomograms, record)
        note(f"The settings are in {world.on_rank_zero(config)}.")
        if record and checkpoint:
            note(f"The project's fit is kept: {checkpoint}")
        elif record:
            if settings.report:
                world.on_rank_zero(lambda: open_progress(project))
                note(f"To follow the fit, open {project.report_page}")
            from ddw.fitting.stage import fit_model  # Lightning takes 160 MB, and seconds to load

            checkpoint = fit_model(settings.for_fit(**record.fitting), world)
            version = re.findall(r"/(version_\d+)/", checkpoint)[-1]
            record = self._saved(record, version=version)
        return str(checkpoint), record

    def _prepared(self) -> tuple[str | None, RunRecord]:
        """The last checkpoint of the fit to use if it has ended already, and that fit's record."""
        settings, project, earlier, world = self.settings, self.project, self.earlier, self.world
        world.gradient_group(settings.distributed_backend)  # its faults show early
        world.on_rank_zero(self._check_outputs)
        if earlier and earlier.is_kept():
            final, record = earlier.final, kept_subtomos(earlier)
        else:
            final, record = None, new_subtomos(settings, project, self.inventory, earlier, world)
        stated = record.stated | stated_options(settings)
        logdir = settings.logdir and project.relative(settings.logdir)
        return final, self._saved(record, stated=stated, logdir=logdir)

    def _saved(self, record: RunRecord, **news: object) -> RunRecord:
        record = record.model_copy(update=news)
        self.world.on_rank_zero(lambda: record.write(self.project.run_record))
        return record

    def _refine(self, checkpoint: str, only: Sequence[int] | None = None) -> list[Outcome]:
        tomograms = self.inventory.tomograms
        files = [tomogram.files for tomogram in tomograms]
        refining = self.settings.for_refining(model_checkpoint_file=checkpoint)
        return refine_all(files, tomograms.__getitem__, refining, self.world, only)

    def _report(self, outcomes: list[Outcome], checkpoint: str, record: RunRecord | None) -> None:
        settings, world = self.settings, self.world
        world.on_rank_zero(lambda: self._tabulate(outcomes, checkpoint, record))
        if settings.report and (known := [one.tomogram for one in outcomes if one.tomogram]):
            local = world.on_rank_zero(lambda: str(fetched(checkpoint, settings.staging_dir)))
            report(settings.narrowed(ReportSettings, model_checkpoint_file=local), world, known)
        world.on_rank_zero(lambda: warn_if_outdated(self.project))

    def _tabulate(self, outcomes: list[Outcome], checkpoint: str, record: RunRecord | None) -> None:
        """Tell the project's table what has no result, and what the model was fitted on."""
        errors, rows = {one.name: one.error for one in outcomes}, self.inventory.rows()
        for tomogram in self.inventory.tomograms:
            if error := errors.get(tomogram.name):
                status: Status = "rejected" if isinstance(error, Rejected) else "failed"
                rows.append(Row.of(tomogram, status, note=str(error)))
        names = [one.short_name for one in record.tomograms] if record else []
        results = read_results(self.project) if record else []
        fitted = {one.checkpoint_digest: names for one in results if one.checkpoint == checkpoint}
        update_table(self.project, unrestored={absolute(self.settings.even): rows}, fitted=fitted)

    def _check_outputs(self) -> None:
        """Refuse now what would otherwise fail after the fit."""
        settings, tomograms = self.settings, self.inventory.tomograms
        folder = Destination.at(settings.output_folder, settings.staging_dir)
        voxels = 0 if self.earlier else sum(math.prod(one.shape) for one in tomograms)
        folder.check_writable(voxels * np.dtype(settings.output_dtype).itemsize, "the results")
        check_choices(next((one for one in tomograms if one.wedge), tomograms[0]), settings)
        for tomogram in tomograms if settings.output_dtype != "float32" else ():
            source = tomogram.volumes[0].source
            values = Moments.of(source.read(sample_boxes(whole_box(source.shape))[0]))
            if values.deviation:
                check_precision(settings.output_dtype, values, tomogram.short_name)


def _general_model_of(project: Project) -> str:
    if not project.general_model.exists():
        write_file(project.general_model, SHIPPED_WEIGHTS.read_bytes())
    return str(project.general_model)


def _check_names(tomograms: Sequence[Tomogram], settings: RunSettings) -> None:
    """Refuse now the names that could not be written after the fit."""
    for one, name in zip(tomograms, output_names([one.files for one in tomograms]), strict=True):
        companions = companion_names(result_name(name, one, settings), settings)
        for own in [f"{one.short_name}.mrc", *companions]:
            check_name(own, one.name)
