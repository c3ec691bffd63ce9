"""The one step that makes a tomogram look like the data that a model knows.

It brings the tomogram to the model's voxel size, to its contrast, and to the spectrum of its noise.
The last undoes any filter that only one of the two has had, such as a correction of the CTF.
"""

import itertools
from collections.abc import Sequence
from contextlib import ContextDecorator
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ddw.distributed.world import World
from ddw.errors import SettingsError
from ddw.inference.adapted import AdaptedTomogram
from ddw.inference.blocks import Blocks, network_answers, shared_reach, signal_of, spread_boxes
from ddw.inference.evidence import measure_denoising
from ddw.models.model import Model, memory_advice
from ddw.physics.contrast import contrast_match, contrast_terms
from ddw.physics.resampling import LEAST_FACTOR, MOST_FACTOR, resampling_factor
from ddw.physics.scale import Scale
from ddw.physics.whitening import CUBE, Whitening
from ddw.tomograms.tomogram import ASSUMED_VOXEL_SIZE, Tomogram
from ddw.volumes.volume import Box

_EDGE, _BLOCKS = 64, 4
_SPECTRUM_GRID = (3, 2, 7)
_SMALLEST_EDGE = 16
_CHANCE = 3.0  # about one standard error of a sum of related terms, over the root of their squares
_SHELLS = 16
_SAME_NOISE = 1.2  # in amplitude
_MOST_GAIN = 25.0  # of one shell over the median
_MOST_DEVIATION = 1.5  # of a filtered half; in much more, the specimen would be taken for beads
_CLEARLY_BETTER = 0.01  # of the signal


def factor_for(tomogram: Tomogram, model: Model) -> float:
    """The network's voxel size over the tomogram's. Reads no voxels."""
    size, card = tomogram.voxel_size, model.card
    if LEAST_FACTOR <= (factor := resampling_factor(size, model.voxel_sizes)) <= MOST_FACTOR:
        return factor
    if card.subtomo_size and not card.voxel_size:  # it may have been fitted on these very voxels
        return 1.0
    raise SettingsError(
        f"{tomogram.name} has voxels of {size:g} Å, too far from the model's {size * factor:g} "
        "Å. Fit a model on this tomogram. If its header is wrong, give --voxel-size-angstrom."
    )


def adapt(
    tomogram: Tomogram, model: Model, scales: Sequence[Scale] = (), world: World | None = None
) -> AdaptedTomogram:
    """Tries the model on a few blocks of a measured tomogram. All ranks of `world` share that."""
    factor, world = factor_for(tomogram, model), world or World()
    plain = AdaptedTomogram(tomogram, model, scales or model.scales(tomogram.statistics), factor)
    if model.whitens:
        return _whitened(plain, world)
    return replace(plain, gains=world.on_rank_zero(_advised(model)(lambda: _gains(plain))))


