"""`ddw run`, which hands each tomogram's record from one stage to the next."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np

from ddw.checkpoints.finding import checkpoint_at
from ddw.distributed.world import World
from ddw.errors import InputError, StorageError
from ddw.events import note, warn
from ddw.fitting.stage import fit_model
from ddw.formats.mrc import Moments
from ddw.formatting import shape_text, table
from ddw.layout import Project
from ddw.pipeline.arrivals import Arrivals
from ddw.pipeline.config import refining_options, shared_options, write_config
from ddw.pipeline.earlier import EarlierRun
from ddw.pipeline.selection import are_enough, leave_out
from ddw.pipeline.subtomos import Preparation
from ddw.project.progress import open_progress
from ddw.project.reports import warn_if_outdated
from ddw.project.run_record import Options, RunRecord
from ddw.refining.choices import check_choices
from ddw.refining.naming import companion_names, output_names, result_name
from ddw.refining.refinement import Outcome
from ddw.refining.stage import raise_failures, refine_all
from ddw.reporting.stage import report
from ddw.settings.config import checked
from ddw.settings.groups import Settings
from ddw.settings.stages import FitSettings, Refining
from ddw.settings.workflows import ReportSettings, RunSettings
from ddw.storage.atomic import check_name
from ddw.storage.lease import leased
from ddw.storage.remote import Destination, fetched
from ddw.surveying.inventory import Entry, Inventory, take_inventory
from ddw.tomograms.tomogram import Tomogram
from ddw.volumes.sink import check_precision
from ddw.volumes.volume import sample_boxes

S = TypeVar("S", bound=Settings)

_REPORT_SPACING = 5  # while watching, reports take at most a sixth of the time


def run(settings: RunSettings, world: World) -> list[str]:
    """Returns where the restored tomograms are."""
    project, arrivals = Project(Path(settings.project_dir).absolute()), Arrivals(settings)
    if settings.model:  # it may be a folder
        model = world.on_rank_zero(partial(checkpoint_at, settings.model, settings.staging_dir))
        settings = settings.model_copy(update={"model": model})
    if settings.watch:
        world.on_rank_zero(arrivals.check)
        inventory = Inventory([], [])
    else:
        inventory = take_inventory(settings, settings.staging_dir, world)
        leave_out(inventory, settings)
        _check_names(inventory.entries, settings)
        if settings.report:
            inventory.keep_slices()
    with world.holding(lambda: leased(project.run_lease, str(project.root))):
        earlier = world.on_rank_zero(
            lambda: None if settings.model else EarlierRun.of(project, settings)
        )
        if earlier and earlier.logdir:
            settings = settings.model_copy(update={"logdir": earlier.logdir})
        if settings.watch:
            outcomes = _watch(settings, project, inventory, earlier, arrivals, world)
        else:
            if world.is_rank_zero:
                _describe(inventory)
            checkpoint, _ = _model(settings, project, inventory, earlier, world)
            outcomes = _refine(settings, project, inventory.entries, checkpoint, world)
            _report(settings, project, outcomes, checkpoint, world)
    raise_failures(outcomes + [Outcome(name, "skipped", why) for name, why in inventory.skipped])
    return _outputs(outcomes)


def _watch(
    settings: RunSettings,
    project: Project,
    inventory: Inventory,
    earlier: EarlierRun | None,
    arrivals: Arrivals,
    world: World,
) -> list[Outcome]:
    """Fills the inventory as tomograms come, fits once there are enough, and restores each."""
    note(f"Watching {settings.even} for tomograms that have rested for {settings.settle_time:g} s.")
    done: dict[str, Outcome] = {}
    checkpoint, record, reported, report_due = "", None, True, 0.0

    def require_unchanged(entry: Entry) -> None:
        if not arrivals.is_unchanged(entry.name):
            raise InputError(f"{entry.name} is being written again, so it has to wait.")

    while True:
        came = world.on_rank_zero(partial(arrivals.wait, math.inf if reported else report_due))
        names, ended = came or [], came is None
        done = {name: outcome for name, outcome in done.items() if name not in names}
        _take_in(names, inventory, settings, world)
        steady = world.on_rank_zero(
            lambda: {e.name for e in inventory.entries if arrivals.is_unchanged(e.name)}
        )
        entries = inventory.entries
        entries[:] = [entry for entry in entries if entry.name in steady or entry.name in done]
        has_model = settings.model or (earlier and earlier.fit)
        if entries and not checkpoint and (has_model or ended or are_enough(entries, settings)):
            checkpoint, record = _model(settings, project, inventory, earlier, world)
        if checkpoint and (due := [i for i, e in enumerate(entries) if e.name not in done]):
            world.on_rank_zero(partial(write_config, settings, project, entries, record, False))
            made = _refine(settings, project, entries, checkpoint, world, due, require_unchanged)
            for index, outcome in zip(due, made, strict=True):
                done[entries[index].name], reported = outcome, False
                note(f"{entries[index].name}: {outcome.status}. {outcome.detail}")
        elif names and not checkpoint:
            note(f"{len(entries)} tomogram(s) so far. Waiting for more to fit on (see --fit-on).")
        if not reported and (ended or world.broadcast(time.monotonic() >= report_due)):
            began, reported = time.monotonic(), True
            _report(settings, project, list(done.values()), checkpoint, world)
            report_due = time.monotonic() + _REPORT_SPACING * (time.monotonic() - began)
        if ended:
            break
    inventory.skipped.extend(world.on_rank_zero(arrivals.never_whole))
    leave_out(inventory, settings)
    if not done:
        reasons = "".join(f"\n  {name}: {why}" for name, why in inventory.skipped[:3])
        raise InputError(
            f"No tomogram to restore came to {settings.even}. Check the path, or raise "
            f"--idle-time.{reasons}"
        )
    note(f"Nothing new has come for {settings.idle_time:g} s, so the run ends.")
    return list(done.values())


def _take_in(names: list[str], inventory: Inventory, settings: RunSettings, world: World) -> None:
    """Open these tomograms, in place of what the inventory held of them."""
    if not names:
        return
    try:
        new = take_inventory(settings, settings.staging_dir, world, names)
    except InputError as error:
        new = Inventory([], [(name, str(error)) for name in names])
    leave_out(new, settings)
    for entry in list(new.entries):
        try:
            _check_names([entry], settings)
        except StorageError as error:
            new.entries.remove(entry)
            new.skipped.append((entry.name, str(error)))
    if world.is_rank_zero:
        _describe(new)
    entries = [entry for entry in inventory.entries if entry.name not in names] + new.entries
    inventory.entries[:] = sorted(entries, key=lambda entry: entry.name)
    inventory.skipped[:] = [one for one in inventory.skipped if one[0] not in names] + new.skipped


def _model(
    settings: RunSettings,
    project: Project,
    inventory: Inventory,
    earlier: EarlierRun | None,
    world: World,
) -> tuple[str, RunRecord | None]:
    """The checkpoint to restore with, and the record of its fit if that is this project's."""
    if settings.model:
        world.on_rank_zero(lambda: write_config(settings, project, inventory.entries, None))
        return settings.model, None
    world.gradient_group(settings.distributed_backend)  # its faults show before the preparation
    world.on_rank_zero(lambda: _check_outputs(settings, inventory.entries, again=bool(earlier)))
    prepared = Preparation(settings, project, inventory, earlier, world).prepared()
    record = prepared.record
    world.on_rank_zero(lambda: write_config(settings, project, inventory.entries, record))
    if prepared.final:
        note(f"The project's fit is kept: {prepared.final}")
        return prepared.final, record
    if settings.report:
        world.on_rank_zero(lambda: open_progress(project))
        note(f"To follow the fit, open {project.report_page}")
    fitting = _stage(FitSettings, settings, project, record.fitting | {"resume": True})
    checkpoint = fit_model(fitting, world)
    record = record.model_copy(update={"version": Path(checkpoint).parents[2].name})
    world.on_rank_zero(lambda: record.write(project.run_record))
    return checkpoint, record


