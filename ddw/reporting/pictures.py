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

from ddw.inference.model import Model
from ddw.physics.fourier import filtered
from ddw.reporting.blocks import Box, central_box
from ddw.reporting.evidence import answers
from ddw.reporting.subjects import Subject
from ddw.tomograms.volume import SLAB_VOXELS, cut

PLANES = ("XY", "XZ", "YZ")  # across z, y and x

Reader = Callable[[Box], Tensor]

_SPECTRUM_BOX = (128, 48, 192)
_SPECTRUM_PIXELS = 192
_SPECTRUM_DECADES = 4
_PREVIEW_EDGE = {"tuned": 160, "paper": 96}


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


def draw(subject: Subject, model: Model, detail: Detail) -> dict[str, Any]:
    """Of the refined tomogram; until there is one, of its middle as the model restores it now."""
    pair = subject.pair
    box: Box = tuple(map(range, pair.shape))
    if subject.output:
        after: Reader = subject.output.read
    else:
        box = central_box(pair.shape, [_PREVIEW_EDGE[model.card.recipe]] * 3)
        after = _preview(subject, model, box)

    def before(part: Box) -> Tensor:
        return torch.stack([volume.read(part) for volume in pair.volumes]).mean(0)

    binning = math.ceil(max(map(len, box)) / detail.pixels)
    places = [_places(span, detail.slices) for span in box]
    voxels = SLAB_VOXELS * (4 if any(v.file.compressed for v in pair.volumes) else 1) // 2
    readers = {"before": before, "after": after, "mask": subject.mask.read}
    planes: list[dict[str, Any]] = [
        {"name": name, "axis": "zyx"[axis], "places": places[axis]}
        for axis, name in enumerate(PLANES)
    ]
    for kind, read in readers.items():
        stacks = _slices(read, box, places, binning, voxels)
        levels = stacks if kind == "mask" else _contrasted(stacks)
        for plane, stack in zip(planes, levels, strict=True):
            plane[kind] = [_outline(s) if kind == "mask" else _jpeg(s) for s in stack]
            plane["height"], plane["width"] = stack.shape[1:]
    return {
        "planes": planes,
        "binning": binning,
        "whole": subject.output is not None,
        "spectra": _spectra(before, after, box),
    }


def _preview(subject: Subject, model: Model, box: Box) -> Reader:
    pair, halves = subject.pair, subject.standardized(box).to(model.device)
    if model.card.recipe == "tuned":
        halves = halves.mean(0, keepdim=True)
    elif pair.wedge:
        halves = filtered(halves, pair.wedge.mask(halves.shape, halves.device))
    restored = answers(model, halves).mean(0).cpu() * pair.deviation + pair.mean

    def read(part: Box) -> Tensor:
        spans = zip(part, box, strict=True)
        return restored[tuple(slice(p.start - b.start, p.stop - b.start) for p, b in spans)]

    return read


def _places(span: range, count: int) -> list[int]:
    return sorted({span[(2 * index + 1) * len(span) // (2 * count)] for index in range(count)})


def _slices(
    read: Reader, box: Box, places: Sequence[list[int]], binning: int, voxels: int
) -> list[Tensor]:
    """For each plane, a (slices, rows, columns) stack. Only one slab of Y is held at a time."""
    z, y, x = ([at - span.start for at in own] for own, span in zip(places, box, strict=True))
    step = binning * max(1, voxels // (len(box[0]) * len(box[2]) * binning))
    xy, xz, yz = [], [], []
    for rows in cut(len(box[1]), step):
        slab = read((box[0], box[1][rows.start : rows.stop], box[2]))
        xy.append(_binned(slab[z], binning))
        xz += [_binned(slab[None, :, row - rows.start], binning) for row in y if row in rows]
        yz.append(_binned(slab[:, :, x].movedim(2, 0), binning))
    return [torch.cat(xy, dim=1), torch.cat(xz), torch.cat(yz, dim=2)]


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
    """A tint over what the mask leaves out."""
    image = Image.fromarray(_bytes((mask < 0.5) / 255))
    image.putpalette([0, 0, 0, 213, 94, 0])
    return _address(image, "png", transparency=bytes([0, 110]), bits=1)


def _bytes(levels: Tensor) -> Any:
    """With the first row at the bottom, as IMOD shows it."""
    return (255 * levels.clamp(0, 1)).round().byte().flip(0).numpy()


def _address(image: Image.Image, kind: str, **options: Any) -> str:
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"
