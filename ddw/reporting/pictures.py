"""Slices and power spectra as small images, from one pass over each volume."""

import base64
import io
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from ddw.inference.adapting import adapt
from ddw.inference.blocks import Box
from ddw.models.model import Model
from ddw.physics.scale import Scale
from ddw.project.results import Result
from ddw.tomograms.examine import require_same_shape
from ddw.tomograms.tomogram import Tomogram
from ddw.volumes.slicing import Detail, Slicer
from ddw.volumes.source import open_source
from ddw.volumes.volume import SLAB_VOXELS, Volume, slabs, slices

PLANES = ("XY", "XZ", "YZ")  # across z, y and x

Reader = Callable[[Box], Tensor]

_SPECTRUM_BOX = (128, 48, 192)
_SPECTRUM_PIXELS = 192
_SPECTRUM_DECADES = 4
_PREVIEW_EDGE = 160
_TINTED_BELOW, _TINTS = 0.5, 8


def draw(tomogram: Tomogram, result: Result | None, model: Model, detail: Detail) -> dict[str, Any]:
    """Of the result; until there is one, of the tomogram's middle as the model restores it now."""
    if result:
        output = Volume(open_source(result.output), tomogram.axes)
        require_same_shape(tomogram.volumes[0].source, output.source)
        box: Box = tuple(map(range, tomogram.shape))
        after: Reader = output.read
    else:
        box = _central_box(tomogram.shape, [model.test_edge(_PREVIEW_EDGE)] * 3)
        after = _preview(tomogram, model, box)

    def before(part: Box) -> Tensor:
        return torch.stack(
            [tomogram.read_recorded(i, part) for i in range(len(tomogram.volumes))]
        ).mean(0)

    shape = [len(span) for span in box]
    plain, both = Slicer(shape, detail), tomogram.slicer(shape, detail)
    voxels = SLAB_VOXELS * (4 if any(v.source.compressed for v in tomogram.volumes) else 1) // 2

    def sliced(read: Reader) -> list[Tensor]:
        return [stack[0] for stack in _slices(read, box, plain, voxels)]

    kept = tomogram.statistics.slices if result and tomogram.detail == detail else ()
    inputs = kept or _slices(before, box, both, voxels)
    kinds = {
        "before": [stack[0].float() for stack in inputs],
        "smooth": [_blurred(stack[1].float(), both.reaches[1] / both.binning) for stack in inputs],
        "after": sliced(after),
        "mask": sliced(tomogram.statistics.mask.read),
    }
    overlays = {"mask": _outline, "doubt": _tint}
    confidence = result and result.confidence and Path(result.output).parent / result.confidence
    if confidence and confidence.exists():
        kinds["doubt"] = sliced(Volume(open_source(confidence), tomogram.axes).read)
    planes: list[dict[str, Any]] = [
        {"name": name, "axis": "zyx"[axis], "places": [box[axis][at] for at in plain.places(axis)]}
        for axis, name in enumerate(PLANES)
    ]
    for kind, stacks in kinds.items():
        levels = stacks if kind in overlays else _contrasted(stacks)
        for plane, stack in zip(planes, levels, strict=True):
            plane[kind] = [overlays.get(kind, _jpeg)(one) for one in stack]
            plane["height"], plane["width"] = stack.shape[1:]
    return {
        "planes": planes,
        "binning": plain.binning,
        "whole": result is not None,
        "spectra": _spectra(before, after, box),
    }


def _preview(tomogram: Tomogram, model: Model, box: Box) -> Reader:
    source = adapt(tomogram, model)
    model = model.with_whitening(source.whitening)
    blocks = source.blocks(model, [box])
    answer = replace(blocks, ctf=None).answers(model, model.shown(blocks.halves[0], blocks.wedge))
    restored = functional.interpolate(answer.mean(0)[None, None].cpu(), [*map(len, box)])[0, 0]
    restored = Scale.pooled(source.scales).undo(restored)
    return lambda part: restored[slices(part, box)]


def _central_box(shape: Sequence[int], edges: Sequence[int]) -> Box:
    spans = zip(shape, edges, strict=True)
    return tuple(range(max(n - edge, 0) // 2, min((n + edge) // 2, n)) for n, edge in spans)


def _slices(read: Reader, box: Box, slicer: Slicer, voxels: int) -> list[Tensor]:
    """Only one slab of Y is held at a time."""
    return slicer.joined(
        piece
        for rows in slabs(slicer.shape, voxels)
        for piece in slicer.pieces(
            read((box[0], box[1][rows.start : rows.stop], box[2])), 1, rows.start
        )
    )


def _blurred(stack: Tensor, pixels: float) -> Tensor:
    """About as a Gaussian does whose deviation is 0.6 of `pixels`."""
    for _ in range(round(pixels**2 / 2)):
        stack = functional.avg_pool2d(stack, 3, 1, 1, count_include_pad=False)
    return stack


def _contrasted(stacks: Sequence[Tensor]) -> list[Tensor]:
    """One grey scale for all of a volume's slices, which a few gold beads do not set."""
    values = torch.cat([stack.flatten() for stack in stacks])
    low, high = values[:: len(values) // 2**18 + 1].quantile(torch.tensor([0.002, 0.998]))
    return [(stack - low) / (high - low).clamp(min=1e-37) for stack in stacks]


def _spectra(before: Reader, after: Reader, box: Box) -> dict[str, str]:
    """Log power by kz and kx up to Nyquist, on one scale."""
    inner = _central_box([len(span) for span in box], _SPECTRUM_BOX)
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
