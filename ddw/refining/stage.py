"""refine-tomogram: every rank takes slabs of each tomogram in turn. A bad one stops no other."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from ddw.distributed.memory import MemoryBudget
from ddw.distributed.world import World
from ddw.errors import DdwError, InputError
from ddw.events import note, warn
from ddw.formatting import table
from ddw.inference.restorer import Restorer
from ddw.models.model import memory_advice
from ddw.project.reports import warn_if_outdated
from ddw.project.stamps import Stamp
from ddw.refining.choices import load_checkpoint, matched_to_model
from ddw.refining.naming import output_names, result_name
from ddw.refining.refinement import CLAIMS, Outcome, Refiner
from ddw.settings.stages import RefineSettings, Refining
from ddw.storage.lease import live_leases
from ddw.storage.remote import Destination
from ddw.threads import read_ahead
from ddw.tomograms.opening import open_tomogram
from ddw.tomograms.tomogram import Tomogram


def refine_tomogram(settings: RefineSettings, world: World) -> list[Tensor] | None:
    files = [settings.files_of(index) for index in range(len(settings.tomo0_files))]
    opened = partial(open_tomogram, settings, staging=settings.staging_dir)
    outcomes = refine_all(files, opened, settings, world)
    if settings.project and world.is_rank_zero:
        warn_if_outdated(settings.project)
    raise_failures(outcomes)
    if not settings.return_tomos:
        return None
    volumes = [part.volume for outcome in outcomes for part in (outcome, *outcome.companions)]
    return [torch.from_numpy(volume) for volume in volumes if volume is not None]


def raise_failures(outcomes: list[Outcome]) -> None:
    """Show each tomogram's status, as an error if any failed."""
    parts = [part for outcome in outcomes for part in (outcome, *outcome.companions)]
    rows = table([("tomogram", "status", ""), *((o.name, o.status, o.detail) for o in parts)])
    failed = [outcome for outcome in outcomes if outcome.status == "failed"]
    if failed and len(outcomes) == 1:
        raise failed[0].error or InputError(failed[0].detail)
    if failed:
        raise InputError(f"{len(failed)} of {len(outcomes)} tomograms failed.\n{rows}")
    note(rows if outcomes else "This shard has no tomograms.")


def refine_all(
    files: Sequence[Sequence[str]],
    tomogram_at: Callable[[int], Tomogram],
    settings: Refining,
    world: World,
    only: Sequence[int] | None = None,
) -> list[Outcome]:
    """`files` are each tomogram's. Rank 0 asks for its record just before its turn."""
    names, refiner = output_names(files), _refiner(settings, world)
    folder = _output_folder(settings, world) if settings.writes_files else None
    model, outcomes = refiner.model, []
    if settings.separate_halves and world.is_rank_zero:
        warn(
            "One network has seen both halves, so the FSC of the restored halves is not a gold "
            "standard: it overstates the resolution."
        )
    indices = range(len(names))[settings.shard_slice] if only is None else only
    # Several ranks share the pass over each tomogram instead.
    threads = min(settings.num_workers, 1) if world.size == 1 and len(indices) > 1 else 0

    def opened(index: int) -> Tomogram | DdwError:
        """On a thread, the next tomogram is measured too, unless its result may be up to date."""
        try:
            tomogram = matched_to_model(tomogram_at(index), model)
            file = folder and folder / result_name(names[index], tomogram, settings)
            if (
                threads
                and index != indices[0]
                and not (settings.resume and file and Stamp.on(file))
            ):
                return tomogram.measured()
            return tomogram
        except DdwError as error:
            return error

    tomograms = read_ahead(indices, opened, threads)
    for index in indices:
        title = f"Refining {names[index]} ({index + 1}/{len(names)})"
        try:
            tomogram = world.on_rank_zero(lambda: next(tomograms))
            assert isinstance(tomogram, Tomogram)  # the world raises an error that it is given
            name = result_name(names[index], tomogram, settings)
            if folder:
                outcomes.append(refiner.to_folder(tomogram, folder, name, title))
            else:
                outcomes.append(refiner.to_memory(tomogram, title))
        except DdwError as error:
            outcomes.append(Outcome(files[index][0], "failed", str(error), error=error))
            if world.is_rank_zero and len(names) > 1:
                warn(f"{error} Going on with the others.")
    if folder and world.is_rank_zero:
        with suppress(OSError):
            (folder.local / CLAIMS).rmdir()
    return outcomes


def _refiner(settings: Refining, world: World) -> Refiner:
    location, checkpoint = world.on_rank_zero(lambda: load_checkpoint(settings))
    with memory_advice(world.device, "Free it, or choose another --gpu"):
        model = checkpoint.model().placed(world.device, settings.precision).eval()
        budget = MemoryBudget.of(world)
    world.warn_of_idle_gpus()
    restorer = Restorer(settings, world, budget, model.tiling(settings))
    return Refiner(settings, world, model, restorer, location, checkpoint.digest)


def _output_folder(settings: Refining, world: World) -> Destination:
    folder = Destination.at(settings.output_folder, settings.staging_dir)
    world.on_rank_zero(lambda: folder.check_writable(0, "results"))
    world.on_rank_zero(lambda: live_leases(folder.local / CLAIMS))  # clears what dead runs left
    world.require_shared(folder.local, "--scratch-dir" if folder.url else "--output-dir")
    return folder
