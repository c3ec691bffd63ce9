"""make-halves: back-project alternate tilts of an aligned series, a slab of Y at a time."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from ddw.distributed.world import World
from ddw.errors import InputError
from ddw.events import Progress, note
from ddw.formats.mrc import MrcFile
from ddw.formats.tilts import read_tilts
from ddw.physics.alignment import misalignment
from ddw.physics.projection import detector_width, reconstruct
from ddw.settings.workflows import HalvesSettings
from ddw.simulating.outputs import check_outputs, write_angles
from ddw.version import VERSION
from ddw.volumes.mrc_sink import MrcSink
from ddw.volumes.volume import Axes, slabs

_NAMES = ("even", "odd")


def make_halves(settings: HalvesSettings) -> None:
    stack, tilts = MrcFile.open(settings.tilt_series), read_tilts(Path(settings.angles))
    count, height, width = stack.shape
    if len(tilts) != count or len(set(tilts)) < 4:
        raise InputError(
            f"{stack.path} has {count} images and {settings.angles} has {len(tilts)} angles. "
            "Give one angle for each image, and at least four different ones."
        )
    if tilts not in (sorted(tilts), sorted(tilts, reverse=True)):
        note(f"The angles in {settings.angles} are not sorted. The stack must be in their order.")
    by_angle = sorted(range(count), key=tilts.__getitem__)
    images = (_image(stack, index) for index in by_angle)
    fault = settings.check_alignment and misalignment(images, sorted(tilts), settings.thickness)
    if fault:
        raise InputError(
            f"{stack.path} does not look aligned: {fault}. Give an aligned series whose tilt axis "
            "is Y, such as IMOD's NAME_ali.mrc. If this is one, give --no-check-alignment."
        )
    folder, shape = Path(settings.output_dir), (settings.thickness, height, width)
    check_outputs(folder, _NAMES, settings.thickness * height * width, tilts, settings.overwrite)
    placement = replace(stack.placement, voxel_size=(stack.voxel_size,) * 3)
    drafts = []
    for half, name in enumerate(_NAMES):
        output = MrcSink(
            folder / f"{name}.mrc", shape, Axes(), placement, [f"ddw {VERSION} make-halves"]
        )
        drafts.append(output.write(_slabs(stack, tilts, by_angle[half::2], shape, name), World()))
    for draft in drafts:
        draft.commit()
    write_angles(folder, tilts)
    note(f"Wrote even.mrc and odd.mrc to {folder}.")


def _slabs(
    stack: MrcFile, tilts: list[float], chosen: list[int], shape: tuple[int, int, int], name: str
) -> Iterator[tuple[int, Tensor]]:
    depth, height, width = shape
    margin = (detector_width(depth, width) - width) // 2
    means = torch.stack([_image(stack, index).mean() for index in chosen])[:, None, None]
    with Progress(f"Reconstructing {name}") as progress:
        for rows in slabs(shape, 2**22):
            images = torch.from_numpy(stack.read([range(len(tilts)), rows]))
            padded = functional.pad(images[chosen] - means, (margin, margin), mode="replicate")
            yield rows.start, reconstruct(padded, [tilts[index] for index in chosen], depth, width)
            progress.show(rows.stop / height)


def _image(stack: MrcFile, index: int) -> Tensor:
    return torch.from_numpy(stack.read([range(index, index + 1)]))[0]
