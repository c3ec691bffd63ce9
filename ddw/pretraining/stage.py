"""`ddw pretrain`: the training of the general model, on any number of ranks.

Each place in the batch has its own stream of slabs, and a box depends only on the seed, the step
and that place. So a resumed run, or one on other ranks, sees the same examples.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pytorch_lightning import LightningModule
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from ddw import heartbeat
from ddw.archives import archived, unarchived
from ddw.distributed.world import World
from ddw.errors import DdwError, SettingsError
from ddw.events import note
from ddw.fitting.step import under_fabric
from ddw.models.model import compute_dtype
from ddw.models.weights import Weights
from ddw.networks.mirrors import SharedWeights
from ddw.networks.muon import Muon, kernels_and_biases, scale_gradients
from ddw.networks.whitened import WhitenedNet
from ddw.pretraining.parts import PARTS
from ddw.settings.pretraining import PretrainSettings
from ddw.storage.atomic import make_folder, write_file
from ddw.storage.lease import leased
from ddw.storage.migrations import PRETRAINING, NewerFile
from ddw.storage.versioned import DamagedFile
from ddw.threads import read_ahead

_WARM_UP_STEPS = 50


def pretrain(settings: PretrainSettings, world: World) -> str:
    """Returns the path of the weights."""
    if settings.batch_size % world.size:
        raise SettingsError(f"Give a --batch-size that {world.size} ranks can share evenly.")
    if settings.part == "caps" and not settings.init_from:
        raise SettingsError("--part caps learns from a U-Net's answers. Give it with --init-from.")
    folder = Path(settings.output_dir)
    with world.holding(lambda: leased(make_folder(folder) / ".lease", "pretraining")):
        training = _Training(settings, world, folder)
        training.run()
    return str(training.output)


class _Module(LightningModule):
    def __init__(
        self, network: nn.Module, loss: Callable[[Tensor], Tensor], number_format: torch.dtype
    ) -> None:
        super().__init__()
        self.network, self.loss, self.number_format = network, loss, number_format

    def forward(self, boxes: Tensor) -> Tensor:
        in_16_bits = self.number_format == torch.bfloat16
        with torch.autocast(boxes.device.type, torch.bfloat16, in_16_bits):
            return self.loss(boxes)


class _Training:
    def __init__(self, settings: PretrainSettings, world: World, folder: Path) -> None:
        self.settings, self.world, self.step = settings, world, 0
        self.output, self._state_file = folder / "general.safetensors", folder / "state.pt"
        self._start = Weights.read(Path(settings.init_from)) if settings.init_from else None
        part = PARTS[settings.part]
        self._shape = part.network | (self._start.network if self._start else {})
        torch.manual_seed(settings.seed)
        self.network = WhitenedNet(**self._shape).to(world.device)
        self._part = part(self.network, settings)
        kernels, biases = kernels_and_biases(self.network)
        self._shared = SharedWeights(kernels + biases, part.mirrors)
        self._shared.share_values()
        if self._start:
            new = self.network.caps.state_dict(prefix="caps.") if self.network.caps else {}
            self.network.load_state_dict(new | self._start.tensors)
        self._mean = AveragedModel(self.network)  # Izmailov et al., 2018
        self._optimizers = [
            Muon(kernels, 0, settings.weight_decay, 0.9, torch.float32),
            torch.optim.Adam([{"params": biases}], 0, (0.9, 0.99), foreach=True),
        ]
        self._places = world.share(range(settings.batch_size))
        self._slab = lru_cache(settings.slabs * len(self._places) * 2)(self._new_slab)
        if state := world.on_rank_zero(self._saved_state):
            self.step = state["step"]
            for part, values in zip(self._stateful, state["parts"], strict=True):
                part.load_state_dict(values)

    def run(self) -> None:
        settings, world = self.settings, self.world
        number_format = compute_dtype(world.device, settings.precision)
        module = _Module(self.network, self._part.loss, number_format)
        fabric, distributed = under_fabric(module, world, settings.distributed_backend)
        losses, steps = [], range(self.step, settings.steps)
        for boxes in read_ahead(steps, self._boxes, min(settings.num_workers, 1)):
            with torch.enable_grad():
                value = distributed(boxes.to(world.device))
                fabric.backward(value)
            self._move_weights()
            losses.append(value.detach())
            self.step += 1
            if self.step > settings.steps - settings.averaged_steps:
                self._mean.update_parameters(self.network)
            heartbeat.beat()
            if self.step % settings.save_every == 0 or self.step == settings.steps:
                mean = world.all_reduce([float(torch.stack(losses).mean()) / world.size])[0]
                if not math.isfinite(mean):
                    raise DdwError("The training has diverged. Give a lower --rate.")
                world.on_rank_zero(self._save)
                note(f"Step {self.step} of {settings.steps}: loss {mean:.4f}")
                losses.clear()

    def _boxes(self, step: int) -> Tensor:
        boxes = []
        for place in self._places:
            rng = np.random.default_rng((self.settings.seed, 0, place, step))
            boxes += self._part.boxes(partial(self._any_slab, place, step, rng), rng)
        return torch.stack(boxes)

    def _any_slab(self, place: int, step: int, rng: np.random.Generator) -> Any:
        oldest = step // self.settings.steps_per_slab
        return self._slab(place, oldest + int(rng.integers(self.settings.slabs)))

    def _new_slab(self, place: int, number: int) -> Any:
        return self._part.slab(np.random.default_rng((self.settings.seed, 1, place, number)))

    def _move_weights(self) -> None:
        """Long gradients are damped. The rate stays level: a falling one favours the last slabs."""
        settings = self.settings
        self._shared.share_gradients()
        scale_gradients(self.network.parameters(), torch.rsqrt)
        rate = settings.rate * min((self.step + 1) / _WARM_UP_STEPS, 1)
        for optimizer, share in zip(self._optimizers, (1, 0.2), strict=True):
            optimizer.param_groups[0]["lr"] = rate * share
            optimizer.step()
            optimizer.zero_grad()

    @property
    def _stateful(self) -> Sequence[Any]:
        return self.network, self._mean, *self._optimizers

    @property
    def _run(self) -> dict[str, Any]:
        return self.settings.run | {"network of --init-from": self._shape}

    def _saved_state(self) -> dict[str, Any] | None:
        if not self._state_file.exists():
            return None
        try:
            state = PRETRAINING.upgraded(
                unarchived(self._state_file.read_bytes()), self._state_file
            )
        except NewerFile:
            raise
        except Exception as error:
            raise DamagedFile(
                f"{self._state_file} is damaged. Give another --output-dir, and --init-from "
                f"{self.output} to go on from its weights."
            ) from error
        if state["run"] != self._run:
            raise SettingsError(
                f"{self._state_file} is of a run with other options: {state['run']}. "
                "Give those, or another --output-dir."
            )
        return state

    def _save(self) -> None:
        earlier = self._start.runs if self._start else []
        runs = [*earlier, self.settings.run | {"steps_done": self.step}]
        network = self._mean.module if self._mean.n_averaged else self.network
        Weights(self._shape, runs, network.state_dict()).write(self.output)
        parts = [part.state_dict() for part in self._stateful]
        state = {"run": self._run, "step": self.step, "parts": parts}
        write_file(self._state_file, archived(PRETRAINING.stamped(state)))