def _gains(plain: AdaptedTomogram) -> Tensor:
    """They give it the contrast and the noise of the model's own data, which is left as it is."""
    tomogram, model, factor = plain.tomogram, plain.model, plain.factor
    if model.card.is_deepdewedges or min(plain.shape) < _SMALLEST_EDGE:
        return plain.gains
    edge = model.test_edge(_EDGE)
    count = min(max(model.tested_voxels // edge**3, 1), _BLOCKS)
    boxes = spread_boxes(tomogram, round(edge * factor), count)
    blocks = plain.blocks(boxes)
    if factor > 1:  # cropping the spectrum has taken noise away
        before = replace(plain, factor=1.0).blocks(boxes[:1]).halves[0].std()
        blocks = replace(blocks, gains=blocks.gains * before / blocks.halves[0].std())
    else:  # the noise now fills a part of the spectrum, and must be no denser there than usual
        blocks = replace(blocks, gains=blocks.gains * factor**1.5)
    gains = _gains_to_fitted_noise(model, blocks, factor)
    matched = blocks if gains is None else replace(blocks, gains=gains)
    sign = -1 if has_other_contrast(model, matched) else 1
    choices = [sign * blocks.gains, sign * matched.gains]
    if matched is not blocks:
        blocks = replace(blocks, reach=shared_reach(blocks.halves, blocks.wedge))
        without, with_filter = (
            measure_denoising(model, replace(blocks, gains=one)).recovered for one in choices
        )
        if with_filter > without + _CLEARLY_BETTER:
            return choices[1]
    return choices[0]


def has_other_contrast(model: Model, blocks: Blocks) -> bool:
    """Whether density is bright in the blocks and dark for the model, or the other way round."""
    return contrast_match(_terms(model, blocks, one) for one in blocks.halves) < -_CHANCE


def _whitened(source: AdaptedTomogram, world: World) -> AdaptedTomogram:
    """No contrast is the usual one for such a model, so the likelier one is taken."""
    tomogram, model, factor = source.tomogram, source.model, source.factor

    @_advised(model)
    def sample() -> tuple[Whitening, Blocks]:
        cubes = source.blocks(_spectrum_boxes(tomogram.data_box, round(CUBE * factor)))
        means = (halves.mean(0)[:CUBE, :CUBE, :CUBE] for halves in cubes.halves)
        boxes = spread_boxes(tomogram, round(_EDGE * factor), 2 * _BLOCKS)
        return Whitening.measured_in(means, cubes.ctf), source.blocks(boxes)

    whitening, blocks = world.on_rank_zero(sample)
    model = model.with_whitening(whitening)
    terms = _advised(model)(partial(_terms, model, blocks))
    match = contrast_match(world.map_partitioned(blocks.halves, terms))
    return replace(source, model=model, gains=source.gains * (-1 if match < 0 else 1))


def _advised(model: Model) -> ContextDecorator:
    return memory_advice(model.device, "Free it, or choose another --gpu")


def _spectrum_boxes(data: Sequence[range], edge: int) -> list[Box]:
    """A grid of cubes that may overlap. As in pretraining, they pay no heed to the specimen."""

    def spans(span: range, count: int) -> list[range]:
        room = max(len(span) - edge, 0)
        starts = {round(room * (index + 0.5) / count) for index in range(count)}
        return [span[start : start + edge] for start in sorted(starts)]

    return list(itertools.product(*map(spans, data, _SPECTRUM_GRID)))


def _terms(model: Model, blocks: Blocks, halves: Tensor) -> Tensor:
    shown = blocks.filtered(model.shown(halves.to(model.device), blocks.wedge)[0])
    voxel_size = blocks.voxel_size or ASSUMED_VOXEL_SIZE
    return contrast_terms(partial(network_answers, model), shown, voxel_size)


def _gains_to_fitted_noise(model: Model, blocks: Blocks, factor: float) -> Tensor | None:
    """They give the blocks the noise of the nearest fitted tomogram. None if they have it."""
    if not (blocks.wedge and (fitted := model.fitted_signals())):
        return None
    own = signal_of(blocks.halves, blocks.wedge)
    # The first shell is too small to measure, and enlarged voxels hold nothing in the last ones.
    shells = (np.arange(_SHELLS + 2) / (2 * _SHELLS)).clip(0.5 / _SHELLS, 0.4 * min(factor, 1))
    levels = [np.interp(shells, s.frequencies, s.noise.clamp(min=1e-12).log()) for s in fitted]
    level = np.interp(shells, own.frequencies, own.noise.clamp(min=1e-12).log())
    logs = min(((one - level) / 2 for one in levels), key=lambda logs: np.abs(logs).max())
    if np.abs(logs - float(blocks.gains[0].log())).max() < np.log(_SAME_NOISE):
        return None
    logs = logs.clip(*np.median(logs) + np.log([1 / _MOST_GAIN, _MOST_GAIN]))
    matched = replace(blocks, gains=torch.from_numpy(np.exp(logs)).float())
    deviation = max(float(matched.filtered(halves).std()) for halves in blocks.halves)
    return matched.gains * min(_MOST_DEVIATION / deviation, 1)
