"""Testing a model against data that it was not shown.

The halves a and b hold one signal s and independent noise. So for any p made from a alone,
<p, b> estimates <p, s>, and <a, b> estimates <s, s>: p is compared with a truth that nobody has.

With m the halves' mean and d half their difference, a = m + x d and b = m − d / x are such a pair
for any mix x. At 1 they are the halves themselves; at a small x, a is nearly their mean.

Halves that are split by tilt hold one signal only near the tilt axis, so they are compared there.
A sector that was hidden from the model has noise of its own, so all of it counts for any halves.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ddw.inference.blocks import Blocks
from ddw.models.model import Model
from ddw.physics.fourier import BLOCK_RAMP, filtered, multiplicity, radii, spectrum, taper
from ddw.physics.signal import RINGS
from ddw.tomograms.tomogram import ASSUMED_VOXEL_SIZE

SIGNIFICANT = 3.0  # standard errors

_SHELL_ANGSTROM = 320.0  # a shell is one cycle in this length wide, within these counts
_FEWEST_SHELLS, _MOST_SHELLS = 16, 32
# Quarter turns about the beam and about X, as (plane of `rot90`, rotation of `Wedge.mask`). A turn
# about the tilt axis would hide a second whole wedge, a much harder task than the real one.
_TURNS = (
    ((2, 3), ((1.0, 0.0, 0.0), (0.0, 0.0, -1.0), (0.0, 1.0, 0.0))),
    ((1, 2), ((0.0, -1.0, 0.0), (1.0, 0.0, 0.0), (0.0, 0.0, 1.0))),
)


@dataclass(frozen=True)
class Evidence:
    """Sums over Fourier coefficients, by shell and by ring about the tilt axis."""

    rings: int  # in so many, both halves hold all of the signal
    match: Tensor  # <p, b>
    power: Tensor  # <p, p>
    signal: Tensor  # <a, b>
    noise: Tensor  # <d, d>
    echo: Tensor  # the power of what p passes on of d
    scatter: Tensor  # the variance of `match` − `power`
    chance: Tensor  # the variance that `signal` would have from the noise alone

    @property
    def support(self) -> float:
        """<p, s> / <p, p>: 1 if all that p shows is in the data, and 0 if none of it is."""
        return float(self.match.sum() / self.power.sum().clamp(min=1e-30))

    @property
    def error(self) -> float:
        """The standard error of `support` in these blocks. Other places can differ by more."""
        return float(self.scatter.sum().sqrt() / self.power.sum().clamp(min=1e-30))

    @property
    def noise_kept(self) -> float:
        """1 for a model that gives back its input."""
        return float(self.echo.sum() / self.noise.sum().clamp(min=1e-30))

    @property
    def has_signal(self) -> bool:
        return bool(self._clear_shells.any())

    @property
    def recovered(self) -> float:
        """1 − |p − s|² / |s|²: 1 is perfect, and 0 as good as a blank volume."""
        match, power, signal = self._by_shell[:, self._clear_shells].sum(1).tolist()
        return min((2 * match - power) / signal, 1.0) if signal else 0.0

    @property
    def correlation(self) -> float:
        """Of p with s."""
        return float(_correlation(*self._by_shell[:, self._clear_shells].sum(1)))

    @property
    def correlations(self) -> list[float | None]:
        """In each shell, where the halves share signal."""
        shells = zip(_correlation(*self._by_shell).tolist(), self._clear_shells, strict=True)
        return [value if clear else None for value, clear in shells]

    @property
    def _by_shell(self) -> Tensor:
        return torch.stack([self.match, self.power, self.signal])[..., : self.rings].sum(2)

    @cached_property
    def _clear_shells(self) -> Tensor:
        """The first run of shells in which the halves share signal, if it has two or more.

        One shell may stand out by chance. What halves share past a gap can be an artefact that
        their reconstructions have in common.
        """
        signal, noise, chance = (x[:, : self.rings] for x in (self.signal, self.noise, self.chance))
        weights = noise / chance.clamp(min=1e-60)  # the noise is far lower near the tilt axis
        errors = (weights**2 * chance).sum(1).sqrt()
        clear = ((weights * signal).sum(1) > SIGNIFICANT * errors) & (signal.sum(1) > 0)
        begun = (clear & torch.cat([clear[1:], clear.new_zeros(1)])).cumsum(0) > 0
        return begun & ((begun & ~clear).cumsum(0) == 0)


def shell_frequencies(voxel_size: float) -> list[float]:
    """The middle of each shell, in cycles a voxel. Small voxels get more shells."""
    wanted = _SHELL_ANGSTROM / 2 / (voxel_size or ASSUMED_VOXEL_SIZE)
    count = min(max(round(wanted), _FEWEST_SHELLS), _MOST_SHELLS)
    return [(shell + 0.5) / (2 * count) for shell in range(1, count)]


def measure_denoising(model: Model, blocks: Blocks) -> Evidence:
    """Over the frequencies that were measured."""
    sums = []
    for halves in (block.to(model.device) for block in blocks.halves):
        shown = [model.shown(one[None], blocks.wedge) for one in _mixed(halves, model.test_mix)]
        answers = blocks.answers(model, torch.cat(shown))
        sums.append(_sums(answers, halves, model.test_mix, _measured(blocks, halves), blocks))
    rings = _shared_rings(blocks)
    return Evidence(rings, *torch.stack(sums).sum(0)[..., :rings])


def measure_filling(model: Model, blocks: Blocks) -> Evidence:
    """Turn each block, cut the wedge out of it anew, and let the model put that sector back."""
    assert blocks.wedge is not None
    sums = []
    for halves in (block.to(model.device) for block in blocks.halves):
        for plane, rotation in _TURNS:
            kept = blocks.wedge.mask(halves.shape, rotation=halves.new_tensor(rotation))
            shown = filtered(_mixed(halves, model.test_mix), kept).rot90(1, plane)
            answers = blocks.answers(model, shown).rot90(-1, plane)
            hidden = _measured(blocks, halves) * (kept == 0)
            sums.append(_sums(answers, halves, model.test_mix, hidden, blocks))
    return Evidence(_shared_rings(blocks), *torch.stack(sums).sum(0))


def _sums(answers: Tensor, halves: Tensor, mix: float, region: Tensor, blocks: Blocks) -> Tensor:
    """(terms, shells, rings) where `region` is 1, as means over both signs of d.

    Cutting out the region comes before the taper. The other way round, the taper would smear what
    the model was shown into the region, and copying the input would count as a match.
    """
    shape, device = tuple(halves.shape[1:]), halves.device
    window = taper(shape, device, BLOCK_RAMP)
    p, both = (spectrum(filtered(cubes, region) * window) for cubes in (answers, halves))
    a, b, d = _mixed(both, mix), _mixed(both, -1 / mix), both.diff(dim=0) / 2
    passed_on = p.diff(dim=0) / (2 * mix)
    pairs = (p, b), (p, p), (a, b), (d, d), (passed_on, passed_on)
    match, power, signal, noise, echo = ((x * y.conj()).real.mean(0).double() for x, y in pairs)
    # Conjugate coefficients are one observation, and a taper makes neighbours alike.
    alike = 2 * window.pow(4).mean() / window.pow(2).mean() ** 2
    terms = [match, power, signal, noise, echo, alike * (match - power) ** 2, alike * noise**2]

    shells, rings = len(shell_frequencies(blocks.voxel_size)) + 1, len(RINGS) + 1
    radius = radii(shape)
    distance = blocks.wedge.axis_distance(shape) if blocks.wedge else radius
    cells = (radius * 2 * shells).long().clamp(max=shells) * rings
    cells += torch.bucketize(distance, torch.tensor(RINGS))
    sums = torch.zeros(len(terms), (shells + 1) * rings, dtype=torch.float64)
    weighted = torch.stack(terms) * multiplicity(shape[-1], device)
    sums.index_add_(1, cells.flatten(), weighted.flatten(1).cpu())
    # The first shell holds the background's gradients, and the last the spectrum's corners.
    return sums.unflatten(1, (shells + 1, rings))[:, 1:shells]


def _measured(blocks: Blocks, halves: Tensor) -> Tensor:
    if blocks.wedge is None:
        return halves.new_ones(())
    return (blocks.wedge.mask(halves.shape, halves.device) == 1).float()


def _shared_rings(blocks: Blocks) -> int:
    return sum(limit <= blocks.reach for limit in (*RINGS, math.inf))


def _mixed(halves: Tensor, mix: float) -> Tensor:
    """m + x d and m − x d."""
    return (1 + mix) / 2 * halves + (1 - mix) / 2 * halves.flip(0)


def _correlation(match: Tensor, power: Tensor, signal: Tensor) -> Tensor:
    return (match / (power * signal).clamp(min=1e-60).sqrt()).clamp(-1, 1)
