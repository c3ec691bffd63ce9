"""The course of `ddw run`. It hands each tomogram's record from one stage to the next."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import numpy as np

from ddw.distributed.world import World
from ddw.events import note, warn
from ddw.fitting.stage import fit_model
from ddw.formats.mrc import Moments
from ddw.formatting import shape_text, table
from ddw.pipeline.config import refining_options, shared_options, write_config
from ddw.pipeline.earlier import EarlierRun
from ddw.pipeline.subtomos import Preparation
from ddw.project.layout import Project
from ddw.project.reports import warn_if_outdated
from ddw.project.results import forget_results
from ddw.project.run_record import Options
from ddw.refining.naming import output_names
from ddw.refining.refinement import Outcome
from ddw.refining.stage import raise_failures, refine_all
from ddw.reporting.stage import report
from ddw.settings.config import checked
from ddw.settings.groups import Settings
from ddw.settings.stages import FitSettings, Refining
from ddw.settings.workflows import ReportSettings, RunSettings
from ddw.storage.lease import leased
from ddw.storage.remote import Destination, fetched
from ddw.surveying.inventory import Entry, Inventory, take_inventory
from ddw.volumes.sink import check_precision
from ddw.volumes.volume import sample_boxes

S = TypeVar("S", bound=Settings)


def run(settings: RunSettings, world: World) -> list[str]:
    """Returns where the restored tomograms are."""
    project = Project(Path(settings.project_dir).absolute())
    inventory = take_inventory(settings, settings.staging_dir, world)
    output_names([entry.tomogram.files for entry in inventory.entries])  # refuses bad names now
    with world.holding(lambda: leased(project.run_lease, str(project.root))):
        if world.is_rank_zero:
            _describe(inventory)
        if settings.model:
            checkpoint = settings.model
            world.on_rank_zero(lambda: write_config(settings, project, inventory.entries, None))
        else:
            checkpoint = _fit(settings, project, inventory, world)
        outcomes = _refine(settings, project, inventory.entries, checkpoint, world)
        outputs = [outcome.detail for outcome in outcomes if outcome.status != "failed"]
        world.on_rank_zero(lambda: forget_results(project, {Path(one).name for one in outputs}))
        if settings.report and outputs:
            local = world.on_rank_zero(lambda: str(fetched(checkpoint, settings.staging_dir)))
            options = settings.options_for(ReportSettings) | {"model_checkpoint_file": local}
            known = [outcome.tomogram for outcome in outcomes if outcome.tomogram]
            report(checked(ReportSettings, options), world, known)
        world.on_rank_zero(lambda: warn_if_outdated(project))
    raise_failures(outcomes + [Outcome(name, "skipped", why) for name, why in inventory.skipped])
    return outputs


def _fit(settings: RunSettings, project: Project, inventory: Inventory, world: World) -> str:
    world.gradient_group(settings.distributed_backend)  # its faults show before the preparation
    earlier = world.on_rank_zero(lambda: EarlierRun.of(project, settings))
    world.on_rank_zero(lambda: _check_outputs(settings, inventory.entries, again=bool(earlier)))
    record = Preparation(settings, project, inventory, earlier, world).prepared()
    world.on_rank_zero(lambda: write_config(settings, project, inventory.entries, record))
    return fit_model(
        _stage(FitSettings, settings, project, record.fitting | {"resume": True}), world
    )


def _refine(
    settings: RunSettings, project: Project, entries: list[Entry], checkpoint: str, world: World
) -> list[Outcome]:
    options = refining_options(settings) | {"model_checkpoint_file": checkpoint}
    tomograms = [entry.tomogram for entry in entries]
    if all(tomogram.wedge for tomogram in tomograms):  # as config.yaml states them
        tomograms = [replace(one, stated_wedge=one.wedge) for one in tomograms]
    files = [tomogram.files for tomogram in tomograms]
    return refine_all(
        files, tomograms.__getitem__, _stage(Refining, settings, project, options), world
    )


def _stage(kind: type[S], settings: RunSettings, project: Project, own: Options) -> S:
    return checked(kind, shared_options(settings, project) | {"verbose": settings.verbose} | own)


def _check_outputs(settings: RunSettings, entries: Sequence[Entry], again: bool) -> None:
    """Refuse now what would otherwise fail after the fit."""
    folder = Destination.at(settings.output_folder, settings.staging_dir)
    voxels = 0 if again else sum(math.prod(entry.tomogram.shape) for entry in entries)
    folder.check_writable(voxels * np.dtype(settings.output_dtype).itemsize, "the results")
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
    note(table(rows))
    for name, reason in inventory.skipped:
        warn(f"Skipping {name}: {reason}")
    if inventory.entries[0].tomogram.single:
        warn(
            "Without halves, the noise is only estimated: less of it may be removed, what is left "
            "can look like structure, and the report cannot measure the result."
        )
