"""Statistics of the subtomograms. Every rank takes its share, and float64 sums are all-reduced."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ddw.distributed.world import World
from ddw.errors import InputError
from ddw.fitting.schedule import Draw, Schedule
from ddw.models.model import Model
from ddw.physics.scale import Scale
from ddw.recipes.base import Recipe
from ddw.subtomos.dataset import Subtomo, SubtomoDataset

Measure = Callable[[Subtomo, Draw], Tensor]

_ROUGH_SUBTOMOS = 32
_CALIBRATED_SUBTOMOS = 48  # of each tomogram, on average


@torch.no_grad()
def summed(
    measure: Measure, width: int, dataset: SubtomoDataset, draws: Sequence[Draw], world: World
) -> Tensor:
    """The sum over all draws of the `width` numbers that `measure` gives."""
    total = torch.zeros(width, dtype=torch.float64)
    for draw, subtomo in world.loader(draws, lambda draw: (draw, dataset[draw.subtomo]), 1):
        total += measure(subtomo, draw).flatten().cpu()
    return torch.tensor(world.all_reduce(total.tolist()), dtype=torch.float64)


def first_scale(recipe: Recipe, dataset: SubtomoDataset, schedule: Schedule, world: World) -> Scale:
    """The normalization that a fit starts with."""
    draws = schedule.fixed_draws("fitting", _ROUGH_SUBTOMOS)
    if own := _own_scales(recipe, dataset):
        return Scale.pooled([own[dataset.folder.tomogram_of(draw.subtomo)] for draw in draws])
    rough = _scale_of(lambda subtomo, _: subtomo.halves, dataset.as_stored(), draws, world)
    return next_scale(recipe, normalized(dataset, recipe, rough), schedule, world) or rough


def next_scale(
    recipe: Recipe, dataset: SubtomoDataset, schedule: Schedule, world: World
) -> Scale | None:
    """That of the network's inputs, for a recipe that follows them through the wedge updates."""
    if recipe.scales_each_tomogram:
        return None

    def network_input(subtomo: Subtomo, draw: Draw) -> Tensor:
        return recipe.examples([subtomo], [draw.generator()], validating=False).inputs

    return _scale_of(network_input, dataset, schedule.fixed_draws("fitting"), world)


def normalized(dataset: SubtomoDataset, recipe: Recipe, scale: Scale) -> SubtomoDataset:
    """By each tomogram's own scale if the recipe wants that and it is known, or else by `scale`."""
    return dataset.with_scales(_own_scales(recipe, dataset) or [scale] * len(dataset.wedges))


def calibration(
    recipe: Recipe, model: Model, dataset: SubtomoDataset, schedule: Schedule, world: World
) -> list[list[float]]:
    """Each tomogram's mean `Recipe.measure`; that of all for one which was not drawn."""
    count = len(dataset.wedges)
    draws = schedule.fixed_draws("fitting", _CALIBRATED_SUBTOMOS * min(count, 5))
    if (first := recipe.measure(dataset[draws[0].subtomo], model)) is None:
        return []

    def by_tomogram(subtomo: Subtomo, _: Draw) -> Tensor:
        rows = torch.zeros(count, 1 + len(first), dtype=torch.float64)
        values = recipe.measure(subtomo, model)
        assert values is not None
        rows[subtomo.tomogram, 0], rows[subtomo.tomogram, 1:] = 1, values.cpu()
        return rows

    sums = summed(by_tomogram, count * (1 + len(first)), dataset, draws, world).view(count, -1)
    sums = torch.where(sums[:, :1] > 0, sums, sums.sum(0))
    return torch.cat([sums[:, :1], sums[:, 1:] / sums[:, :1]], dim=1).tolist()


def _own_scales(recipe: Recipe, dataset: SubtomoDataset) -> list[Scale] | None:
    manifest = dataset.folder.manifest
    if manifest and recipe.scales_each_tomogram:
        return manifest.scales
    return None


def _scale_of(view: Measure, dataset: SubtomoDataset, draws: Sequence[Draw], world: World) -> Scale:
    """The mean of the views' means and the root of the mean of their variances, in stored units."""

    def moments(subtomo: Subtomo, draw: Draw) -> Tensor:
        values = dataset.scale_of(draw.subtomo).undo(view(subtomo, draw).double())
        return torch.stack([values.mean(), values.var()])

    mean, variance = (summed(moments, 2, dataset, draws, world) / len(draws)).tolist()
    if not variance > 0:
        raise InputError(
            f"The subtomograms in {dataset.folder.root} are flat. Give prepare-data a mask."
        )
    return Scale(mean, math.sqrt(variance))
