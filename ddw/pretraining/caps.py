"""What the network that closes vesicles is shown, and what it is asked for.

It is asked only for the caps of vesicles. Beside any other membrane, the right answer is nothing:
a network that continues every arc draws false curls in a real cell.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional

from ddw.networks.caps import pair_means
from ddw.pretraining.examples import SEAM, Simulation, Slab, random_box
from ddw.pretraining.specimen import MANY_VESICLES

_CROP, _MIDDLE = (1, 64, 128), (slice(4, -4), slice(40, -40))
_END_ROWS = 4  # at each end of a slab, where the U-Net sees less than usual
_CANDIDATES = 10
_LEAST_TILT = 50  # degrees. With less, a whole vesicle looks like one that milling has opened.
_SHARES = {"cap": 0.55, "one side": 0.25, "any": 0.2}
_FAINT = 0.3  # the variance of an answer, above which its errors count less


@dataclass(frozen=True)
class CapSlab:
    planes: Tensor  # (3, pairs of rows, z, x): the U-Net's answer, what it lacks at caps, and where

    @classmethod
    @torch.no_grad()
    def random(cls, unet: Callable[[Tensor], Tensor], rng: Generator) -> Self:
        made = Simulation.random(rng, MANY_VESICLES)
        shown, truth = Slab.of(made, rng).volumes.float()
        (answer,) = unet(shown[None])
        caps, tilts = made.caps[:, SEAM:-SEAM], made.series.tilts
        lacking = (truth - answer) * caps * bool(min(-tilts[0], tilts[-1]) >= _LEAST_TILT)
        volumes = torch.stack([answer, lacking, caps])[:, :, _END_ROWS:-_END_ROWS]
        return cls(pair_means(volumes).half())

    def crop(self, wants_cap: bool, rng: Generator) -> Tensor:
        """One with the place of a cap in its middle, or else with any sloping membranes."""
        count = _CANDIDATES if wants_cap else rng.integers(_CANDIDATES) + 1

        def interest(crop: Tensor) -> float:
            return float((crop[2][_MIDDLE] if wants_cap else crop[0].diff(dim=0)).square().sum())

        crops = (random_box(self.planes, _CROP, rng)[:, 0].float() for _ in range(count))
        return max(crops, key=interest)[:2]


def cap_example(any_slab: Callable[[], CapSlab], rng: Generator) -> Tensor:
    """In some, one side of a vesicle has been replaced, so that it has no cap."""
    kind = rng.choice(list(_SHARES), p=list(_SHARES.values()))
    crop = any_slab().crop(kind != "any", rng)
    if kind == "one side":
        other = random_box(any_slab().planes, _CROP, rng)[0, 0].float()
        other *= (crop[0].std() / other.std()).clamp(max=1).nan_to_num()
        across = (torch.arange(_CROP[2]) - _CROP[2] / 2 + rng.normal(0, 5)) * rng.choice([-1, 1])
        crop[0].lerp_(other, (across / 3).sigmoid())
        crop[1] = 0
    return crop


def cap_loss(network: Callable[[Tensor], Tensor], crops: Tensor) -> Tensor:
    """Huber's. Under the squared error, caps that nothing hints at would outweigh the others."""
    answers, lacking = crops.unbind(1)
    units = (_FAINT + answers.var((1, 2), keepdim=True)).sqrt()
    return functional.huber_loss(network(answers) / units, lacking / units)
