"""How a fit is doing, on subtomograms that it does not learn from."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from ddw.distributed.world import World
from ddw.fitting.schedule import Draw, Schedule
from ddw.fitting.statistics import summed
from ddw.fitting.wedge_update import diverged
from ddw.inference.blocks import Blocks, shared_reach
from ddw.inference.evidence import measure_denoising
from ddw.models.model import Model
from ddw.recipes.base import Recipe
from ddw.subtomos.dataset import Subtomo, SubtomoDataset

_SCORED_SUBTOMOS, _SEARCHED_SUBTOMOS = 2, 12
_COMPARED_EXAMPLES = 48


def validation_loss(
    recipe: Recipe, model: Model, dataset: SubtomoDataset, schedule: Schedule, world: World
) -> float | None:
    """None without validation subtomograms."""

    def loss(subtomo: Subtomo, draw: Draw) -> Tensor:
        return recipe.losses(model, [subtomo], [draw.generator()], validating=True)

    if not (draws := schedule.fixed_draws("val", schedule.plan.validated_subtomos)):
        return None
    mean = float(summed(loss, 1, dataset, draws, world)) / len(draws)
    if not math.isfinite(mean):
        raise diverged("The validation loss")
    return mean


def scored_blocks(dataset: SubtomoDataset, voxel_size: float) -> Blocks | None:
    """The validation subtomograms of one tomogram that hold the most signal."""
    every = dataset.folder.subtomos("val")
    own = [
        one
        for one in every
        if dataset.folder.tomogram_of(one) == dataset.folder.tomogram_of(every[0])
    ]
    if not own:
        return None
    subtomos = [dataset[one] for one in own[:: math.ceil(len(own) / _SEARCHED_SUBTOMOS)]]
    halves = [subtomo.halves for subtomo in subtomos]
    halves.sort(key=lambda both: -float(torch.cov(functional.avg_pool3d(both, 4).flatten(1))[0, 1]))
    wedge, ctf = subtomos[0].wedge, subtomos[0].imaging.ctf
    return Blocks(halves[:_SCORED_SUBTOMOS], wedge, ctf, voxel_size, shared_reach(halves, wedge))


def recovered_signal(model: Model, blocks: Blocks) -> str:
    """For the progress line. At real dose the loss is nearly all noise, and hardly moves."""
    found = measure_denoising(model, blocks)
    return f"signal recovered {max(found.recovered, 0):.0%}" if found.has_signal else ""


def is_better(
    recipe: Recipe,
    model: Model,
    other: Model,
    dataset: SubtomoDataset,
    schedule: Schedule,
    world: World,
) -> bool:
    """On many examples from the validation subtomograms, which are the same for both."""

    def gain(subtomo: Subtomo, draw: Draw) -> Tensor:
        task = recipe.task([subtomo], [draw.generator()], validating=True)
        return recipe.losses_on(other, *task) - recipe.losses_on(model, *task)

    each = schedule.fixed_draws("val", schedule.plan.validated_subtomos)
    turns = range(math.ceil(_COMPARED_EXAMPLES / len(each)))
    draws = [Draw(one.subtomo, (*one.entropy, turn)) for one in each for turn in turns]
    return float(summed(gain, 1, dataset, draws, world)) > 0


@torch.no_grad()
def before_and_after(
    recipe: Recipe, model: Model, dataset: SubtomoDataset
) -> tuple[Tensor, Tensor]:
    folder = dataset.folder
    subtomo = dataset[(folder.subtomos("val", 1) or folder.subtomos("fitting", 1))[0]]
    shown = model.shown(subtomo.halves, subtomo.wedge)[:1]
    return shown[0], recipe.applied(model, subtomo.tomogram).on_any_size(shown)[0]
