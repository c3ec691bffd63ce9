"""Whether density is bright or dark in a tomogram, by a model that knows one of the two."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from ddw.physics.fourier import BLOCK_RAMP, radii, spectrum, taper

# Molecules and membranes show the contrast. In finer detail, the CTF's fringes can reverse it.
_BAND_ANGSTROM = (400.0, 125.0)
_LEAST_PREFERENCE = 0.01  # of the answers' power: the part that depends on the contrast


def contrast_terms(answer: Callable[[Tensor], Tensor], shown: Tensor, voxel_size: float) -> Tensor:
    """What one block adds to the `contrast_match`.

    A model brings out features of its own contrast, so f(x) + f(−x) shows those of both x and −x
    with that contrast. It follows x if x has more of them. Noise has as many of each.
    """
    answers = answer(torch.stack([shown, -shown]))
    volumes = torch.stack([shown, answers.sum(0), answers[0] - answers[1]]).cpu()
    k = radii(shown.shape) / voxel_size
    band = (k > 1 / _BAND_ANGSTROM[0]) & (k < 1 / _BAND_ANGSTROM[1])
    centred = volumes - volumes.mean((1, 2, 3), keepdim=True)
    x, even, odd = spectrum(centred * taper(shown.shape, ramp=BLOCK_RAMP))[:, band]
    terms = (even * x.conj()).real
    return torch.stack([terms, terms**2, even.abs() ** 2, odd.abs() ** 2]).sum(1).double()


def contrast_match(terms: Iterable[Tensor]) -> float:
    """Above 0 if the blocks have the model's contrast, and 0 if the model takes either."""
    match, squares, even_power, odd_power = sum(terms, torch.zeros(4)).tolist()
    return match / squares**0.5 if even_power > _LEAST_PREFERENCE * odd_power else 0.0