def _refine(
    settings: RunSettings,
    project: Project,
    entries: list[Entry],
    checkpoint: str,
    world: World,
    only: Sequence[int] | None = None,
    check: Callable[[Entry], None] = lambda _: None,
) -> list[Outcome]:
    options = refining_options(settings) | {"model_checkpoint_file": checkpoint}
    tomograms = [entry.tomogram for entry in entries]
    if all(tomogram.wedge for tomogram in tomograms):  # as config.yaml states them
        tomograms = [replace(one, stated_wedge=one.wedge) for one in tomograms]

    def tomogram_at(index: int) -> Tomogram:
        check(entries[index])
        return tomograms[index]

    files = [tomogram.files for tomogram in tomograms]
    return refine_all(files, tomogram_at, _stage(Refining, settings, project, options), world, only)


def _report(
    settings: RunSettings, project: Project, outcomes: list[Outcome], checkpoint: str, world: World
) -> None:
    outputs = _outputs(outcomes)
    if settings.report and outputs:
        local = world.on_rank_zero(lambda: str(fetched(checkpoint, settings.staging_dir)))
        options = settings.options_for(ReportSettings) | {"model_checkpoint_file": local}
        known = [outcome.tomogram for outcome in outcomes if outcome.tomogram]
        report(checked(ReportSettings, options), world, known)
    world.on_rank_zero(lambda: warn_if_outdated(project))


