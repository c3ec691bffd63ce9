"""From the settings, the cubes and the device to a plan.

Each choice is the option's value if it is given, or else that of the checkpoint being resumed, or
else the recipe's default.
"""

import math
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from ddw.errors import SettingsError
from ddw.fitting.plan import MAX_MEASURED_CUBES, Chore, Plan
from ddw.fitting.schedule import cubes_per_update
from ddw.inference.checkpoint import Checkpoint, network_arguments
from ddw.inference.model import Model, ModelCard
from ddw.networks.resnet import TunedNet
from ddw.parallel.team import Team
from ddw.physics.wedge import Wedge
from ddw.settings.defaults import DEFAULTS
from ddw.settings.stages import FitSettings, RecipeName, UnetParams
from ddw.subtomos.folder import CubeFolder

_PAPER_EPOCHS, _PAPER_EVERY, _PAPER_BATCH = 1000, 10, 5
_BOX_SHARE = 0.87  # of the stored edge: a larger box gains more than its empty corners cost
_BASE_NETWORK = {"width": 32, "depth": 1, "bypass": True}
_BASE_VOXELS = 2**16
_LEAST_VALIDATED, _VALIDATED_SHARE = 8, 0.01  # cubes, and their share of the fit's samples
_LEAST_FILLED = 16
# The least budget, in steps of the base network on _BASE_VOXELS, at which each width is chosen.
# docs/benchmarks.md has the measurements.
_WIDTHS = {64: 25_000, 48: 7_000, 32: 700, 16: 0}


