"""Scores of a volume against a truth. None depends on its offset or scale."""

import numpy as np
from numpy import fft

SHELLS = 16  # up to Nyquist


class Comparison:
    """The spectra of a reference and a volume. Frequencies are in cycles a voxel."""

    def __init__(self, reference: np.ndarray, volume: np.ndarray) -> None:
        first, self.spectrum = (fft.fftn(standardized(v)) for v in (reference, volume))
        self.cross = (first * self.spectrum.conj()).real
        self.reference_power, self.power = abs(first) ** 2, abs(self.spectrum) ** 2
        kz, self.ky, kx = np.ix_(*(fft.fftfreq(n) for n in volume.shape))
        self.radius = np.sqrt(kz**2 + self.ky**2 + kx**2)
        self.shell = (2 * SHELLS * self.radius).astype(int)
        self.tilt = (np.degrees(np.arctan2(kz, kx)) + 90) % 180 - 90

    def sums(self, groups: np.ndarray, count: int) -> np.ndarray:
        """The cross power, the reference's power and the volume's, in groups 0 to count − 1."""
        flat = np.broadcast_to(groups, self.shell.shape).ravel()
        terms = (self.cross, self.reference_power, self.power)
        return np.array([np.bincount(flat, term.ravel(), count)[:count] for term in terms])

    def correlations(self, groups: np.ndarray, count: int) -> np.ndarray:
        return _correlation(self.sums(groups, count))

    def filtered(self, gain: np.ndarray) -> np.ndarray:
        return fft.ifftn(self.spectrum * gain.astype(np.float32)).real


def standardized(volume: np.ndarray) -> np.ndarray:
    centred = volume - volume.mean(dtype=float)
    return (centred / (centred.std() or 1)).astype(np.float32)


def _correlation(sums: np.ndarray) -> np.ndarray:
    return sums[0] / (np.sqrt(sums[1] * sums[2]) + 1e-30)


def scores(
    truth: np.ndarray, volume: np.ndarray, tilt_min: float, tilt_max: float
) -> dict[str, float]:
    """The correlation: overall, where measured, in the wedge, and its mean over shells."""
    pair = Comparison(truth, volume)
    sums = pair.sums((pair.tilt < tilt_min) | (pair.tilt > tilt_max), 2)
    measured, wedge = _correlation(sums)
    return {
        "cc": float(_correlation(sums.sum(axis=1))),
        "cc_measured": float(measured),
        "cc_wedge": float(wedge),
        "fsc": float(pair.correlations(pair.shell, SHELLS).mean()),
    }


def resolution(truth: np.ndarray, volume: np.ndarray, voxel_size: float) -> float:
    """Where the shell correlation first falls below 0.5, in Å."""
    pair = Comparison(truth, volume)
    curve = np.r_[1, pair.correlations(pair.shell, SHELLS)[1:], 0]
    first = np.flatnonzero(curve < 0.5)[0]
    crossing = np.interp(0.5, curve[[first, first - 1]], [first + 0.5, first - 0.5])
    return float(2 * SHELLS * voxel_size / crossing)


def cap_contrast(
    truth: np.ndarray, volume: np.ndarray, caps: np.ndarray, sides: np.ndarray
) -> float:
    """The contrast of membranes that face the beam, over that of membranes along the beam."""
    facing, along = (np.cov(truth[where], volume[where])[0] for where in (caps, sides))
    return float(facing[1] / facing[0] / (along[1] / along[0]))


def best_blurred(truth: np.ndarray, volume: np.ndarray) -> np.ndarray:
    """The volume under the Gaussian blur with the highest `cc`."""
    pair, steps = Comparison(truth, volume), 1000
    sums = pair.sums(np.rint(pair.radius * steps).astype(int), steps)

    def gain(sigma: float, radius: np.ndarray) -> np.ndarray:
        return np.exp(-2 * (np.pi * sigma * radius) ** 2)

    def cc(sigma: float) -> float:
        weights = gain(sigma, np.arange(steps) / steps) ** np.array([[1], [0], [2]])
        return float(_correlation((sums * weights).sum(axis=1)))

    return pair.filtered(gain(max(np.arange(0, 6, 0.1), key=cc), pair.radius))


def best_blur(
    truth: np.ndarray, volume: np.ndarray, tilt_min: float, tilt_max: float
) -> dict[str, float]:
    """The scores of the Gaussian blur with the highest `cc`."""
    return scores(truth, best_blurred(truth, volume), tilt_min, tilt_max)


def wiener_filtered(
    truth: np.ndarray, volume: np.ndarray, tilt_min: float, tilt_max: float
) -> np.ndarray:
    """The volume under the gains that bring it nearest to the truth.

    There is one gain for each thin shell and each of four angles to the tilt axis, inside the wedge
    and outside. They are read from the truth, so no user could have this filter.
    """
    pair = Comparison(truth, volume)
    angle = np.digitize(abs(pair.ky) / pair.radius.clip(1e-9), (0.5, 0.75, 0.9))
    in_wedge = (pair.tilt < tilt_min) | (pair.tilt > tilt_max)
    groups = ((pair.radius * 6 * SHELLS).astype(int) * 4 + angle) * 2 + in_wedge
    cross, _, power = pair.sums(groups, groups.max() + 1)
    return pair.filtered((cross.clip(0) / (power + 1e-30))[groups])
