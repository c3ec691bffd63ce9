"""A fit's course, the same on every rank: its steps, and what happens between its epochs."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from ddw import pulse
from ddw.console import Progress
from ddw.errors import Interrupted
from ddw.fitting import measures
from ddw.fitting.generations import diverged, update_wedges
from ddw.fitting.journal import Journal
from ddw.fitting.recipes import recipe_for
from ddw.fitting.samples import Dataset, Sample
from ddw.fitting.schedule import Draw, Schedule, State
from ddw.inference.checkpoint import Checkpoint, model_from, weights_of
from ddw.inference.model import Model
from ddw.inference.versions import checkpoint_name
from ddw.parallel.signals import StopRequest
from ddw.parallel.team import Team, read_ahead
from ddw.settings.stages import FitSettings

_ROUGH_CUBES = 32


@dataclass(frozen=True)
class Batch:
    """A rank's part of a global batch of `count`. A rank with no part repeats one, at weight 0."""

    samples: list[Sample]
    draws: list[Draw]
    count: int
    weight: float


@dataclass
class Fit:
    schedule: Schedule
    model: Model
    dataset: Dataset
    state: State
    team: Team
    workspace: Path
    journal: Journal | None  # rank 0's
    settings: FitSettings
    filling_weights: dict[str, Tensor] | None = None  # those that made the current generation

    def __post_init__(self) -> None:
        self.recipe, self.stop = recipe_for(self.schedule.plan), StopRequest()
        self.dataset = replace(self.dataset, without_streaks=self.recipe.removes_streaks)
        self.threads = self.settings.num_workers
        self.clock_zero = time.monotonic()
        self.optimizers = self.recipe.optimizers(self.model)
        self.scaler = torch.amp.GradScaler(
            self.team.device.type, enabled=self.model.dtype == torch.float16
        )

    def begin(self, has_weights: bool) -> None:
        """Statistics and a first validation. A network that is already fitted fills at once."""
        draws, where = self.schedule.fixed_draws("fitting", _ROUGH_CUBES), (self.team, self.threads)
        self._normalize(0.0, 1.0)
        stored = replace(self.dataset, without_streaks=False)  # finding beads needs the scale
        if self._scales_each_pair:
            self._normalize(*measures.pooled_scales(stored, draws, self.team))
        else:
            self._normalize(*measures.statistics(lambda s, _: s.halves, stored, draws, *where))
        if not self.recipe.scales_each_pair:
            self._renormalize()
        began = time.monotonic()
        row = {"epoch": 0, "step": 0} | self._validation()
        self.state.validation_seconds = self.team.lead(lambda: time.monotonic() - began)
        self._record(row)
        if has_weights:
            self._update()

    def go_on(self) -> None:
        """Rebuild what a checkpoint does not hold. That time is not counted."""
        if self.journal and self.state.checkpoints_due:
            self.state.checkpoints_due = self.journal.missing(self.state.checkpoints_due)
            self._save_if(True)
        if self.filling_weights is not None and not self.state.finished:
            filler = model_from(self.model.card, self.filling_weights)
            self._fill(
                filler.placed(self.team.device, self.settings.precision), self.state.generation
            )
        self._normalize(self.model.loc, self.model.scale)
        self.clock_zero = time.monotonic() - self.state.seconds

    def batches(self) -> Iterator[Batch]:
        """Every remaining step's batch. What was read ahead of a wedge update is dropped."""
        with Progress("Fitting", self.schedule.progress(self.state)) as bar:
            while not self.state.finished:
                for batch in read_ahead(
                    self.schedule.batches(self.state), self._read, self.threads
                ):
                    over = self.schedule.progress(self.state) >= 1
                    if over or self.schedule.update_interrupts(self.state):
                        break
                    yield batch
                    mean = self.state.loss_sum / self.state.position
                    bar.show(
                        self.schedule.progress(self.state),
                        f"epoch {self.state.epoch}, loss {mean:.4f}",
                    )
                if self.schedule.update_interrupts(self.state):
                    self._update_within_epoch()
                else:
                    self._end_epoch()

    def loss(self, batch: Batch) -> Tensor:
        """The sum over this rank's samples."""
        samples = [sample.to(self.team.device) for sample in batch.samples]
        rngs = [draw.generator() for draw in batch.draws]
        return self.recipe.losses(self.model, samples, rngs).sum() * batch.weight

    def apply_gradients(self, batch: Batch, loss: float) -> None:
        """One collective agrees on the loss, the time, and whether anyone was asked to stop."""
        state, elapsed = self.state, time.monotonic() - self.clock_zero
        own = [loss, self.stop.signal > 0, *self._leaders_times(elapsed)]
        loss, stopping, seconds, closing = self.team.sum(own)
        if not math.isfinite(loss):
            raise diverged(f"The loss at epoch {state.epoch}")
        rates = self.recipe.rates(state.step, self.schedule.progress(state))
        for optimizer, rate in zip(self.optimizers, rates, strict=True):
            optimizer.param_groups[0]["lr"] = rate
            self.scaler.unscale_(optimizer)
        overflowed = False
        if self.recipe.gradient_limit:
            norm = torch.nn.utils.clip_grad_norm_(
                self.model.parameters(), self.recipe.gradient_limit
            )
            overflowed = self.scaler.is_enabled() and not norm.isfinite()  # clipping has spread it
        for optimizer in self.optimizers:
            if not overflowed:
                self.scaler.step(optimizer)
            optimizer.zero_grad()
        self.scaler.update()

        state.step, state.samples = state.step + 1, state.samples + batch.count
        state.position, state.loss_sum = state.position + batch.count, state.loss_sum + loss
        state.seconds, state.closing_seconds = seconds, closing
        state.checkpoints_due = []
        pulse.beat()
        self._save_if(bool(stopping or (self.journal and self.journal.save_is_due)))
        if stopping:
            self._interrupt()

    def _leaders_times(self, elapsed: float) -> list[float]:
        if self.journal is None:
            return [0.0, 0.0]
        step_seconds = elapsed / max(self.state.step, 10)
        closing = 3 * step_seconds + 1.5 * self.state.validation_seconds + 0.5
        limit = self.schedule.plan.time_limit or 0.0
        return [elapsed, min(closing + 5 * self.journal.save_seconds, 0.2 * limit)]

    def _read(self, draws: list[Draw]) -> Batch:
        own = self.team.share(draws)
        read = own or draws[:1]
        return Batch(
            [self.dataset.read(draw.cube) for draw in read], read, len(draws), float(bool(own))
        )

    def _update_within_epoch(self) -> None:
        self._update()
        self._record({"epoch": self.state.epoch, "step": self.state.step - 1})
        self.state.last_done["update"] = self.schedule.progress(self.state)

    def _end_epoch(self) -> None:
        """Validation, then the wedge update, then checkpoints: DeepDeWedge's order."""
        state, progress = self.state, self.schedule.progress(self.state)
        due = [chore for chore in self.schedule.plan.every if self.schedule.due(chore, state)]
        row: dict[str, float] = {"epoch": state.epoch, "step": state.step - 1}
        if state.position:
            row["fitting_loss"] = state.loss_sum / state.position
        if "validation" in due:
            row |= self._validation()
        if "update" in due:
            self._update()
        self._record(row, with_statistics="update" in due)

        names = [checkpoint_name("epoch", state.epoch)] if "checkpoint" in due else []
        if self.journal and ("validation" in due or self.schedule.plan.every["validation"]):
            names += self.journal.ranked_names(row, ("fitting_loss", "val_loss"))
        state.epoch, state.position, state.loss_sum = state.epoch + 1, 0, 0.0
        state.last_done |= dict.fromkeys(due, progress)
        state.finished, state.checkpoints_due = progress >= 1, names
        self._save_if(bool(names))

    def _validation(self) -> dict[str, float]:
        def loss(sample: Sample, draw: Draw) -> Tensor:
            return self.recipe.losses(self.model, [sample], [draw.generator()])

        draws = self.schedule.fixed_draws("val", self.schedule.plan.validated_cubes)
        self.model.eval()
        row = {}
        if draws:
            (row["val_loss"],) = measures.averaged(
                loss, 1, self.dataset, draws, self.team, self.threads
            )
            if not math.isfinite(row["val_loss"]):
                raise diverged("The validation loss")
        if self.journal and self.state.step:
            self._preview(self.journal, (draws or self.schedule.fixed_draws("fitting", 1))[0])
        self.model.train()
        return row

    @torch.no_grad()
    def _preview(self, journal: Journal, draw: Draw) -> None:
        prepared = replace(self.dataset, generation=None)
        before = prepared.read(draw.cube).halves.mean(0).to(self.team.device)
        journal.preview(before, self.model.on_any_size(before[None])[0], self.state.step - 1)

    def _update(self) -> None:
        self._fill(self.model, self.state.generation + 1)
        self.state.generation += 1
        self.filling_weights = weights_of(self.model)
        if not self.recipe.scales_each_pair:
            self._renormalize()

    def _fill(self, filler: Model, number: int) -> None:
        filler.eval()
        updated = update_wedges(
            replace(self.dataset, scales=self._scales(filler.loc, filler.scale)),
            self.schedule.cubes_to_fill(number),
            lambda sample: self.recipe.filled(filler, sample),
            self.workspace / f"generation-{number}",
            self.team,
            self.threads,
            lambda: self.stop.signal > 0,
        )
        filler.train()
        if updated is None:
            self._save_if(self.state.step > 0)
            self._interrupt()
        else:
            self.dataset = updated

    def _renormalize(self) -> None:
        def network_input(sample: Sample, draw: Draw) -> Tensor:
            return self.recipe.examples([sample], [draw.generator()]).inputs

        draws = self.schedule.fixed_draws("fitting")
        self._normalize(
            *measures.statistics(network_input, self.dataset, draws, self.team, self.threads)
        )

    def _normalize(self, loc: float, scale: float) -> None:
        self.model.loc, self.model.scale = loc, scale
        self.dataset = replace(self.dataset, scales=self._scales(loc, scale))

    @property
    def _scales_each_pair(self) -> bool:
        return self.recipe.scales_each_pair and self.dataset.folder.manifest is not None

    def _scales(self, loc: float, scale: float) -> list[tuple[float, float]]:
        manifest = self.dataset.folder.manifest
        if manifest and self._scales_each_pair:
            return [(origin.mean, origin.deviation) for origin in manifest.tomograms]
        return [(loc, scale)] * len(self.dataset.wedges)

    def _record(self, row: dict[str, float], with_statistics: bool = True) -> None:
        if with_statistics:
            row |= {"normalization/loc": self.model.loc, "normalization/scale": self.model.scale}
        self.state.history.append(row)
        if self.journal:
            self.journal.log(row)

    def _save_if(self, wanted: bool) -> None:
        if not (wanted and self.journal):
            return
        weights, state = weights_of(self.model), self.state
        if not all(value.isfinite().all() for value in weights.values()):
            raise diverged("A weight")
        course = {
            "plan": self.schedule.plan.model_dump(mode="json"),
            "state": state.model_dump(),
            "cubes": self.dataset.folder.identity,
            "filling_weights": self.filling_weights,
            "scaler": self.scaler.state_dict(),
        }
        optimizers = [optimizer.state_dict() for optimizer in self.optimizers]
        checkpoint = Checkpoint(
            self.model.card, weights, state.epoch, state.step, optimizers, course
        )
        self.journal.save(checkpoint, state.checkpoints_due, state.history)

    def _interrupt(self) -> None:
        self.team.barrier()  # the state is on disk before any rank ends the job
        raise Interrupted(
            f"Stopped by a signal at epoch {self.state.epoch}, step {self.state.step}."
        )
