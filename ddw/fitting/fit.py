"""A fit, the same on every rank: steps, validation, the wedge update, checkpoints."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NoReturn

import torch
from torch import Tensor

from ddw import heartbeat
from ddw.checkpoints.checkpoint import Checkpoint, model_from, weights_of
from ddw.checkpoints.state import FitState, Row, SavedFit
from ddw.checkpoints.versions import checkpoint_name
from ddw.distributed.signals import StopRequest
from ddw.distributed.world import World
from ddw.errors import Interrupted
from ddw.events import Progress, note
from ddw.fitting import statistics, validation
from ddw.fitting.logger import FitLogger
from ddw.fitting.schedule import Draw, Schedule
from ddw.fitting.step import Batch, Stepper
from ddw.fitting.wedge_update import diverged, update_wedges
from ddw.inference.blocks import Blocks
from ddw.models.model import Model
from ddw.physics.scale import Scale
from ddw.recipes.base import Recipe
from ddw.settings.stages import FitSettings
from ddw.subtomos.dataset import SubtomoDataset
from ddw.threads import read_ahead


@dataclass
class Fit:
    settings: FitSettings
    world: World
    schedule: Schedule
    recipe: Recipe
    model: Model
    stepper: Stepper
    dataset: SubtomoDataset
    state: FitState
    workspace: Path  # for the generations of filled subtomograms
    logger: FitLogger | None  # rank 0's
    filling_weights: dict[str, Tensor] | None = None  # those that made the current generation
    stop: StopRequest = field(default_factory=StopRequest)
    _clock_zero: float = field(default_factory=lambda: time.monotonic())
    _score: str = ""  # for the progress line

    def run(self) -> None:
        with Progress("Fitting", self.schedule.progress(self.state)) as progress:
            while not self.state.finished:
                self._take_steps(progress)
                if self.schedule.update_interrupts(self.state):
                    self._update_within_epoch()
                else:
                    self._end_epoch()
        if self.logger:
            self.logger.wait()

    def begin(self, has_weights: bool) -> None:
        """Statistics and a first validation. A network that is already fitted fills at once."""
        self._normalize(
            statistics.first_scale(self.recipe, self.dataset, self.schedule, self.world)
        )
        self._calibrate(fresh=not has_weights)
        began = time.monotonic()
        row = {"epoch": 0, "step": 0} | self._validate()
        self.state.validation_seconds = self.world.on_rank_zero(lambda: time.monotonic() - began)
        self._record(row)
        if has_weights:
            self._update_wedges()

    def resume(self, checkpoint: Checkpoint) -> None:
        """Take the optimizers' moments, and rebuild the generation. That time is not counted."""
        self.stepper.load(checkpoint.optimizers, checkpoint.fit.scaler if checkpoint.fit else {})
        if checkpoint.fit:
            self.filling_weights = checkpoint.fit.filling_weights
        elif checkpoint.epoch >= (self.schedule.plan.every["update"] or 0):
            self.filling_weights = checkpoint.weights  # DeepDeWedge does not keep those it used
        if self.logger and self.state.checkpoints_due:
            self._save_if(True, self.logger.missing(self.state.checkpoints_due))
        if self.state.finished:
            return
        self._normalize(self.model.scale)
        self._calibrate(fresh=False)
        if self.filling_weights is not None:
            filler = model_from(self.model.card, self.filling_weights)
            filler.placed(self.world.device, self.settings.precision)
            self._fill(filler, self.state.generation)
            self._normalize(self.model.scale)
        self._clock_zero = time.monotonic() - self.state.seconds

    # Steps

    def _take_steps(self, progress: Progress) -> None:
        """Until the epoch ends, the fit does, or a wedge update is due."""
        state, schedule, losses = self.state, self.schedule, []
        interval = self.recipe.defaults.get(self.world.device.type, self.recipe.defaults["cuda"])
        # A GPU would stand idle while a resident subtomogram is read for the first time.
        ahead = self.world.device.type == "cuda" or not self.dataset.resident
        threads = self.settings.num_workers if ahead else 0
        for batch in read_ahead(schedule.batches(state), self._read, threads):
            if schedule.progress(state) >= 1 or schedule.update_interrupts(state):
                break
            losses.append(self.stepper.step(batch, state.step, schedule.progress(state)))
            state.step, state.samples = state.step + 1, state.samples + batch.count
            state.position, state.checkpoints_due = state.position + batch.count, []
            heartbeat.beat()
            if state.step % interval.agreement_steps == 0:
                self._agree(losses)
                detail = self._score or f"loss {state.loss_sum / state.position:.4f}"
                progress.show(schedule.progress(state), f"epoch {state.epoch}, {detail}")
        self._agree(losses)

    def _read(self, draws: list[Draw]) -> Batch:
        own = self.world.share(draws)
        read = own or draws[:1]
        return Batch([self.dataset[d.subtomo] for d in read], read, len(draws), float(bool(own)))

    def _agree(self, losses: list[Tensor]) -> None:
        """One all-reduce agrees on the loss, the time, and whether any rank was asked to stop."""
        if not losses:
            return
        state, own_loss = self.state, float(sum(losses[1:], losses[0]))
        own = [own_loss, self.stop.signal > 0, *self._rank_zero_times(len(losses))]
        loss, stopping, state.seconds, state.closing_seconds = self.world.all_reduce(own)
        losses.clear()
        if not math.isfinite(loss):
            raise diverged(f"The loss at epoch {state.epoch}")
        state.loss_sum += loss
        self._save_if(bool(stopping or (self.logger and self.logger.save_is_due)))
        if stopping:
            self._interrupt()

    def _rank_zero_times(self, steps: int) -> list[float]:
        """The seconds so far, and those to keep back for the fit's end. Zero on other ranks."""
        if self.logger is None:
            return [0.0, 0.0]
        elapsed = time.monotonic() - self._clock_zero
        closing = (2 + steps) * elapsed / max(self.state.step, 10) + 0.5
        closing += 1.5 * self.state.validation_seconds + 5 * self.logger.save_seconds
        return [elapsed, min(closing, 0.2 * (self.schedule.plan.time_limit or 0.0))]

    # Between steps

    def _end_epoch(self) -> None:
        """Validation, then the wedge update, then checkpoints: DeepDeWedge's order."""
        state, progress = self.state, self.schedule.progress(self.state)
        due = [task for task in self.schedule.plan.every if self.schedule.due(task, state)]
        row: Row = {"epoch": state.epoch, "step": state.step - 1}
        if state.position:
            row["fitting_loss"] = state.loss_sum / state.position
        if progress >= 1:
            self._undo_unless_better()
        if "validation" in due:
            row |= self._validate()
        if "update" in due:
            self._update_wedges()
        self._record(row, with_statistics="update" in due)

        names = [checkpoint_name("epoch", state.epoch)] if "checkpoint" in due else []
        if self.logger and ("validation" in due or self.schedule.plan.every["validation"]):
            names += self.logger.ranked_names(row, ("fitting_loss", "val_loss"))
        state.epoch, state.position, state.loss_sum = state.epoch + 1, 0, 0.0
        state.last_done |= dict.fromkeys(due, progress)
        state.finished, state.checkpoints_due = progress >= 1, names
        self._save_if(bool(names), names)

    def _update_within_epoch(self) -> None:
        self._update_wedges()
        self._record({"epoch": self.state.epoch, "step": self.state.step - 1})
        self.state.last_done["update"] = self.schedule.progress(self.state)

    def _validate(self) -> Row:
        recipe, model, prepared = self.recipe, self.model.eval(), self.dataset.with_generation(None)
        loss = validation.validation_loss(recipe, model, self.dataset, self.schedule, self.world)
        if self.logger and self.state.step:
            before, after = validation.before_and_after(recipe, model, prepared)
            self.logger.preview(before, after, self.state.step - 1)
        if self.logger and self.settings.verbose and (blocks := self._scored_blocks):
            tomogram = prepared.folder.tomogram_of(prepared.folder.subtomos("val")[0])
            self._score = validation.recovered_signal(recipe.applied(model, tomogram), blocks)
        model.train()
        return {} if loss is None else {"val_loss": loss}

    def _undo_unless_better(self) -> None:
        """Pretrained weights come back if unseen data shows no gain."""
        earlier, unseen = self.model.before_fit(), (self.dataset, self.schedule, self.world)
        if not (earlier and self.dataset.folder.counts["val"]):
            return
        if not validation.is_better(self.recipe, self.model, earlier, *unseen):
            self.model.load_state_dict(earlier.state_dict())
            note("The fit gains nothing on unseen data, so the general model is kept as it was.")

    @cached_property
    def _scored_blocks(self) -> Blocks | None:
        prepared = self.dataset.with_generation(None)
        return validation.scored_blocks(prepared, self.model.card.voxel_size)

    def _update_wedges(self) -> None:
        self._fill(self.model, self.state.generation + 1)
        self.state.generation += 1
        self.filling_weights = weights_of(self.model)
        if scale := statistics.next_scale(self.recipe, self.dataset, self.schedule, self.world):
            self._normalize(scale)

    def _fill(self, filler: Model, generation: int) -> None:
        filler.eval()
        updated = update_wedges(
            statistics.normalized(self.dataset, self.recipe, filler.scale),
            self.schedule.subtomos_to_fill(generation),
            lambda subtomo: self.recipe.filled(filler, subtomo),
            self.workspace / f"generation-{generation}",
            self.world,
            self.settings.num_workers,
            lambda: self.stop.signal > 0,
        )
        filler.train()
        if updated is None:
            self._save_if(self.state.step > 0)
            self._interrupt()
        self.dataset = updated

    def _normalize(self, scale: Scale) -> None:
        self.model.scale = scale
        self.dataset = statistics.normalized(self.dataset, self.recipe, scale)

    def _calibrate(self, fresh: bool) -> None:
        state, prepared = self.state, self.dataset.with_generation(None)
        known = bool(state.calibration)
        state.calibration = state.calibration or statistics.calibration(
            self.recipe, self.model, prepared, self.schedule, self.world
        )
        means = torch.tensor(state.calibration, dtype=torch.float64)
        imagings = [*map(self.dataset.imaging, range(len(self.dataset.wedges)))]
        self.recipe.calibrate(means, imagings, self.model)
        if not known:
            self.recipe.initialize(self.model, fresh)

    # Records

    def _record(self, row: Row, with_statistics: bool = True) -> None:
        if with_statistics:
            row["normalization/loc"], row["normalization/scale"] = self.model.scale
        self.state.history.append(row)
        if self.logger:
            self.logger.log(row)

    def _save_if(self, wanted: bool, names: Sequence[str] = ()) -> None:
        """The state to resume from, and a copy of it under each of `names`."""
        if not (wanted and self.logger):
            return
        weights, state = weights_of(self.model), self.state
        if not all(value.isfinite().all() for value in weights.values()):
            raise diverged("A weight")
        saved = SavedFit(
            plan=self.schedule.plan,
            state=state,
            subtomos=self.dataset.folder.identity,
            filling_weights=self.filling_weights,
            scaler=self.stepper.scaler.state_dict(),
            request=self.logger.request,
        )
        optimizers = [optimizer.state_dict() for optimizer in self.stepper.optimizers]
        checkpoint = Checkpoint(
            self.model.card, weights, state.epoch, state.step, optimizers, saved
        )
        self.logger.save(checkpoint, state, names)

    def _interrupt(self) -> NoReturn:
        if self.logger:
            self.logger.wait()
        self.world.barrier()  # the state is on disk before any rank ends the job
        raise Interrupted(
            f"Stopped by a signal at epoch {self.state.epoch}, step {self.state.step}."
        )
