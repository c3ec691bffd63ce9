"""simulate: image a made-up specimen twice, with independent noise, and reconstruct each."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ddw.events import note
from ddw.formats.mrc import Placement, write_volume
from ddw.physics.ctf import Ctf
from ddw.physics.projection import detector_width, project, reconstruct
from ddw.settings.workflows import SimulateSettings
from ddw.simulating.outputs import check_outputs, write_angles
from ddw.simulating.specimen import specimen
from ddw.version import VERSION


def simulate(settings: SimulateSettings) -> None:
    folder, rng = Path(settings.output_dir), np.random.default_rng(settings.seed)
    depth, height, width = settings.shape
    first, last, step = settings.tilts
    tilts = np.arange(first, last + 1e-6, step).tolist()
    names = "truth", "even", "odd"
    check_outputs(folder, names, depth * height * width, tilts, settings.overwrite)

    volumes = {"truth": torch.from_numpy(specimen(settings.shape, rng))}
    images = project(
        volumes["truth"] - volumes["truth"].mean(), tilts, detector_width(depth, width)
    )
    if settings.defocus_um:
        images = _imaged(images, Ctf(settings.defocus_um, settings.voxel_size_angstrom))
    margin = (images.shape[-1] - width) // 2
    sigma = images[..., margin:-margin].std() / settings.snr**0.5
    for half in ("even", "odd"):
        noise = torch.from_numpy(rng.standard_normal(images.shape, np.float32))
        volumes[half] = reconstruct(images + sigma * noise, tilts, depth, width)

    placement = Placement((settings.voxel_size_angstrom,) * 3)
    for name, volume in volumes.items():
        write_volume(folder / f"{name}.mrc", volume.numpy(), placement, f"ddw {VERSION} simulate")
    write_angles(folder, tilts)
    note(f"Wrote truth.mrc, even.mrc, odd.mrc and angles.tlt to {folder}.")


def _imaged(images: Tensor, ctf: Ctf) -> Tensor:
    height, width = images.shape[1:]
    radius = torch.hypot(torch.fft.fftfreq(height)[:, None], torch.fft.rfftfreq(width))
    return torch.fft.irfft2(torch.fft.rfft2(images) * ctf.at(radius), s=(height, width))