@dataclass(frozen=True)
class Planner:
    settings: FitSettings
    folder: CubeFolder
    wedges: Sequence[Wedge]
    team: Team
    start: Checkpoint | None  # where the weights come from

    def plan(self) -> Plan:
        settings, earlier, manifest = self.settings, self._earlier, self.folder.manifest
        origins = manifest.tomograms if manifest else []
        self._require_compatible()
        optics = [set(origin.ctf.unusual_optics.items()) for origin in origins if origin.ctf]
        card = ModelCard(
            recipe=self._recipe,
            network=self._network or self._tuned_network(),
            subtomo_size=self._box,
            wedge=self.wedges[0] if len(set(self.wedges)) == 1 else None,
            voxel_size=origins[0].voxel_size if origins else 0.0,
            standardized=bool(manifest and manifest.standardized),
            ctf_corrected=bool(optics),
            optics=dict(sorted(set.intersection(*optics))) if optics else {},
        )
        seed = earlier.seed if earlier else settings.seed
        return Plan(
            card=card,
            seed=secrets.randbits(32) if seed is None else seed,
            batch_size=settings.batch_size,
            global_batch=self._global_batch,
            max_steps=self._length[0],
            time_limit=self._length[1],
            every=self._cadences(),
            adam=self._adam(),
            validated_cubes=self._validated_cubes(),
            filled_cubes=self._filled_cubes(),
        )

    @property
    def _recipe(self) -> RecipeName:
        return self.start.card.recipe if self.start else self.settings.asked_recipe or "tuned"

    @property
    def _paper(self) -> bool:
        return self._recipe == "paper"

    @cached_property
    def _earlier(self) -> Plan | None:
        if self.start and self.start.fit and self.settings.resume_from_checkpoint:
            return Plan.model_validate(self.start.fit["plan"])
        return None

    @cached_property
    def _network(self) -> dict[str, Any]:
        """Empty if the budget decides."""
        if self.start:
            return self.start.card.network
        return (
            network_arguments(self.settings.unet_params_dict or UnetParams()) if self._paper else {}
        )

    def _require_compatible(self) -> None:
        settings, source = (
            self.settings,
            self.settings.init_from or self.settings.resume_from_checkpoint,
        )
        if settings.recipe not in (None, self._recipe):
            raise SettingsError(f"{source} is of the {self._recipe} recipe. Leave out --recipe.")
        asked = {"width": settings.width} if settings.width else {}
        if settings.unet_params_dict and settings.recipe != "tuned":
            asked = network_arguments(settings.unet_params_dict)
        if source and not asked.items() <= self._network.items():
            raise SettingsError(
                f"{source} holds the {self._recipe} network {self._network}, not {asked}. "
                "Leave out --unet-params-dict and --width."
            )

    @cached_property
    def _box(self) -> int:
        folder = self.folder
        stride = 2 ** self._network["num_downsample_layers"] if self._paper else TunedNet.stride
        if self._earlier:
            default = self._earlier.subtomo_size
        elif self._paper:
            default = folder.manifest.subtomo_size if folder.manifest else int(folder.edge / 2**0.5)
        else:
            default = min(
                int(_BOX_SHARE * folder.edge), DEFAULTS[self.team.device.type].largest_box
            )
        box = self.settings.subtomo_size or max(default // stride, 1) * stride
        if box > folder.edge:
            raise SettingsError(
                f"The network needs cubes of {box}, but those in {folder.root} have an edge of "
                f"{folder.edge}. Lower --subtomo-size, or prepare larger cubes."
            )
        if box % stride:
            raise SettingsError(
                f"--subtomo-size is {box}, but this network needs a multiple of {stride}, "
                f"such as {max(box // stride, 1) * stride}."
            )
        return box

    @cached_property
    def _global_batch(self) -> int:
        if self._earlier and self.settings.batch_size in (None, self._earlier.batch_size):
            return self._earlier.global_batch
        filling = round(DEFAULTS[self.team.device.type].voxels_per_step / self._box**3)
        default = _PAPER_BATCH if self._paper else min(max(filling, 1), 4)
        return (self.settings.batch_size or default) * self.team.size

    @cached_property
    def _length(self) -> tuple[int | None, float | None]:
        """In steps, and in seconds."""
        settings = self.settings
        epoch = math.ceil(self.folder.counts["fitting"] / self._global_batch)
        if settings.num_epochs or settings.time_limit:
            return settings.num_epochs and settings.num_epochs * epoch, settings.time_limit
        if self._earlier:
            return self._earlier.max_steps, self._earlier.time_limit
        if self._paper:
            return _PAPER_EPOCHS * epoch, None
        return DEFAULTS[self.team.device.type].steps // (4 if settings.init_from else 1), None

    def _cadences(self) -> dict[Chore, int | None]:
        given: dict[Chore, int | None] = {
            "validation": self.settings.check_val_every_n_epochs,
            "update": self.settings.update_subtomo_missing_wedges_every_n_epochs,
            "checkpoint": self.settings.save_model_every_n_epochs,
        }
        default = dict.fromkeys(given, _PAPER_EVERY if self._paper else None)
        default = self._earlier.every if self._earlier else default
        return {chore: epochs or default[chore] for chore, epochs in given.items()}

    def _adam(self) -> dict[str, Any]:
        params = self.settings.adam_params_dict
        given = (
            params.model_dump(
                exclude_none=True, exclude={"capturable", "differentiable", "foreach"}
            )
            if params
            else {}
        )
        if self._earlier:
            return self._earlier.adam | given
        if not self._paper:
            # A DeepDeWedge config's rate is meant for its U-Net.
            return {"lr": 6e-3, "betas": (0.9, 0.99)} | (
                {} if self.settings.unet_params_dict else given
            )
        if self.start and self.start.optimizers and self.settings.resume_from_checkpoint:
            return {"lr": self.start.optimizers[0]["param_groups"][0]["lr"]} | given
        return {"lr": 1e-3 if params else 4e-4} | given  # Adam's own default, as DeepDeWedge has it

    def _tuned_network(self) -> dict[str, Any]:
        if self.settings.width:
            return _BASE_NETWORK | {"width": self.settings.width}
        budget, seconds = self._samples * self._box**3 / _BASE_VOXELS, self._length[1]
        width = max(width for width, least in _WIDTHS.items() if budget >= least)
        # A narrow network wins only by taking more steps, which a fixed count rules out.
        return _BASE_NETWORK | {"width": width if seconds else max(width, _BASE_NETWORK["width"])}

    def _validated_cubes(self) -> int:
        """Few for a short fit, which would otherwise spend its time on validation."""
        if self._earlier:
            return self._earlier.validated_cubes
        if self._paper or self.folder.counts["val"] <= _LEAST_VALIDATED:
            return MAX_MEASURED_CUBES
        return min(max(int(_VALIDATED_SHARE * self._samples), _LEAST_VALIDATED), MAX_MEASURED_CUBES)

    def _filled_cubes(self) -> int | None:
        """Some, if filling them all would leave the fit with few updates."""
        if self._cadences()["update"]:
            return None
        affordable = cubes_per_update(self._samples, (self.folder.edge / self._box) ** 3)
        validated = min(self.folder.counts["val"], self._validated_cubes())
        count = max(affordable - validated, _LEAST_FILLED, self._global_batch)
        return count if count < self.folder.counts["fitting"] else None

    @cached_property
    def _samples(self) -> float:
        """How many cubes the base network would be fitted on within the budget."""
        steps, seconds = self._length
        affordable = min(steps or math.inf, seconds / self._step_seconds() if seconds else math.inf)
        return affordable * min(self._global_batch, self.folder.counts["fitting"])

    def _step_seconds(self) -> float:
        """Of the base network on this device."""
        device, card = self.team.device, ModelCard(recipe="tuned", network=_BASE_NETWORK)
        model, seconds = Model(card).placed(device, self.settings.precision), []
        cubes = torch.zeros(self._global_batch // self.team.size, *[self._box] * 3, device=device)
        for _ in range(2):
            began = time.monotonic()
            gradients = torch.autograd.grad(model(cubes).mean(), list(model.parameters()))
            float(gradients[0].sum())  # waits for the device
            seconds.append(time.monotonic() - began)
        return 1.5 * min(seconds)  # with making the examples, the optimizer and the updates