def _outputs(outcomes: list[Outcome]) -> list[str]:
    return [outcome.detail for outcome in outcomes if outcome.status != "failed"]


def _check_names(entries: Sequence[Entry], settings: RunSettings) -> None:
    """Refuse now the names that could not be written after the fit."""
    for entry, name in zip(entries, output_names([e.tomogram.files for e in entries]), strict=True):
        result = result_name(name, entry.tomogram, settings)
        for own in [f"{entry.name}.mrc", *companion_names(result, settings)]:
            check_name(own, entry.tomogram.name)


def _stage(kind: type[S], settings: RunSettings, project: Project, own: Options) -> S:
    return checked(kind, shared_options(settings, project) | {"verbose": settings.verbose} | own)


def _check_outputs(settings: RunSettings, entries: Sequence[Entry], again: bool) -> None:
    """Refuse now what would otherwise fail after the fit."""
    folder = Destination.at(settings.output_folder, settings.staging_dir)
    voxels = 0 if again else sum(math.prod(entry.tomogram.shape) for entry in entries)
    folder.check_writable(voxels * np.dtype(settings.output_dtype).itemsize, "the results")
    check_choices(next((e for e in entries if e.tomogram.wedge), entries[0]).tomogram, settings)
    for entry in entries if settings.output_dtype != "float32" else ():
        source = entry.tomogram.volumes[0].source
        middle = source.read(next(sample_boxes(source.shape)))
        if (values := Moments.of(middle)).deviation:
            check_precision(settings.output_dtype, values, entry.name)


def _describe(inventory: Inventory) -> None:
    rows = [("tomogram", "shape", "axes", "tilts", "CTF")]
    for entry in inventory.entries:
        tomogram = entry.tomogram
        source = "stated" if tomogram.stated_wedge else "measured"
        tilts = f"{tomogram.wedge} ({source})" if tomogram.wedge else "unknown"
        ctf = "not corrected"
        if optics := tomogram.ctf:
            flipped = "phase-flipped" if optics.phase_flipped else "not phase-flipped"
            ctf = f"{optics.defocus_um:.2f} µm, {optics.voltage_kv:g} kV, {flipped}"
        shape = shape_text(tomogram.volumes[0].source.shape)
        rows.append((entry.name, shape, str(tomogram.axes), tilts, ctf))
    if inventory.entries:
        note(table(rows))
    for name, reason in inventory.skipped:
        warn(f"Skipping {name}: {reason}")
    if any(entry.tomogram.single for entry in inventory.entries):
        warn(
            "Without halves, the noise is only estimated: less of it may be removed, what is left "
            "can look like structure, and the report cannot measure the result."
        )
