"""fit-model: take the cubes and a version folder, plan or resume, and run the steps."""

import time
from contextlib import ExitStack
from pathlib import Path

import torch

from ddw.console import note, warn
from ddw.errors import DdwError, SettingsError
from ddw.fitting.claiming import Claim, claimed, request_of
from ddw.fitting.fit import Fit
from ddw.fitting.generations import workspace
from ddw.fitting.journal import Journal
from ddw.fitting.lightning import run_steps
from ddw.fitting.plan import Plan
from ddw.fitting.planning import Planner
from ddw.fitting.recipes import recipe_for
from ddw.fitting.samples import Dataset, wedges_of
from ddw.fitting.schedule import Schedule, State
from ddw.inference.checkpoint import Checkpoint, model_from, read_checkpoint
from ddw.inference.model import Model, out_of_memory
from ddw.inference.versions import FitRecord
from ddw.parallel import signals
from ddw.parallel.team import Team
from ddw.settings.stages import FitSettings
from ddw.storage.remote import fetched
from ddw.subtomos.custody import as_reader
from ddw.subtomos.folder import CubeFolder


def fit_model(settings: FitSettings, team: Team) -> str:
    """Returns where the last checkpoint is."""
    stop = signals.StopRequest()
    try:
        with ExitStack() as stack:
            return _fit(settings, team, stack, stop)
    except (RuntimeError, MemoryError) as error:
        if not out_of_memory(error):
            raise
        raise DdwError(
            f"{team.device} ran out of memory. Lower --batch-size or --subtomo-size."
        ) from error


def _fit(settings: FitSettings, team: Team, stack: ExitStack, stop: signals.StopRequest) -> str:
    clock_zero, root = time.monotonic(), Path(settings.cubes_folder)
    stack.enter_context(team.holding(lambda: as_reader(root)))
    folder = team.lead(lambda: CubeFolder.open(root))
    team.require_same(lambda: CubeFolder.open(root).identity, root, "--subtomo-dir")
    wedges = team.lead(lambda: wedges_of(folder, settings))
    source = settings.resume_from_checkpoint or settings.init_from
    start = team.lead(
        lambda: read_checkpoint(fetched(source, settings.staging_dir)) if source else None
    )
    plan = team.lead(Planner(settings, folder, wedges, team, start).plan)
    request = request_of(settings, folder, wedges, start)

    claim = stack.enter_context(team.holding(lambda: claimed(settings, request, team.size)))
    version, saved = team.lead(lambda: claim and (claim.version, claim.state)) or (None, None)
    assert version is not None
    if saved and saved.fit:
        plan = Plan.model_validate(saved.fit["plan"])
    schedule, resumed = (
        Schedule(plan, folder),
        saved or (start if settings.resume_from_checkpoint else None),
    )
    state = _state(resumed, schedule, same_fit=saved is not None)
    count = len(schedule.cubes_in_use())
    held = stack.enter_context(
        team.holding(lambda: workspace(folder, settings.scratch_dir, version.folder.local, count))
    )
    scratch = team.lead(lambda: held)
    assert scratch is not None
    team.require_shared(scratch, "--scratch-dir" if settings.scratch_dir else "--subtomo-dir")

    torch.manual_seed(plan.seed)
    weights = resumed or start
    model = model_from(plan.card, weights.weights) if weights else Model(plan.card)
    torch.manual_seed((plan.seed + state.step * team.size + team.rank) % 2**63)  # for dropout
    record = FitRecord(
        request=request,
        batch_size=settings.batch_size,
        global_batch=plan.global_batch,
        subtomo_dir=str(root.absolute()),
    )
    journal = _open_journal(claim, settings, plan, model, record, state, stack) if claim else None
    fit = Fit(
        schedule,
        recipe_for(plan),
        model.placed(team.device, settings.precision),
        Dataset(folder, wedges, [(0.0, 1.0)] * len(wedges)),
        state,
        team,
        journal,
        scratch,
        settings.num_workers,
        settings.precision,
        stop,
        clock_zero,
    )
    _announce(settings, fit, str(version.folder))
    with signals.handled(stop.set):
        if resumed:
            _restore(fit, resumed)
        else:
            fit.begin(has_weights=start is not None)
        if not state.finished:
            run_steps(fit, settings.distributed_backend)
    final = f"checkpoints/epoch/epoch={state.epoch - 1}.ckpt"
    team.lead(lambda: version.write_record(record.model_copy(update={"final_checkpoint": final})))
    note(
        f"Fitted {state.step} steps in {state.seconds:.0f} s. The model is {version.folder / final}"
    )
    return str(version.folder / final)


