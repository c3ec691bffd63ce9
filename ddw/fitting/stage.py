"""fit-model: take the cubes and a version folder, plan or resume, and run the steps."""

from contextlib import ExitStack
from pathlib import Path

import torch

from ddw.console import note, warn
from ddw.errors import Interrupted
from ddw.fitting.claiming import Claim, claimed, request_of
from ddw.fitting.fit import Fit
from ddw.fitting.generations import workspace
from ddw.fitting.journal import Journal
from ddw.fitting.lightning import run_steps
from ddw.fitting.plan import Plan
from ddw.fitting.planning import Planner
from ddw.fitting.resuming import carried_over, restore, state_in
from ddw.fitting.samples import Dataset, wedges_of
from ddw.fitting.schedule import Schedule, State
from ddw.inference.checkpoint import Checkpoint, model_from, read_checkpoint
from ddw.inference.model import Model, memory_advice
from ddw.inference.versions import FitRecord, Version, checkpoint_name
from ddw.parallel import signals
from ddw.parallel.team import Team
from ddw.settings.stages import FitSettings
from ddw.storage.remote import fetched
from ddw.subtomos.custody import as_reader
from ddw.subtomos.folder import CubeFolder

_FEW_STEPS = 100


def fit_model(settings: FitSettings, team: Team) -> str:
    """Returns where the last checkpoint is."""
    with memory_advice(team.device, "Lower --batch-size or --subtomo-size"), ExitStack() as stack:
        dataset = _open_cubes(settings, team, stack)
        folder, wedges = dataset.folder, dataset.wedges
        start = team.lead(lambda: _named_checkpoint(settings))
        plan = team.lead(Planner(settings, folder, wedges, team, start).plan)
        request = request_of(settings, folder, wedges, start)
        claim = stack.enter_context(team.holding(lambda: claimed(settings, request, team.size)))
        version, saved = team.tell(claim and (claim.version, claim.state))

        resumed = saved or (start if settings.resume_from_checkpoint else None)
        schedule = Schedule(Plan.model_validate(saved.fit["plan"]) if saved else plan, folder)
        state = (
            state_in(saved) if saved else carried_over(resumed, schedule) if resumed else State()
        )
        model = _model(schedule.plan, resumed or start, state.step * team.size + team.rank)
        fit = Fit(
            schedule=schedule,
            model=model.placed(team.device, settings.precision),
            dataset=dataset,
            state=state,
            team=team,
            workspace=_open_workspace(settings, schedule, version, team, stack),
            journal=_open_journal(claim, settings, schedule, model, state, stack)
            if claim
            else None,
            settings=settings,
        )
        _announce(fit, version)
        with signals.handled(fit.stop.set):
            if resumed:
                restore(fit, resumed)
            else:
                fit.begin(has_weights=start is not None)
            if not state.finished:
                run_steps(fit)
            return _conclude(fit, version)


def _open_cubes(settings: FitSettings, team: Team, stack: ExitStack) -> Dataset:
    root = Path(settings.cubes_folder)
    stack.enter_context(team.holding(lambda: as_reader(root)))
    folder = team.lead(lambda: CubeFolder.open(root))
    team.require_same(lambda: CubeFolder.open(root).identity, root, "--subtomo-dir")
    return Dataset(folder, team.lead(lambda: wedges_of(folder, settings)))


def _named_checkpoint(settings: FitSettings) -> Checkpoint | None:
    location = settings.resume_from_checkpoint or settings.init_from
    return read_checkpoint(fetched(location, settings.staging_dir)) if location else None


def _model(plan: Plan, start: Checkpoint | None, dropout_seed: int) -> Model:
    torch.manual_seed(plan.seed)
    model = model_from(plan.card, start.weights) if start else Model(plan.card)
    torch.manual_seed((plan.seed + dropout_seed) % 2**63)
    return model


def _open_workspace(
    settings: FitSettings, schedule: Schedule, version: Version, team: Team, stack: ExitStack
) -> Path:
    where = (
        schedule.folder,
        settings.scratch_dir,
        version.folder.local,
        len(schedule.cubes_to_fill(1)),
    )
    folder: Path = team.tell(stack.enter_context(team.holding(lambda: workspace(*where))))
    team.require_shared(folder, "--scratch-dir")
    return folder


def _open_journal(
    claim: Claim,
    settings: FitSettings,
    schedule: Schedule,
    model: Model,
    state: State,
    stack: ExitStack,
) -> Journal:
    size = 16 * sum(parameter.numel() for parameter in model.parameters())
    best = (
        settings.save_n_models_with_lowest_fitting_loss
        + settings.save_n_models_with_lowest_val_loss
    )
    files = 2 if claim.state else 2 + best + schedule.periodic_checkpoints()
    claim.version.folder.check_writable(files * size, f"{files} checkpoints")
    if not claim.state:
        record = FitRecord(
            request=claim.request,
            batch_size=settings.batch_size,
            global_batch=schedule.plan.global_batch,
            subtomo_dir=str(schedule.folder.root.absolute()),
        )
        claim.version.write_record(record)
    journal = Journal(claim.version, claim.lease, settings, state.step)
    stack.callback(journal.close)
    journal.write_hparams(schedule.plan)
    return journal


def _announce(fit: Fit, version: Version) -> None:
    plan, team, settings = fit.schedule.plan, fit.team, fit.settings
    network = ", ".join(f"{name} {value}" for name, value in plan.card.network.items())
    limits = {"steps": plan.max_steps, "s": plan.time_limit}
    length = " or ".join(f"{limit:.10g} {unit}" for unit, limit in limits.items() if limit)
    note(
        f"{'Resuming' if fit.state.step else 'Fitting'} in {version.folder}: recipe "
        f"{plan.card.recipe} ({network}), batch {plan.global_batch} of {plan.subtomo_size}³, for "
        f"{length}, on {team.size} × {team.device.type} in {str(fit.model.dtype).split('.')[1]}."
    )
    if plan.card.recipe == "paper" and settings.recipe is None and settings.unet_params_dict:
        note("Hint: --recipe tuned gives a better tomogram in a fraction of the time.")
    if not fit.schedule.folder.counts["val"]:
        note("There are no validation cubes, so there is no validation.")
    if team.leads and plan.card.recipe == "tuned" and settings.unet_params_dict:
        warn("The tuned recipe ignores --unet-params-dict, and --adam-params-dict with it.")
    team.warn_of_idle_gpus()


def _conclude(fit: Fit, version: Version) -> str:
    plan, state, team = fit.schedule.plan, fit.state, fit.team
    final = f"checkpoints/{checkpoint_name('epoch', state.epoch - 1)}"
    team.lead(lambda: version.mark_finished(final))
    if any(team.gather(fit.stop.signal)):
        raise Interrupted("Stopped by a signal, just as the fit had ended.")
    if (
        team.leads
        and plan.time_limit
        and state.step < min(_FEW_STEPS, plan.max_steps or _FEW_STEPS)
    ):
        warn(f"{state.step} steps are too few to trust this model. Raise --time-limit.")
    note(f"Fitted {state.step} steps in {state.seconds:.0f} s: {version.folder / final}")
    return str(version.folder / final)
