"""Going on from a checkpoint: this fit's own newest state, or one that the user names."""

from ddw.checkpoints.checkpoint import Checkpoint
from ddw.checkpoints.state import FitState
from ddw.errors import SettingsError
from ddw.fitting.fit import Fit
from ddw.fitting.schedule import Schedule


def carried_over(checkpoint: Checkpoint, schedule: Schedule) -> FitState:
    """Another fit's state, as the start of this one."""
    theirs, batch = checkpoint.fit, schedule.plan.global_batch
    state = theirs.state.model_copy(deep=True) if theirs else FitState(epoch=checkpoint.epoch)
    if not theirs or (theirs.subtomos, theirs.plan.global_batch) != (
        schedule.folder.identity,
        batch,
    ):
        # Its epochs may have had another number of steps, so those are counted anew.
        state.position, state.loss_sum, state.calibration = 0, 0.0, []
        state.step = state.epoch * -(-schedule.epoch_size // batch)
        state.samples = state.epoch * schedule.epoch_size
    state.finished, state.checkpoints_due = False, []
    state.last_done = dict.fromkeys(state.last_done, schedule.progress(state))
    if schedule.progress(state) >= 1 and not state.position:
        raise SettingsError(
            f"That checkpoint has {state.epoch} epochs and {state.seconds:.0f} s behind it. "
            "Raise --num-epochs or --time-limit, or start from it with --init-from."
        )
    return state


def restore(fit: Fit, checkpoint: Checkpoint) -> None:
    """The optimizers' moments, but not their settings, and the latest generation."""
    for optimizer, saved in zip(fit.stepper.optimizers, checkpoint.optimizers, strict=False):
        optimizer.load_state_dict(optimizer.state_dict() | {"state": saved["state"]})
    if checkpoint.fit:
        fit.filling_weights = checkpoint.fit.filling_weights
        if checkpoint.fit.scaler:
            fit.stepper.scaler.load_state_dict(checkpoint.fit.scaler)
    elif checkpoint.epoch >= (fit.schedule.plan.every["update"] or 0):
        fit.filling_weights = checkpoint.weights  # DeepDeWedge does not keep the ones that it used
    fit.resume()