def _state(resumed: Checkpoint | None, schedule: Schedule, same_fit: bool) -> State:
    if resumed is None:
        return State()
    state = (
        State.model_validate(resumed.fit["state"]) if resumed.fit else State(epoch=resumed.epoch)
    )
    if same_fit:
        return state
    if not resumed.fit or resumed.fit["cubes"] != schedule.folder.identity:
        # Its epochs may have had another size, so its steps are counted anew.
        state.position, state.loss_sum = 0, 0.0
        state.step = state.epoch * -(-schedule.epoch_size // schedule.plan.global_batch)
        state.samples = state.epoch * schedule.epoch_size
    state.finished, state.checkpoints_due = False, []
    state.last_done = dict.fromkeys(state.last_done, schedule.progress(state))
    if schedule.progress(state) >= 1 and not state.position:
        raise SettingsError(
            f"That checkpoint has {state.epoch} epochs and {state.seconds:.0f} s behind it already. "
            "Raise --num-epochs or --time-limit, or start from it with --init-from."
        )
    return state


def _restore(fit: Fit, checkpoint: Checkpoint) -> None:
    for optimizer, saved in zip(fit.optimizers, checkpoint.optimizers, strict=False):
        optimizer.load_state_dict(optimizer.state_dict() | {"state": saved["state"]})
    if checkpoint.fit:
        fit.filling_weights = checkpoint.fit["filling_weights"]
        if checkpoint.fit["scaler"]:
            fit.scaler.load_state_dict(checkpoint.fit["scaler"])
    elif checkpoint.epoch >= (fit.schedule.plan.every["update"] or 0):
        fit.filling_weights = checkpoint.weights
    fit.go_on()


def _open_journal(
    claim: Claim,
    settings: FitSettings,
    plan: Plan,
    model: Model,
    record: FitRecord,
    state: State,
    stack: ExitStack,
) -> Journal:
    size = 16 * sum(parameter.numel() for parameter in model.parameters())
    kept = (
        3
        + settings.save_n_models_with_lowest_fitting_loss
        + settings.save_n_models_with_lowest_val_loss
    )
    claim.version.folder.check_writable(size * (2 if claim.state else kept), "the checkpoints")
    if not claim.state:
        claim.version.write_record(record)
    journal = Journal(claim.version, claim.lease, settings, state.step)
    stack.callback(journal.close)
    journal.write_hparams(plan)
    return journal


def _announce(settings: FitSettings, fit: Fit, where: str) -> None:
    plan, team = fit.schedule.plan, fit.team
    network = ", ".join(f"{name} {value}" for name, value in plan.card.network.items())
    limits = [
        plan.max_steps and f"{plan.max_steps} steps",
        plan.time_limit and f"{plan.time_limit:g} s",
    ]
    note(
        f"{'Resuming' if fit.state.step else 'Fitting'} in {where}: recipe {plan.card.recipe} ({network}), "
        f"{plan.global_batch} cubes of {plan.subtomo_size}³ a step, for {' or '.join(filter(None, limits))}, "
        f"on {team.size} × {team.device.type} in {str(fit.model.dtype).removeprefix('torch.')}."
    )
    if plan.card.recipe == "paper" and settings.recipe is None and settings.unet_params_dict:
        note("Hint: --recipe tuned gives a better tomogram in a fraction of the time.")
    if plan.card.recipe == "tuned" and settings.unet_params_dict and team.leads:
        warn(
            "The tuned recipe has its own network, and ignores --unet-params-dict and --adam-params-dict."
        )
    if not fit.schedule.folder.counts["val"]:
        note("There are no validation cubes, so there is no validation.")
    if team.leads and team.device.type == "cpu" and torch.cuda.is_available():
        warn("A GPU is visible, but this fit runs on the CPU. Give --gpu 0 to use it.")
