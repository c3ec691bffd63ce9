"""What the page shows of a tomogram: an overview, places at full resolution, and spectra."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional

from ddw.inference.adapting import adapt
from ddw.inference.blocks import spread_boxes
from ddw.models.model import Model
from ddw.physics.scale import Scale
from ddw.physics.wiener import best_linear
from ddw.project.results import Result
from ddw.reporting.images import jpeg, outline, tint
from ddw.tomograms.cells import quantile
from ddw.tomograms.examine import require_same_shape
from ddw.tomograms.tomogram import Tomogram
from ddw.volumes.source import open_source
from ddw.volumes.volume import SLAB_VOXELS, Box, Reader, Volume, cut, slices, whole_box

PLANES = ("XY", "XZ", "YZ")  # across z, y and x

_SPECTRUM_BOX = (128, 48, 192)
_SPECTRUM_PIXELS = 192
_SPECTRUM_DECADES = 4
_PREVIEW_EDGE = 160
_THUMBNAIL_PIXELS = 96
_FILTER_REACH = 16  # voxels on each side of a slice
_WHITE = 4.0  # deviations above the mean, and black is as far below


@dataclass(frozen=True)
class Detail:
    slices: int  # of each plane of the overview
    pixels: int  # along its longest edge
    places: int
    edge: int  # of a place, in voxels

    @classmethod
    def for_count(cls, tomograms: int) -> Self:
        """Less for each of many, so that the page stays under about 30 MB up to 500 of them."""
        steps = {
            2: (15, 512, 3, 320),
            8: (7, 384, 3, 256),
            30: (5, 320, 2, 256),
            120: (3, 224, 1, 224),
            math.inf: (1, 160, 1, 128),
        }
        return next(cls(*step) for most, step in steps.items() if tomograms <= most)


def draw(tomogram: Tomogram, result: Result | None, model: Model, detail: Detail) -> dict[str, Any]:
    """Of the result; until there is one, of the tomogram's middle as the model restores it now."""
    box = whole_box(tomogram.shape)
    if result:
        output = Volume(open_source(result.output), tomogram.axes)
        require_same_shape(tomogram.volumes[0].source, output.source)
        after: Reader = output.read
    else:
        box = _middle(box, [model.test_edge(_PREVIEW_EDGE)] * 3)
        after = _preview(tomogram, model, box)
    overlays: dict[str, tuple[Reader, Callable[[Tensor], str]]]
    overlays = {"mask": (tomogram.statistics.mask.read, outline)}
    confidence = result and result.confidence and Path(result.output).parent / result.confidence
    if confidence and confidence.exists():
        overlays["doubt"] = Volume(open_source(confidence), tomogram.axes).read, tint

    binning, count = math.ceil(max(map(len, box)) / detail.pixels), detail.slices
    ats = [[span[(2 * n + 1) * len(span) // (2 * count)] for n in range(count)] for span in box]
    firsts = [_depth_of(tomogram, box), ats[1][count // 2], ats[2][count // 2]]
    ats[0].remove(min(ats[0], key=lambda at: abs(at - firsts[0])))
    ats = [sorted({*own, first}) for own, first in zip(ats, firsts, strict=True)]
    stacks = _slices(after, box, ats, binning)
    planes: list[dict[str, Any]] = [
        {"name": name, "axis": "zyx"[n], "ats": ats[n], "first": ats[n].index(firsts[n])}
        | {"spans": _across(box, n), "after": list(map(jpeg, levels))}
        for n, (name, levels) in enumerate(zip(PLANES, _contrasted(stacks), strict=True))
    ]
    for kind, (read, drawn) in overlays.items():
        for plane, stack in zip(planes, _slices(read, box, ats, binning), strict=True):
            plane[kind] = list(map(drawn, stack))

    sign = -1 if result and result.choices.get("invert_contrast") else 1
    background = tomogram.statistics.background if result else None

    def like_halves(part: Box) -> Tensor:
        return after(part) - sign * background.at(part) if background else after(part)

    cubes = spread_boxes(tomogram, detail.edge, detail.places) if result else [box]
    (thumbnail,) = _contrasted([_shrunk(stacks[0][planes[0]["first"]], _THUMBNAIL_PIXELS)])
    return {
        "thumbnail": jpeg(thumbnail, 70),
        "planes": planes,
        "places": [_place(tomogram, like_halves, cube, sign) for cube in cubes],
        "binning": binning,
        "whole": result is not None,
        "spectra": _spectra(tomogram, like_halves, box, detail.edge // 2),
    }


def _place(tomogram: Tomogram, after: Reader, cube: Box, sign: int) -> list[dict[str, Any]]:
    """An XY and an XZ slice through the cube. Before and after have one grey scale."""
    views = []
    for axis, at in enumerate((_depth_of(tomogram, cube), cube[1][len(cube[1]) // 2])):
        span = cube[axis]
        span = range(max(at - _FILTER_REACH, span.start), min(at + _FILTER_REACH, span.stop))
        part = (*cube[:axis], span, *cube[axis + 1 :])
        restored = after(part)
        both = torch.stack([best_linear(sign * tomogram.halves(part), restored), restored])
        both = both.select(axis + 1, at - span.start)
        both -= both.mean((1, 2), keepdim=True)
        deviation = max(quantile(one.abs(), 0.95) for one in both) / 1.96
        images = [jpeg(0.5 + one / max(2 * _WHITE * deviation, 1e-37), 85) for one in both]
        views.append({"at": at, "spans": _across(cube, axis), "images": images})
    return views


def _depth_of(tomogram: Tomogram, box: Box) -> int:
    """The middle of the specimen within the box."""
    mask = tomogram.statistics.mask
    layers = box[0][:: mask.edge]
    weights = torch.tensor([mask.fullness((range(z, z + 1), *box[1:])) + 1e-6 for z in layers])
    return min(
        int(weights @ torch.tensor(layers).float() / weights.sum()) + mask.edge // 2, box[0][-1]
    )


def _across(box: Box, axis: int) -> list[tuple[int, int]]:
    """The start and the length of a slice's rows, and of its columns."""
    return [(span.start, len(span)) for other, span in enumerate(box) if other != axis]


def _preview(tomogram: Tomogram, model: Model, box: Box) -> Reader:
    source = adapt(tomogram, model)
    model, blocks = source.model, source.blocks([box])
    answer = replace(blocks, ctf=None).answers(model, model.shown(blocks.halves[0], blocks.wedge))
    restored = functional.interpolate(answer.mean(0)[None, None].cpu(), [*map(len, box)])[0, 0]
    restored = Scale.pooled(source.scales).undo(restored)
    return lambda part: restored[slices(part, box)]


def _middle(box: Box, edges: Sequence[int]) -> Box:
    spans = zip(box, edges, strict=True)
    return tuple(span[max(len(span) - edge, 0) // 2 :][:edge] for span, edge in spans)


def _slices(read: Reader, box: Box, ats: Sequence[Sequence[int]], binning: int) -> list[Tensor]:
    """For each plane, (slices, rows, columns). Only one slab of Y is held at a time."""
    pieces: list[list[Tensor]] = [[], [], []]
    step = binning * max(SLAB_VOXELS // (2 * binning * len(box[0]) * len(box[2])), 1)
    for rows in cut(box[1], step):
        part = box[0], rows, box[2]
        block = read(part)
        for axis, span in enumerate(part):
            if own := [at - span.start for at in ats[axis] if at in span]:
                layers = block.movedim(axis, 0)[own]
                pieces[axis].append(functional.avg_pool2d(layers, binning, ceil_mode=True))
    return [torch.cat(own, along_y) for own, along_y in zip(pieces, (1, 0, 2), strict=True)]


def _shrunk(image: Tensor, pixels: int) -> Tensor:
    factor = min(pixels / max(image.shape), 1)
    size = [math.ceil(length * factor) for length in image.shape]
    return functional.interpolate(image[None, None], size, mode="area")[0, 0]


def _contrasted(stacks: Sequence[Tensor]) -> list[Tensor]:
    """One grey scale for all of a volume's slices, which a few gold beads do not set."""
    values = torch.cat([stack.flatten() for stack in stacks])
    low, high = values[:: len(values) // 2**18 + 1].quantile(torch.tensor([0.002, 0.998]))
    return [(stack - low) / (high - low).clamp(min=1e-37) for stack in stacks]


def _spectra(tomogram: Tomogram, after: Reader, box: Box, pixels: int) -> dict[str, str]:
    """Log power by kz and kx up to Nyquist, on one scale."""
    part = _middle(box, _SPECTRUM_BOX)
    z, _, x = (torch.hann_window(len(span) + 2, periodic=False)[1:-1] for span in part)
    levels = {}
    for name, block in (("before", tomogram.halves(part).mean(0)), ("after", after(part))):
        tapered = (block.double() - block.double().mean()) * z[:, None, None] * x
        size = (_SPECTRUM_PIXELS,) * 2
        power = torch.fft.fft2(tapered, s=size, dim=(0, 2)).abs().square().mean(1)
        levels[name] = torch.fft.fftshift(power).clamp(min=1e-300).log10()
    top = levels["before"].quantile(0.999)
    return {
        name: jpeg(_shrunk(1 + (level - top) / _SPECTRUM_DECADES, pixels))
        for name, level in levels.items()
    }
