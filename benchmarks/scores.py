"""Scores of a volume against a phantom's truth. None depends on its offset or scale."""

import numpy as np

SHELLS = 16


class _Comparison:
    def __init__(self, truth: np.ndarray, volume: np.ndarray) -> None:
        self.truth, self.volume = (np.fft.fftn(v - v.mean(dtype=float)) for v in (truth, volume))
        kz, ky, kx = np.meshgrid(*(np.fft.fftfreq(n) for n in truth.shape), indexing="ij")
        self.radius = np.sqrt(kz**2 + ky**2 + kx**2)
        self.tilt = (np.degrees(np.arctan2(kz, kx)) + 90) % 180 - 90

    def scores(
        self, tilt_min: float, tilt_max: float, gain: np.ndarray | float
    ) -> dict[str, float]:
        volume = self.volume * gain
        terms = np.stack(
            [(self.truth * volume.conj()).real, abs(self.truth) ** 2, abs(volume) ** 2]
        )

        def correlation(where: np.ndarray) -> float:
            cross, first, second = terms[:, where].sum(axis=1)
            return float(cross / (np.sqrt(first * second) + 1e-30))

        measured = (tilt_min <= self.tilt) & (self.tilt <= tilt_max)
        shell = (2 * SHELLS * self.radius).astype(int)
        return {
            "cc": correlation(shell >= 0),
            "cc_measured": correlation(measured),
            "cc_wedge": correlation(~measured),
            "fsc": float(np.mean([correlation(shell == index) for index in range(SHELLS)])),
        }


def scores(
    truth: np.ndarray, volume: np.ndarray, tilt_min: float, tilt_max: float
) -> dict[str, float]:
    """The correlation: overall, where measured, in the wedge, and its mean over shells."""
    return _Comparison(truth, volume).scores(tilt_min, tilt_max, 1.0)


def best_blur(
    truth: np.ndarray, volume: np.ndarray, tilt_min: float, tilt_max: float
) -> dict[str, float]:
    """The scores of the Gaussian blur with the highest `cc`."""
    pair = _Comparison(truth, volume)
    gains = (np.exp(-2 * (np.pi * sigma * pair.radius) ** 2) for sigma in np.arange(0, 2.6, 0.2))
    return max((pair.scores(tilt_min, tilt_max, gain) for gain in gains), key=lambda s: s["cc"])
