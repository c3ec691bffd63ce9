"""What the matched recipe derives from a tomogram's spectra of signal and noise."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ddw.networks.filtered import FILTER_REACH
from ddw.physics.fourier import filtered, radii
from ddw.physics.signal import Signal, by_frequency
from ddw.recipes.constants import Constants
from ddw.recipes.recorruption import flipped_noise


@dataclass(frozen=True)
class Weighting:
    """Of one tomogram, at each frequency of the box."""

    emphasis: Tensor  # keeps the strongest shells from taking all the effort
    simulated_emphasis: Tensor
    snr_level: float
    signal: Signal
    _gains: dict[tuple[int, ...], Tensor | None] = field(default_factory=dict)

    @classmethod
    def of(
        cls, signal: Signal, shape: tuple[int, ...], constants: Constants, device: torch.device
    ) -> Self:
        total = by_frequency(signal.power + signal.noise, shape)
        snr = snr_level(signal, constants)
        floor = np.interp(snr, (0, 1), constants.emphasis_floors)
        emphasis = (total + floor * total.mean()) ** -0.5
        emphasis = emphasis / emphasis.mean()
        return cls(
            emphasis.to(device),
            (emphasis * (radii(shape) * shape[0] > constants.coarsest_simulated)).to(device),
            snr,
            signal,
        )

    @property
    def noisy(self) -> bool:
        """Only then does a fit need the corrections of recorruption.py, which take time."""
        return self.snr_level < 0.5

    def as_noise(self, difference: Tensor) -> Tensor:
        """Turns a cube of d into a sample of the noise of m."""
        shape = tuple(difference.shape)
        if shape not in self._gains:
            ratio = self.signal.true_noise(shape)
            self._gains[shape] = None if (ratio == 1).all() else ratio.sqrt().to(difference.device)
        if self.noisy and self.signal.streaks.any():
            difference = flipped_noise(difference, self.signal.wedge)
        gain = self._gains[shape]
        return difference if gain is None else filtered(difference, gain)


def snr_level(signal: Signal, constants: Constants) -> float:
    """From 0 at real dose to 1 for clean data."""
    return float(np.interp(signal.share, constants.signal_shares, (0, 1)))


def network_filters(signal: Signal) -> Tensor:
    """For `FilteredNet`: one that evens out the input, and the Wiener filter."""
    shape = (8 * FILTER_REACH,) * 3
    power, noise = (by_frequency(curve, shape) for curve in (signal.power, signal.noise))
    total = power + noise + 1e-3 * (power + noise).mean()
    before = ((power + 0.02 * noise) / total).sqrt() * total**-0.25
    gains = torch.stack([before, (power / (power + noise)) ** 4])
    spread = torch.fft.irfftn(gains, shape, (1, 2, 3)).roll((FILTER_REACH,) * 3, (1, 2, 3))
    edge = 2 * FILTER_REACH + 1
    kernels = spread[:, :edge, :edge, :edge].clone()
    fade = torch.hann_window(edge + 4, periodic=False)[2:-2].sqrt()
    kernels[0] *= fade[:, None, None] * fade[:, None] * fade
    kernels[0] /= (0.7 * total * torch.fft.rfftn(kernels[0], shape).abs().square()).mean().sqrt()
    return kernels
