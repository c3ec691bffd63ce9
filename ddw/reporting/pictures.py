"""Slices and power spectra as small images, from one pass over each volume."""

import base64
import io
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from ddw.inference.evidence import answers
from ddw.recipes.model import Model
from ddw.reporting.blocks import Box, central_box
from ddw.reporting.cases import Case
from ddw.volumes.volume import SLAB_VOXELS, cut

PLANES = ("XY", "XZ", "YZ")  # across z, y and x

Reader = Callable[[Box], Tensor]

_SPECTRUM_BOX = (128, 48, 192)
_SPECTRUM_PIXELS = 192
_SPECTRUM_DECADES = 4
_PREVIEW_EDGE = 160
_TINTED_BELOW, _TINTS = 0.5, 8
_LOW_PASS_ANGSTROM = 25.0  # on each side of a voxel


@dataclass(frozen=True)
class Detail:
    """How many slices of each plane there are, and how many pixels along their longest edge."""

    slices: int
    pixels: int

    @classmethod
    def for_count(cls, tomograms: int) -> "Detail":
        """Less for each of many, so that a hundred make a page of about 20 MB."""
        steps = ((2, 15, 512), (8, 7, 384), (30, 5, 256), (120, 3, 192), (math.inf, 1, 160))
        return next(cls(slices, pixels) for most, slices, pixels in steps if tomograms <= most)


def draw(case: Case, model: Model, detail: Detail) -> dict[str, Any]:
    """Of the refined tomogram; until there is one, of its middle as the model restores it now."""
    tomogram = case.tomogram
    box: Box = tuple(map(range, tomogram.shape))
    if case.output:
        after: Reader = case.output.read
    else:
        box = central_box(tomogram.shape, [case.recipe.test_edge(_PREVIEW_EDGE)] * 3)
        after = _preview(case, model, box)

    def before(part: Box) -> Tensor:
        return torch.stack(
            [tomogram.read_recorded(i, part) for i in range(len(tomogram.volumes))]
        ).mean(0)

    binning = math.ceil(max(map(len, box)) / detail.pixels)
    places = [_places(span, detail.slices) for span in box]
    voxels = SLAB_VOXELS * (4 if any(v.source.compressed for v in tomogram.volumes) else 1) // 2
    reach = max(round(_LOW_PASS_ANGSTROM / tomogram.angstrom_per_voxel), 1)
    raw, thick = _slices(before, box, places, binning, voxels, (0, reach))
    kinds = {
        "before": raw,
        "smooth": [_blurred(stack, reach / binning) for stack in thick],
        "after": _slices(after, box, places, binning, voxels)[0],
        "mask": _slices(case.mask.read, box, places, binning, voxels)[0],
    }
    overlays = {"mask": _outline, "doubt": _tint}
    if case.confidence:
        kinds["doubt"] = _slices(case.confidence.read, box, places, binning, voxels)[0]
    planes: list[dict[str, Any]] = [
        {"name": name, "axis": "zyx"[axis], "places": places[axis]}
        for axis, name in enumerate(PLANES)
    ]
    for kind, stacks in kinds.items():
        levels = stacks if kind in overlays else _contrasted(stacks)
        for plane, stack in zip(planes, levels, strict=True):
            plane[kind] = [overlays.get(kind, _jpeg)(one) for one in stack]
            plane["height"], plane["width"] = stack.shape[1:]
    return {
        "planes": planes,
        "binning": binning,
        "whole": case.output is not None,
        "spectra": _spectra(before, after, box),
    }


def _preview(case: Case, model: Model, box: Box) -> Reader:
    tomogram, halves = case.tomogram, case.standardized(box).to(model.device)
    shown = case.recipe.shown(halves, tomogram.wedge)
    restored = tomogram.scale.undo(answers(model, shown).mean(0).cpu())

    def read(part: Box) -> Tensor:
        spans = zip(part, box, strict=True)
        return restored[tuple(slice(p.start - b.start, p.stop - b.start) for p, b in spans)]

    return read


