"""One step of a fit: a LightningModule, which Lightning Fabric runs under DDP.

Fabric leaves the loop, the processes and the signals to us; docs/architecture.md says why they
must be ours.
"""

import logging
import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from lightning_fabric import Fabric
from lightning_fabric.plugins.environments import LightningEnvironment
from lightning_fabric.strategies import DDPStrategy, SingleDeviceStrategy, Strategy
from pytorch_lightning import LightningModule
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ddw.distributed.world import World, average_in_float64
from ddw.fitting.replay import Replayed
from ddw.fitting.schedule import Draw
from ddw.models.model import Model
from ddw.networks.muon import Muon
from ddw.recipes.base import Arguments, Recipe
from ddw.subtomos.dataset import Subtomo

_LEAST_LOSS_SCALE = 2.0**-10  # gradients that still overflow float16 there have diverged


@dataclass(frozen=True)
class Batch:
    """A rank's part of a global batch of `count`. A rank with no part repeats one, at weight 0."""

    subtomos: list[Subtomo]
    draws: list[Draw]
    count: int
    weight: float


class FitModule(LightningModule):
    """With `graphs`, a GPU replays the network's passes and Muon's as CUDA graphs."""

    def __init__(self, model: Model, recipe: Recipe, adam: Arguments, graphs: bool = False) -> None:
        super().__init__()
        self.model, self.recipe, self.adam = model, recipe, adam
        # In float16, a pass asks whether it has overflowed.
        suited = recipe.replayable and model.device.type == "cuda" and model.dtype != torch.float16
        suited &= type(recipe).losses is Recipe.losses  # a graph would pass over another loss
        self._replayed = Replayed(self._loss_and_gradients) if graphs and suited else None
        self.weights = {name: one for name, one in model.named_parameters() if one.requires_grad}

    def forward(self, batch: Batch, part: slice) -> Tensor:
        """The sum of the losses of a part of the batch."""
        rngs = [draw.generator() for draw in batch.draws[part]]
        subtomos = batch.subtomos[part]
        if self._replayed is None:
            return self.recipe.losses(self.model, subtomos, rngs).sum() * batch.weight
        known = self._replayed(self.recipe.task(subtomos, rngs))
        return _KnownGradients.apply(known, *self.weights.values()) * batch.weight

    def _loss_and_gradients(self, task: Sequence[Tensor]) -> list[Tensor]:
        """Through views of the weights, which DDP's hooks and streams know nothing of."""
        views = {name: one.detach().requires_grad_() for name, one in self.weights.items()}
        network = partial(torch.func.functional_call, self.model, views)
        loss = self.recipe.losses_on(network, *task).sum()
        return [loss.detach(), *torch.autograd.grad(loss, list(views.values()))]

    def configure_optimizers(self) -> Any:
        optimizers = self.recipe.optimizers(self.model, self.adam)
        for optimizer in optimizers:
            if self._replayed and isinstance(optimizer, Muon):
                optimizer.directions = Replayed(optimizer.directions)
        return optimizers


class _KnownGradients(torch.autograd.Function):
    """Joins a loss to the weights by gradients that were computed with it, so DDP averages them."""

    @staticmethod
    def forward(context: Any, known: Sequence[Tensor], *weights: Tensor) -> Tensor:
        loss, *context.gradients = known
        return loss.clone()

    @staticmethod
    def backward(context: Any, *factors: Tensor) -> tuple[Tensor | None, ...]:
        return None, *torch._foreach_mul(context.gradients, factors[0])


