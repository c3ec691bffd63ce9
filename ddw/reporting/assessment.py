"""Testing the model on one tomogram, on data that the fit did not see if there is any."""

import math
from dataclasses import dataclass, replace

from ddw.inference.adapting import adapt
from ddw.inference.blocks import shared_reach, spread_boxes
from ddw.inference.evidence import Evidence, measure_denoising, measure_filling
from ddw.models.model import Model
from ddw.reporting.fit import Fitted
from ddw.reporting.unseen import find_footprint, grown, unseen_boxes
from ddw.tomograms.tomogram import Tomogram

_BLOCK_ANGSTROM = 640.0
_BLOCK_EDGES = 48, 96  # voxels, at least and at most
_SMALLEST_EDGE = 16
_MOST_BLOCKS = 16
_TESTED_VOXELS_ON_A_GPU = 2**23


@dataclass(frozen=True)
class Assessment:
    denoising: Evidence | None = None
    filling: Evidence | None = None
    why_not: str = ""  # a test is missing
    only_noise: bool = False
    unseen: bool = False  # whether the fit is known not to have seen the blocks of the tests
    fitted_on: bool | None = None  # None: not known
    split_by_tilt: bool = False
    voxel_size: float = 0.0  # at which the model was tested
    changes: tuple[str, ...] = ()  # that suit the tomogram to the model


def assess(tomogram: Tomogram, model: Model, fitted: Fitted) -> Assessment:
    source = adapt(tomogram, model)
    model = source.model
    found = Assessment(voxel_size=tomogram.voxel_size * source.factor, changes=(*source.changes,))
    if tomogram.single:
        return replace(found, why_not="this tomogram has no halves to compare")
    if min(source.shape) < _SMALLEST_EDGE:
        return replace(found, why_not=f"this tomogram is under {_SMALLEST_EDGE} voxels thick")

    wanted = 8 * round(_BLOCK_ANGSTROM / tomogram.angstrom_per_voxel / source.factor / 8)
    edge = model.test_edge(min(max(wanted, _BLOCK_EDGES[0]), _BLOCK_EDGES[1]))
    voxels = _TESTED_VOXELS_ON_A_GPU if model.device.type == "cuda" else model.tested_voxels
    count = min(max(voxels // edge**3, 1), _MOST_BLOCKS)
    edge, longest = (round(one * source.factor) for one in (edge, model.test_edge(2 * edge)))
    blocks = source.blocks(spread_boxes(tomogram, edge, _MOST_BLOCKS))
    reach = shared_reach(blocks.halves, blocks.wedge)
    blocks = replace(blocks, halves=blocks.halves[:count], reach=reach)

    # A model from elsewhere, whose subtomograms are not found, is taken not to have seen the data.
    unseen, denoising = not (fitted.subtomos or fitted.version), None
    if fitted.subtomos and fitted.subtomos.manifest:
        footprint = find_footprint(tomogram, fitted.subtomos)
        found, unseen = replace(found, fitted_on=bool(footprint)), not footprint
        if footprint and (boxes := unseen_boxes(tomogram, footprint, edge, count)):
            boxes = grown(boxes, tomogram, footprint, longest, count * edge**3)
            held_out = replace(source.blocks(boxes), reach=reach)
            if (tried := measure_denoising(model, held_out)).has_signal:
                blocks, denoising, unseen = held_out, tried, True
    denoising = denoising or measure_denoising(model, blocks)
    found = replace(found, unseen=unseen, split_by_tilt=reach < math.inf)
    if not denoising.has_signal:
        return replace(found, why_not="the halves share no signal", only_noise=True)
    if not blocks.wedge:
        why_not = "its tilts are not known. Give --tilt-range when refining"
        return replace(found, denoising=denoising, why_not=why_not)
    return replace(found, denoising=denoising, filling=measure_filling(model, blocks))
