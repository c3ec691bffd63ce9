"""The facts that ddw uses of a tomogram, in words, each with where it came from."""

from collections.abc import Mapping

from ddw.physics.ctf import Ctf
from ddw.physics.wedge import Wedge
from ddw.returns import UsedFact
from ddw.tomograms.tomogram import ASSUMED_VOXEL_SIZE


def used_facts(
    voxel_size: float, wedge: Wedge | None, ctf: Ctf | None, sources: Mapping[str, str]
) -> list[UsedFact]:
    """`sources` is as in `Tomogram`. Results of earlier releases have none."""
    values = {"voxel_size": ("voxel size", f"{voxel_size or ASSUMED_VOXEL_SIZE:.4g} Å")}
    if wedge:
        values["tilts"] = "tilts", str(wedge)
    if ctf:
        values |= {
            "defocus_um": ("defocus", f"{ctf.defocus_um:.2f} µm"),
            "voltage_kv": ("voltage", f"{ctf.voltage_kv:g} kV"),
            "cs_mm": ("spherical aberration", f"{ctf.cs_mm:g} mm"),
            "amplitude_contrast": ("amplitude contrast", f"{ctf.amplitude_contrast:g}"),
            "phase_flipped": ("phase-flipped", "yes" if ctf.phase_flipped else "no"),
        }

    def source(key: str) -> str:
        if key in sources:
            return f"from {sources[key]}"
        return "assumed" if sources and key != "tilts" else "source not recorded"

    return [
        {"name": name, "value": value, "source": source(key)}
        for key, (name, value) in values.items()
    ]
