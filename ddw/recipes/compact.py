"""What the recipes with a small residual network share: its width, Muon, and tiles with halos."""

from collections.abc import Callable
from typing import ClassVar

import torch

from ddw.events import warn
from ddw.models.model import Model
from ddw.networks.muon import Muon
from ddw.recipes.base import Arguments, Recipe
from ddw.settings.stages import FitSettings

_WARM_UP_STEPS = 15
_LARGEST_BATCH = 4


class CompactRecipe(Recipe):
    gradient_limit = 1.0
    replayable = True
    kernel_rate: ClassVar[float]
    bias_rate: ClassVar[float]
    weight_decay: ClassVar[float] = 0.05
    momentum: ClassVar[float]
    level_share: ClassVar[float]  # of the fit, before the rates begin to fall
    base_network: ClassVar[Arguments]
    # The least budget, in voxels fitted by the base network, at which each width is chosen.
    widths: ClassVar[dict[int, float]]
    steps: ClassVar[dict[str, int]]  # of a default fit on one device of each type
    voxels_per_step: ClassVar[dict[str, int]]  # on each device

    @classmethod
    def asked_network(cls, settings: FitSettings) -> Arguments:
        if settings.unet_params_dict and settings.recipe:
            warn(
                f"The {cls.name} recipe ignores --unet-params-dict, and --adam-params-dict with it."
            )
        return {"width": settings.width} if settings.width else {}

    @classmethod
    def default_batch(cls, box: int, device_type: str) -> int:
        return min(max(round(cls.voxels_per_step[device_type] / box**3), 1), _LARGEST_BATCH)

    @classmethod
    def default_steps(cls, steps_per_epoch: int, ranks: int, device_type: str, warm: bool) -> int:
        """The budget counts samples, so more devices end sooner."""
        return cls.steps[device_type] // (4 if warm else 1) // ranks

    @classmethod
    def default_network(cls, voxels: Callable[[], float], timed: bool) -> Arguments:
        budget = voxels()
        width = max(width for width, least in cls.widths.items() if budget >= least)
        # A narrow network wins only by taking more steps, which a fixed count rules out.
        return cls.base_network | {
            "width": width if timed else max(width, cls.base_network["width"])
        }

    @classmethod
    def adam(cls, settings: FitSettings, given: Arguments, saved_rate: float | None) -> Arguments:
        """The rate in a config of DeepDeWedge's is meant for its U-Net."""
        return {"lr": cls.bias_rate, "betas": (0.9, 0.99)} | (
            {} if settings.unet_params_dict else given
        )

    def optimizers(self, model: Model, adam: Arguments) -> list[torch.optim.Optimizer]:
        kernels = [p for p in model.parameters() if p.ndim > 1]
        biases = [p for p in model.parameters() if p.ndim == 1]
        dtype = torch.bfloat16 if model.dtype == torch.bfloat16 else torch.float32
        muon = Muon(kernels, self.kernel_rate, self.weight_decay, self.momentum, dtype)
        together: Arguments = {"foreach": not adam.get("fused")}
        return [muon, torch.optim.Adam(biases, **together | adam)]

    def rates(self, step: int, progress: float, adam: Arguments) -> list[float]:
        """Up quickly, level for a while, then straight down to zero."""
        factor = min((step + 1) / _WARM_UP_STEPS, 1.0) * min(
            max(1 - progress, 0) / (1 - self.level_share), 1.0
        )
        return [factor * self.kernel_rate, factor * adam["lr"]]
