"""What `inspect` makes of a tomogram: if it has signal, how fine, and if binning would help."""

from dataclasses import dataclass
from typing import Self

from ddw.tomograms.tomogram import Tomogram

# A network finds detail well beyond where the halves' plain agreement ends.
_HIDDEN_DETAIL = 2.0
_COARSEST_BINNED = 15.0  # Å; the leaflets of a membrane merge at larger voxels


@dataclass(frozen=True)
class Judgement:
    text: str
    binning: int | None = None

    @classmethod
    def of(cls, tomogram: Tomogram) -> Self:
        found, size = tomogram.findings, tomogram.angstrom_per_voxel
        if tomogram.single:
            return cls("Without halves, signal cannot be told from noise.")
        if found.fault:
            return cls(f"The halves {found.fault}.")
        if (resolution := tomogram.shared_resolution) is None:
            return cls(
                "The halves share only a trace of signal. Expect a result with little in it."
            )
        binning = max(int(min(resolution / 2 / _HIDDEN_DETAIL, _COARSEST_BINNED) / size), 1)
        text = f"The halves share signal down to about {resolution:.0f} Å"
        text += "" if tomogram.voxel_size else f", if the voxels are {size:g} Å"
        advice = (
            f"Binning by {binning} would lose little of it, and make a fit much faster."
            if binning > 1
            else "Binning would not help."
        )
        return cls(f"{text}. {advice}", binning)
