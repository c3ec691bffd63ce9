"""How a fit is doing, on subtomograms that it does not learn from."""

import math

import torch
from torch import Tensor

from ddw.distributed.world import World
from ddw.fitting.schedule import Draw, Schedule
from ddw.fitting.statistics import summed
from ddw.fitting.wedge_update import diverged
from ddw.inference.evidence import Blocks, measure_denoising
from ddw.recipes.base import Recipe
from ddw.recipes.model import Model
from ddw.subtomos.dataset import Subtomo, SubtomoDataset

_SCORED_SUBTOMOS = 2


def validation_loss(
    recipe: Recipe, model: Model, dataset: SubtomoDataset, schedule: Schedule, world: World
) -> float | None:
    """None without validation subtomograms."""

    def loss(subtomo: Subtomo, draw: Draw) -> Tensor:
        return recipe.losses(model, [subtomo], [draw.generator()])

    if not (draws := schedule.fixed_draws("val", schedule.plan.validated_subtomos)):
        return None
    mean = float(summed(loss, 1, dataset, draws, world)) / len(draws)
    if not math.isfinite(mean):
        raise diverged("The validation loss")
    return mean


def recovered_signal(model: Model, dataset: SubtomoDataset) -> str:
    """For the progress line. At real dose the loss is nearly all noise, and hardly moves."""
    chosen = [dataset[one] for one in dataset.folder.subtomos("val", _SCORED_SUBTOMOS)]
    if not chosen:
        return ""
    first = chosen[0]
    halves = [subtomo.halves for subtomo in chosen if subtomo.tomogram == first.tomogram]
    found = measure_denoising(model, Blocks(halves, first.wedge, first.ctf, model.card.voxel_size))
    if not found.tally.shared:
        return ""
    return (
        f"signal recovered {max(found.score(), 0):.0%} "
        f"(by a linear filter {found.score('linear_filter'):.0%})"
    )


@torch.no_grad()
def before_and_after(
    recipe: Recipe, model: Model, dataset: SubtomoDataset
) -> tuple[Tensor, Tensor]:
    folder = dataset.folder
    subtomo = dataset[(folder.subtomos("val", 1) or folder.subtomos("fitting", 1))[0]]
    shown = recipe.shown(subtomo.halves, subtomo.wedge)[:1]
    return shown[0], model.on_any_size(shown)[0]
