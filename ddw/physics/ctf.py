"""The contrast transfer function, and the filter that prepares a volume for its correction."""

import math
from dataclasses import asdict, dataclass
from functools import cache

import torch
from torch import Tensor

from ddw.physics.fourier import radii

# Below about this share of its peak, dividing by the CTF would bring up more noise than signal.
_FLOOR = 0.1
_MOST_COARSE_GAIN = 4.0
_GAINS_PER_CYCLE = 4096


@dataclass(frozen=True)
class Ctf:
    """One defocus for a whole tomogram. Positive `defocus_um` is underfocus."""

    defocus_um: float
    voxel_size: float
    voltage_kv: float = 300.0
    cs_mm: float = 2.7
    amplitude_contrast: float = 0.07
    phase_flipped: bool = False

    @property
    def unusual_optics(self) -> dict[str, float | bool]:
        """The settings that are not the defaults."""
        usual = asdict(Ctf(self.defocus_um, self.voxel_size))
        return {name: value for name, value in asdict(self).items() if value != usual[name]}

    @property
    def wavelength(self) -> float:
        volts = 1e3 * self.voltage_kv
        return 12.264259 / math.sqrt(volts * (1 + 0.978476e-6 * volts))

    def at(self, frequency: Tensor) -> Tensor:
        """What the data was multiplied by, at radii in cycles a voxel. Positive at the origin."""
        squared = (frequency / self.voxel_size) ** 2
        aberration = 0.5e7 * self.cs_mm * self.wavelength**2 * squared
        phase = math.pi * self.wavelength * squared * (1e4 * self.defocus_um - aberration)
        transfer = torch.sin(phase + math.asin(self.amplitude_contrast))
        return transfer.abs() if self.phase_flipped else transfer

    def inverse(self, frequency: Tensor) -> Tensor:
        """A gain that sets the phases right and evens out the amplitudes, except near zeros."""
        gains = _inverse_by_radius(self).to(frequency.device)
        return gains[(frequency * _GAINS_PER_CYCLE).round().long()]

    @property
    def reach(self) -> int:
        """How many voxels `inverse` spreads a point over, on each side."""
        delocalization = self.wavelength * 1e4 * self.defocus_um * 0.5 / self.voxel_size**2
        return min(48, 16 + math.ceil(2 * delocalization))

    def kernel(self) -> Tensor:
        """`inverse` as a centred cube that ends at `reach`, so that slabs filter like the whole."""
        size, edge = 4 * self.reach, 2 * self.reach + 1
        spread = torch.fft.irfftn(self.inverse(radii((size,) * 3)), s=(size,) * 3)
        return spread.roll((self.reach,) * 3, (0, 1, 2))[:edge, :edge, :edge].clone()


@dataclass(frozen=True)
class Remainder:
    """What `Ctf.inverse` has left in a volume whose voxels were then made `factor` times larger."""

    ctf: Ctf
    factor: float = 1.0

    def at(self, frequency: Tensor) -> Tensor:
        """Near 1, with dips and ripples at the origin and at the zeros of the CTF."""
        own = (frequency / self.factor).clamp(max=1)
        return self.ctf.at(own) * self.ctf.inverse(own)

    def coarse_gain(self, frequency: Tensor) -> Tensor:
        """Undoes it below the first peak of the CTF, for a volume that is free of noise."""
        ctf = self.ctf
        first_peak = ctf.voxel_size / math.sqrt(2e4 * ctf.wavelength * ctf.defocus_um)
        gain = 1 / self.at(frequency).clamp(1 / _MOST_COARSE_GAIN, 1)
        return gain.where(frequency / self.factor < min(first_peak, 0.5), 1)


@cache
def _inverse_by_radius(ctf: Ctf) -> Tensor:
    """From 0 to 1 cycle a voxel: a regularized inverse, smoothed until it ends at `reach`."""
    transfer = ctf.at(torch.linspace(0, 1, _GAINS_PER_CYCLE + 1))
    peak = transfer[: _GAINS_PER_CYCLE // 2].abs().max()  # far below 1 for coarse voxels
    profile = torch.fft.irfft(transfer * (1 + _FLOOR**2) / (transfer**2 + (_FLOOR * peak) ** 2))
    distance = (torch.fft.fftfreq(len(profile)) * _GAINS_PER_CYCLE).abs() / ctf.reach
    return torch.fft.rfft(profile * torch.sin(math.pi * (1 - distance).clamp(0, 0.5)) ** 2).real
