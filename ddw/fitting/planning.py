"""From the settings, the cubes and the device to a plan."""

import math
import os
import secrets
import time
from collections.abc import Sequence
from typing import Any

import torch

from ddw.errors import SettingsError
from ddw.fitting.plan import Chore, Plan
from ddw.inference.checkpoint import Checkpoint, network_arguments
from ddw.inference.model import Model, ModelCard
from ddw.parallel.team import Team
from ddw.physics.wedge import Wedge
from ddw.settings.defaults import DEFAULT_BOX, DEFAULT_STEPS
from ddw.settings.stages import FitSettings, UnetParams
from ddw.subtomos.folder import CubeFolder

_PAPER_EPOCHS = 1000
_PAPER_EVERY = 10
_PAPER_BATCH = 5
_BASE_WIDTH = 32
_BASE_VOXELS = 2 * 32**3


def make_plan(
    settings: FitSettings,
    folder: CubeFolder,
    wedges: Sequence[Wedge],
    team: Team,
    start: Checkpoint | None,
) -> Plan:
    """`start` is the checkpoint that the fit takes its weights from, if there is one."""
    if start:
        _require_compatible(settings, start.card)
    recipe = start.card.recipe if start else settings.asked_recipe or "tuned"
    paper = recipe == "paper"
    earlier = (
        Plan.model_validate(start.fit["plan"])
        if start and start.fit and settings.resume_from_checkpoint
        else None
    )
    network = start.card.network if start else None
    if paper and network is None:
        network = network_arguments(settings.unet_params_dict or UnetParams())
    stride = 2 ** network["num_downsample_layers"] if paper and network else 4
    box = _box(settings, folder, stride, None if paper else DEFAULT_BOX[team.device.type], earlier)

    own_batch = settings.batch_size or (
        _PAPER_BATCH if paper else 2 if team.device.type == "cpu" else 4
    )
    batch = earlier.global_batch if earlier else own_batch * team.size
    steps, time_limit = _length(settings, folder, batch, paper, team, earlier)
    voxels = min(batch, folder.counts["fitting"]) * box**3
    if network is None:
        width = settings.width or _width(_affordable(settings, steps, voxels, box, own_batch, team))
        network = {"width": width, "depth": int(os.environ.get("X_DEPTH", 1))}

    origins = folder.manifest.tomograms if folder.manifest else []
    card = ModelCard(
        recipe=recipe,
        network=network,
        subtomo_size=box,
        wedge=wedges[0] if len(set(wedges)) == 1 else None,
        voxel_size=origins[0].voxel_size if origins else 0.0,
        standardized=bool(folder.manifest and folder.manifest.standardized),
        ctf_corrected=any(origin.ctf for origin in origins),
    )
    every: dict[Chore, int | None] = {
        "validation": settings.check_val_every_n_epochs,
        "update": settings.update_subtomo_missing_wedges_every_n_epochs,
        "checkpoint": settings.save_model_every_n_epochs,
    }
    default_every = (
        earlier.every if earlier else dict.fromkeys(every, _PAPER_EVERY if paper else None)
    )
    return Plan(
        card=card,
        seed=earlier.seed
        if earlier
        else secrets.randbits(32)
        if settings.seed is None
        else settings.seed,
        global_batch=batch,
        max_steps=steps,
        time_limit=time_limit,
        every={chore: epochs or default_every[chore] for chore, epochs in every.items()},
        adam=_adam(settings, paper, start if settings.resume_from_checkpoint else None, earlier),
        muon_rate=earlier.muon_rate
        if earlier
        else 0.0
        if paper
        else float(os.environ.get("X_LR", 0.02)),
    )


def _require_compatible(settings: FitSettings, card: ModelCard) -> None:
    source = settings.init_from or settings.resume_from_checkpoint
    if settings.recipe not in (None, card.recipe):
        raise SettingsError(f"{source} is of the {card.recipe} recipe. Leave out --recipe.")
    asked = {"width": settings.width} if settings.width else {}
    if settings.unet_params_dict and settings.recipe != "tuned":
        asked = network_arguments(settings.unet_params_dict)
    if any(card.network.get(name) != value for name, value in asked.items()):
        raise SettingsError(
            f"{source} holds the {card.recipe} network {card.network}, not {asked}. "
            "Leave out --unet-params-dict and --width."
        )


def _box(
    settings: FitSettings, folder: CubeFolder, stride: int, cap: int | None, earlier: Plan | None
) -> int:
    prepared = folder.manifest.subtomo_size if folder.manifest else int(folder.edge / math.sqrt(2))
    default = earlier.subtomo_size if earlier else min(prepared, cap or prepared) // stride * stride
    box = settings.subtomo_size or max(default, stride)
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


def _length(
    settings: FitSettings,
    folder: CubeFolder,
    batch: int,
    paper: bool,
    team: Team,
    earlier: Plan | None,
) -> tuple[int | None, float | None]:
    steps_per_epoch = math.ceil(folder.counts["fitting"] / batch)
    if settings.num_epochs or settings.time_limit:
        return settings.num_epochs and settings.num_epochs * steps_per_epoch, settings.time_limit
    if earlier:
        return earlier.max_steps, earlier.time_limit
    if paper:
        return _PAPER_EPOCHS * steps_per_epoch, None
    return DEFAULT_STEPS[team.device.type] // (4 if settings.init_from else 1), None


def _adam(
    settings: FitSettings, paper: bool, resumed: Checkpoint | None, earlier: Plan | None
) -> dict[str, Any]:
    given = settings.adam_params_dict
    if given is not None:  # Adam's own default rate, as a DeepDeWedge config would get it
        return {"lr": 1e-3} | given.model_dump(exclude_none=True, exclude={"capturable"})
    if earlier:
        return earlier.adam
    if resumed and resumed.optimizers:
        return {"lr": resumed.optimizers[0]["param_groups"][0]["lr"]}
    return {"lr": 4e-4} if paper else {"lr": 6e-3, "betas": (0.9, 0.99)}


def _affordable(
    settings: FitSettings, steps: int | None, voxels: int, box: int, own_batch: int, team: Team
) -> float:
    """The budget, in steps of the base network on two cubes of 32³."""
    if settings.time_limit:
        timed = settings.time_limit / _base_step_seconds(box, own_batch, settings.precision, team)
        return min(timed, steps or timed) * voxels / _BASE_VOXELS
    return (steps or 0) * voxels / _BASE_VOXELS


def _base_step_seconds(box: int, batch: int, precision: str, team: Team) -> float:
    card = ModelCard(recipe="tuned", network={"width": _BASE_WIDTH, "depth": 1})
    model = Model(card).placed(team.device, precision)
    cubes, seconds = torch.zeros(batch, box, box, box, device=team.device), []
    for _ in range(3):
        began = time.monotonic()
        gradients = torch.autograd.grad(model(cubes).mean(), list(model.parameters()))
        float(gradients[0].sum())  # waits for the device
        seconds.append(time.monotonic() - began)
    return 1.5 * min(seconds)  # with making the examples, and the optimizer


def _width(base_steps: float) -> int:
    """The widest network that the budget fits well; docs/benchmarks.md has the measurements."""
    return next(
        width for width, least in ((64, 64_000), (48, 8_000), (32, 0)) if base_steps >= least
    )
