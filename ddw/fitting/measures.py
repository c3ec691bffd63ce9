"""What is measured over cubes. Every rank takes its share, and float64 sums are all-reduced."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ddw.errors import InputError
from ddw.fitting.samples import Dataset, Sample
from ddw.fitting.schedule import Draw
from ddw.parallel.team import Team

Measure = Callable[[Sample, Draw], Tensor]


@torch.no_grad()
def averaged(
    measure: Measure, width: int, dataset: Dataset, draws: Sequence[Draw], team: Team, threads: int
) -> list[float]:
    """The mean over all draws of the `width` numbers that `measure` gives."""
    total = torch.zeros(width, dtype=torch.float64)
    for draw, sample in team.loader(draws, lambda draw: (draw, dataset.read(draw.cube)), threads):
        total += measure(sample.to(team.device), draw).cpu()
    return [value / len(draws) for value in team.sum(total.tolist())]


def statistics(
    view: Measure, dataset: Dataset, draws: Sequence[Draw], team: Team, threads: int
) -> tuple[float, float]:
    """The mean of the views' means and the root of the mean of their variances, in stored units."""

    def moments(sample: Sample, draw: Draw) -> Tensor:
        mean, deviation = dataset.scale_of(draw.cube)
        values = view(sample, draw).double() * deviation + mean
        return torch.stack([values.mean(), values.var()])

    loc, variance = averaged(moments, 2, dataset, draws, team, threads)
    if not variance > 0:
        raise InputError(f"The cubes in {dataset.folder.root} are flat. Give prepare-data a mask.")
    return loc, math.sqrt(variance)


def pooled_scales(dataset: Dataset, draws: Sequence[Draw], team: Team) -> tuple[float, float]:
    """One mean and deviation for cubes that are each standardized by their own tomogram's."""
    own = [dataset.scale_of(draw.cube) for draw in team.share(draws)]
    means, variances = team.sum([sum(mean for mean, _ in own), sum(unit**2 for _, unit in own)])
    return means / len(draws), math.sqrt(variances / len(draws))
