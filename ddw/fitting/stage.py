"""fit-model: take the subtomograms and a version folder, plan or resume, and run the fit."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch

from ddw.checkpoints.checkpoint import Checkpoint, model_from, read_checkpoint
from ddw.checkpoints.finding import checkpoint_at
from ddw.checkpoints.plan import Plan
from ddw.checkpoints.state import FitState
from ddw.checkpoints.versions import Version, final_name
from ddw.distributed import gpus, signals
from ddw.distributed.memory import resident_bytes
from ddw.distributed.world import World
from ddw.errors import Interrupted
from ddw.events import note, warn
from ddw.fitting.claiming import Claim, claimed
from ddw.fitting.fit import Fit
from ddw.fitting.logger import FitLogger
from ddw.fitting.planning import Planner, wedges_of
from ddw.fitting.request import request_of
from ddw.fitting.schedule import Schedule
from ddw.fitting.step import FitModule, Stepper
from ddw.fitting.wedge_update import workspace
from ddw.models.model import Model, memory_advice
from ddw.models.registry import new_model
from ddw.recipes.registry import RECIPES, recipe_for
from ddw.settings.stages import FitSettings
from ddw.storage.remote import fetched
from ddw.subtomos.dataset import SubtomoDataset
from ddw.subtomos.folder import SubtomoFolder
from ddw.subtomos.ownership import as_reader

_FEW_STEPS = 100


def fit_model(settings: FitSettings, world: World) -> str:
    """Returns where the last checkpoint is."""
    advice = "Lower --subtomo-size, or the --batch-size of fit-model"
    with memory_advice(world.device, advice), gpus.fitting_on(world.device), ExitStack() as stack:
        return _fit(settings, world, stack)


def _fit(settings: FitSettings, world: World, stack: ExitStack) -> str:
    root = Path(settings.subtomos_folder)
    stack.enter_context(world.holding(lambda: as_reader(root)))
    folder = world.on_rank_zero(lambda: SubtomoFolder.open(root))
    world.require_same(lambda: SubtomoFolder.open(root).identity, root, "--subtomo-dir")
    wedges = world.on_rank_zero(lambda: wedges_of(folder, settings))
    asked = Planner(settings, folder, wedges, world, world.on_rank_zero(lambda: _start(settings)))
    plan = world.on_rank_zero(asked.plan)
    claim = stack.enter_context(world.holding(lambda: claimed(asked)))
    version, saved = world.broadcast(claim and (claim.version, claim.state))
    if saved and saved.card.recipe not in RECIPES:
        return world.on_rank_zero(lambda: str(version.final_checkpoint()))

    plan = saved.fit.plan if saved else plan
    recipe = recipe_for(plan.card, plan.constants)
    folder = recipe.resampled(folder)
    schedule = Schedule(plan, folder)
    resumed = saved or (asked.start if settings.resume_from_checkpoint else None)
    state = saved.fit.state if saved else schedule.carried_over(resumed) if resumed else FitState()
    origin = resumed or world.on_rank_zero(lambda: asked.origin.checkpoint)
    if world.is_rank_zero and not origin and (why := asked.origin.objection):
        note(f"The fit starts from random weights, not from the general model: {why}.")
    model = _model(plan, origin, state.step * world.size + world.rank)
    model.placed(world.device, settings.precision)
    filled = len(schedule.subtomos_to_fill(1))
    opened = partial(workspace, folder, settings.scratch_dir, version.folder.local, filled)
    scratch: Path = world.broadcast(stack.enter_context(world.holding(opened)))
    world.require_shared(scratch, "--scratch-dir")
    logger = _open_logger(claim, asked, schedule, model, state, stack) if claim else None
    module = FitModule(model, recipe, plan.adam, settings.cuda_graphs)
    device_batch = settings.batch_size or recipe.default_batch(recipe.box, world.device.type)
    stepper = Stepper(module, world, settings.distributed_backend, device_batch)
    volumes = 2 * sum(folder.counts.values()) + filled
    resident = 4 * volumes * folder.edge**3 <= resident_bytes(world)
    dataset = SubtomoDataset(
        folder, wedges, erases_beads=model.erases_beads, device=world.device, resident=resident
    )
    fit = Fit(settings, world, schedule, recipe, model, stepper, dataset, state, scratch, logger)
    _announce(fit, version)
    with signals.handled(fit.stop.set):
        if resumed:
            fit.resume(resumed)
        else:
            fit.begin(has_weights=origin is not None)
        fit.run()
        return _conclude(fit, version)


def _start(settings: FitSettings) -> Checkpoint | None:
    start = settings.init_from and checkpoint_at(settings.init_from, settings.staging_dir)
    location = settings.resume_from_checkpoint or start
    return read_checkpoint(fetched(location, settings.staging_dir)) if location else None


def _model(plan: Plan, start: Checkpoint | None, dropout_seed: int) -> Model:
    torch.manual_seed(plan.seed)
    model = model_from(plan.card, start.weights) if start else new_model(plan.card)
    torch.manual_seed((plan.seed + dropout_seed) % 2**63)
    return model


def _open_logger(
    claim: Claim,
    asked: Planner,
    schedule: Schedule,
    model: Model,
    state: FitState,
    stack: ExitStack,
) -> FitLogger:
    settings, plan = asked.settings, schedule.plan
    size = 16 * sum(parameter.numel() for parameter in model.parameters())
    best = (
        settings.save_n_models_with_lowest_fitting_loss
        + settings.save_n_models_with_lowest_val_loss
    )
    files = 2 if claim.state else 2 + best + schedule.periodic_checkpoints()
    claim.version.folder.check_writable(files * size, f"{files} checkpoints")
    saved = claim.state and claim.state.fit
    request = (saved and saved.request) or request_of(asked, plan)
    if not saved:
        claim.version.write_record(request, asked.folder.root, state)
    logger = FitLogger(claim.version, claim.lease, settings, request, plan, state.step)
    stack.callback(logger.close)
    logger.write_hparams()
    return logger


def _announce(fit: Fit, version: Version) -> None:
    plan, world = fit.schedule.plan, fit.world
    if fit.state.finished:
        note(f"The fit in {version.folder} has ended already, and is kept.")
        return
    network = ", ".join(f"{name} {value}" for name, value in plan.card.network.items())
    limits = {"steps": plan.max_steps, "s": plan.time_limit}
    length = " or ".join(f"{limit:.10g} {unit}" for unit, limit in limits.items() if limit)
    note(
        f"{'Resuming' if fit.state.step else 'Fitting'} in {version.folder}: {plan.card.method} "
        f"({network}), batch {plan.global_batch} of {fit.recipe.box}³, for {length}, on "
        f"{world.size} × {world.device.type} in {str(fit.model.dtype).split('.')[1]}."
    )
    if fit.schedule.folder.factors:
        least, most = fit.recipe.voxel_sizes
        note(f"Subtomograms with voxels outside {least:g} to {most:g} Å are resampled for it.")
    if not fit.schedule.folder.counts["val"]:
        note("There are no validation subtomograms, so there is no validation.")
    if world.is_rank_zero and fit.recipe.box < (least := fit.recipe.smallest_good_box):
        warn(
            f"Boxes of {fit.recipe.box}³ give this recipe a poorer result. If the tomogram allows "
            f"it, prepare and fit with a --subtomo-size of {least} or more."
        )
    world.warn_of_idle_gpus()


def _conclude(fit: Fit, version: Version) -> str:
    plan, state, world = fit.schedule.plan, fit.state, fit.world
    final = version.folder / final_name(state)
    if fit.logger:
        version.write_record(fit.logger.request, fit.schedule.folder.root, state)
    if any(world.all_gather(fit.stop.signal)):
        raise Interrupted("Stopped by a signal, just as the fit had ended.")
    few = state.step < min(_FEW_STEPS, plan.max_steps or _FEW_STEPS)
    if world.is_rank_zero and plan.time_limit and few:
        warn(f"{state.step} steps are too few to trust this model. Raise --time-limit.")
    note(f"The fit ended at step {state.step}, after {state.seconds:.0f} s: {final}")
    return str(final)