def _places(span: range, count: int) -> list[int]:
    return sorted({span[(2 * index + 1) * len(span) // (2 * count)] for index in range(count)})


def _slices(
    read: Reader,
    box: Box,
    places: Sequence[list[int]],
    binning: int,
    voxels: int,
    reaches: Sequence[int] = (0,),
) -> list[list[Tensor]]:
    """For each plane, a (slices, rows, columns) stack. Only one slab of Y is held at a time.

    There is one such list for each of `reaches`, over which a slice is averaged on both sides.
    """
    z, y, x = ([at - span.start for at in own] for own, span in zip(places, box, strict=True))
    step = binning * max(1, voxels // (len(box[0]) * len(box[2]) * binning))
    parts: list[tuple[list[Tensor], ...]] = [([], [], []) for _ in reaches]
    for rows in cut(len(box[1]), step):
        slab = read((box[0], box[1][rows.start : rows.stop], box[2]))
        within = z, [row - rows.start for row in y if row in rows], x
        for reach, planes in zip(reaches, parts, strict=True):
            for axis, own in enumerate(within):
                layers = slab.movedim(axis, 0)
                if means := [layers[max(at - reach, 0) : at + reach + 1].mean(0) for at in own]:
                    planes[axis].append(_binned(torch.stack(means), binning))
    return [[torch.cat(xy, dim=1), torch.cat(xz), torch.cat(yz, dim=2)] for xy, xz, yz in parts]


def _blurred(stack: Tensor, pixels: float) -> Tensor:
    """About as a Gaussian does whose deviation is 0.6 of `pixels`."""
    for _ in range(round(pixels**2 / 2)):
        stack = functional.avg_pool2d(stack, 3, 1, 1, count_include_pad=False)
    return stack


def _binned(stack: Tensor, binning: int) -> Tensor:
    return functional.avg_pool2d(stack, binning, ceil_mode=True)


def _contrasted(stacks: Sequence[Tensor]) -> list[Tensor]:
    """One grey scale for all of a volume's slices, which a few gold beads do not set."""
    values = torch.cat([stack.flatten() for stack in stacks])
    low, high = values[:: len(values) // 2**18 + 1].quantile(torch.tensor([0.002, 0.998]))
    return [(stack - low) / (high - low).clamp(min=1e-37) for stack in stacks]


def _spectra(before: Reader, after: Reader, box: Box) -> dict[str, str]:
    """Log power by kz and kx up to Nyquist, on one scale."""
    inner = central_box([len(span) for span in box], _SPECTRUM_BOX)
    part = tuple(span[own.start : own.stop] for span, own in zip(box, inner, strict=True))
    z, _, x = (torch.hann_window(len(span) + 2, periodic=False)[1:-1] for span in part)
    levels = {}
    for name, read in (("before", before), ("after", after)):
        block = read(part).double()
        tapered = (block - block.mean()) * z[:, None, None] * x
        size = (_SPECTRUM_PIXELS,) * 2
        power = torch.fft.fft2(tapered, s=size, dim=(0, 2)).abs().square().mean(1)
        levels[name] = torch.fft.fftshift(power).clamp(min=1e-300).log10()
    top = levels["before"].quantile(0.999)
    return {name: _jpeg(1 + (level - top) / _SPECTRUM_DECADES) for name, level in levels.items()}


def _jpeg(levels: Tensor) -> str:
    return _address(Image.fromarray(_bytes(levels)), "jpeg", quality=80)


def _outline(mask: Tensor) -> str:
    """A line along the mask's edge."""
    inside = (mask >= 0.5).float()[None]
    edge = functional.max_pool2d(inside, 3, 1, 1) + functional.max_pool2d(-inside, 3, 1, 1)
    image = Image.fromarray(_bytes(edge[0] / 255))
    image.putpalette([0, 0, 0, 213, 94, 0])
    return _address(image, "png", transparency=bytes([0, 230]), bits=1)


def _tint(confidence: Tensor) -> str:
    """Clear from `_TINTED_BELOW` up, and ever more orange below it, in a few steps."""
    doubt = (1 - confidence / _TINTED_BELOW).clamp(0, 1)
    image = Image.fromarray(_bytes((doubt * (_TINTS - 1)).round() / 255))
    image.putpalette([230, 159, 0] * _TINTS)
    return _address(image, "png", transparency=bytes(range(0, 20 * _TINTS, 20)), bits=4)


def _bytes(levels: Tensor) -> Any:
    """With the first row at the bottom, as IMOD shows it."""
    return (255 * levels.clamp(0, 1)).round().byte().flip(0).numpy()


def _address(image: Image.Image, kind: str, **options: Any) -> str:
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"