class Stepper:
    """Gradients are accumulated over parts of at most `device_batch` subtomograms.

    In float16, a step whose gradients overflow is skipped. Only that makes a step wait.
    """

    def __init__(self, module: FitModule, world: World, backend: str, device_batch: int) -> None:
        self._module, self._world, self._device_batch = module, world, device_batch
        self.optimizers: list[torch.optim.Optimizer] = module.configure_optimizers()
        self.scaler = torch.amp.GradScaler(
            world.device.type, enabled=module.model.dtype == torch.float16
        )
        self._fabric, self._distributed = under_fabric(module, world, backend)

    def load(self, optimizers: list[dict[str, Any]], scaler: dict[str, Any]) -> None:
        """The optimizers' moments, but not their settings."""
        for optimizer, saved in zip(self.optimizers, optimizers, strict=False):
            optimizer.load_state_dict(optimizer.state_dict() | {"state": saved["state"]})
        if scaler:
            self.scaler.load_state_dict(scaler)

    def step(self, batch: Batch, number: int, progress: float) -> Tensor:
        """Returns this rank's summed loss, on its device: reading it would wait for the step."""
        losses, starts = [], range(0, len(batch.draws), self._device_batch)
        for start in starts:
            waits = start != starts[-1]
            with torch.enable_grad(), self._fabric.no_backward_sync(self._distributed, waits):
                loss = self._distributed(batch, slice(start, start + self._device_batch))
                # DDP takes the mean over ranks; this makes it the mean over the global batch.
                self._fabric.backward(self.scaler.scale(loss * (self._world.size / batch.count)))
            losses.append(loss.detach().double())
        self._move_weights(self._module.recipe.rates(number, progress, self._module.adam))
        total = sum(losses[1:], losses[0])
        if self.scaler.is_enabled() and self.scaler.get_scale() < _LEAST_LOSS_SCALE:
            return total * math.nan  # or every further step would be skipped, unnoticed
        return total

    def _move_weights(self, rates: list[float]) -> None:
        for optimizer, rate in zip(self.optimizers, rates, strict=True):
            optimizer.param_groups[0]["lr"] = rate
            self.scaler.unscale_(optimizer)
        self._module.recipe.adjust_gradients()
        overflowed = False
        if limit := self._module.recipe.gradient_limit:
            norm = torch.nn.utils.clip_grad_norm_(
                self._module.weights.values(), limit, foreach=True
            )
            overflowed = self.scaler.is_enabled() and not norm.isfinite()  # clipping has spread it
        for optimizer in self.optimizers:
            if not overflowed:
                self.scaler.step(optimizer)
            optimizer.zero_grad()
        self.scaler.update()


class _Ranks(LightningEnvironment):
    """Tells Lightning that the ranks exist already, each as a node with one device."""

    def __init__(self, world: World) -> None:
        super().__init__()
        self._world = world

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def local_rank(self) -> int:
        return 0

    def node_rank(self) -> int:
        return self._world.rank


class _RepeatableDDP(DDPStrategy):
    """On the CPU, a resumed fit then has the same bits as an unbroken one."""

    gradient_group: Any

    def setup_module(self, module: nn.Module) -> DistributedDataParallel:
        """Not on a side stream, as Fabric would: nothing waits for that stream's broadcast."""
        devices = None if self.root_device.type == "cpu" else [self.root_device.index]
        distributed = DistributedDataParallel(
            module,
            devices,
            process_group=self.gradient_group,
            broadcast_buffers=False,  # no step changes them
        )
        if self.root_device.type == "cpu" and self.world_size > 2:  # two add up alike in any order
            distributed.register_comm_hook(None, average_in_float64)
        return distributed


def under_fabric(module: LightningModule, world: World, backend: str) -> tuple[Fabric, Any]:
    strategy: Strategy = SingleDeviceStrategy(world.device)
    if world.size > 1:
        strategy = _RepeatableDDP(parallel_devices=[world.device], process_group_backend="gloo")
        strategy.gradient_group = world.gradient_group(backend)
    for name in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", "Grad strides")  # they differ only along axes of length 1
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="pytorch_lightning|lightning_fabric")
        warnings.filterwarnings("ignore", "`broadcast_buffers`")  # torch 2.10 has no other name
        cuda = world.device.type == "cuda"
        fabric = Fabric(
            accelerator="cuda" if cuda else "cpu",
            devices=[world.device.index] if cuda else 1,
            num_nodes=world.size,
            strategy=strategy,
            plugins=[_Ranks(world)],
        )
        fabric.launch()
        distributed = fabric.setup_module(module, move_to_device=False)
    return fabric, distributed
