"""Whether density is bright or dark in a tomogram, by a model that knows one of the two."""

import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.nn import functional

from ddw.physics.fourier import BLOCK_RAMP, filtered, radii, spectrum, taper

# Molecules and membranes show the contrast. In finer detail, the CTF's fringes can reverse it.
_BAND_ANGSTROM = (400.0, 125.0)
_CELL_ANGSTROM = 80.0
_LEAST_PREFERENCE = 0.01  # of the answers' power: the part that depends on the contrast


def contrast_terms(answer: Callable[[Tensor], Tensor], shown: Tensor, voxel_size: float) -> Tensor:
    """What one block adds to the `contrast_match`. The first term has the sign.

    A model brings out features of its own contrast, so f(x) + f(−x) shows those of both x and −x
    with that contrast. It follows x if x has more of them. Noise has as many of each.

    No cell counts for more than the power in the block's stronger cells. A model may erase gold of
    its own contrast, so a bead can speak for the wrong one, and would outweigh the specimen.
    """
    shown = shown - shown.mean()
    answers = answer(torch.stack([shown, -shown]))
    volumes = torch.stack([shown, answers.sum(0), answers[0] - answers[1]]).cpu()
    k = radii(shown.shape) / voxel_size
    # A band with sharp edges would spread a bead over the whole block.
    band = 0.5 ** (k * _BAND_ANGSTROM[1]) ** 4 - 0.5 ** (k * _BAND_ANGSTROM[0]) ** 2
    centred = volumes - volumes.mean((1, 2, 3), keepdim=True)
    x, even, odd = filtered(centred * taper(shown.shape, ramp=BLOCK_RAMP), band)
    cell = min(math.ceil(_CELL_ANGSTROM / voxel_size), *shown.shape)
    leads, powers = functional.avg_pool3d(torch.stack([even * x, x * x]), cell)
    units = leads.abs().clamp(min=float(powers.quantile(0.9)) + 1e-30)
    weighed = even / functional.interpolate(units[None, None], shown.shape, mode="trilinear")[0, 0]
    terms = (spectrum(weighed) * spectrum(x).conj()).real
    return torch.stack([terms.sum(), *(one.square().sum() for one in (terms, even, odd))]).double()


def contrast_match(terms: Iterable[Tensor]) -> float:
    """Above 0 if the blocks have the model's contrast, and 0 if the model takes either."""
    match, squares, even_power, odd_power = sum(terms, torch.zeros(4)).tolist()
    return match / squares**0.5 if even_power > _LEAST_PREFERENCE * odd_power else 0.0
