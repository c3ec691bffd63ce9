"""inspect: say what the files hold, without reading them whole."""

import json
from pathlib import Path
from typing import Any

import torch

from ddw.console import printable, size_text, table
from ddw.inference.memory import peak_host_bytes
from ddw.parallel.team import Team
from ddw.settings.workflows import InspectSettings
from ddw.surveying.inventory import Entry, take_inventory
from ddw.surveying.proposal import cube_options, disk_bytes, spread_evenly
from ddw.tomograms.acquisition import warn_of_mixed_voxel_sizes
from ddw.tomograms.volume import AXIS_NAMES

_CANNOT_TELL = "the data cannot tell (dual-axis, already filled, or too small)"


def inspect(settings: InspectSettings) -> dict[str, Any]:
    """The first tomogram's findings are at the top level, and every one's under `tomograms`."""
    lenient = settings.model_copy(update={"allow_uncorrelated": True})
    inventory = take_inventory(lenient, Path(".ddw-staging"), Team())
    entries, device = inventory.entries, "cuda" if torch.cuda.is_available() else "cpu"
    warn_of_mixed_voxel_sizes([entry.pair.voxel_size for entry in entries])
    fitted = spread_evenly(entries, settings.fit_on)
    cubes = cube_options(fitted or entries, device, settings.subtomo_size)
    tomograms = [_findings(entry) for entry in entries]
    result = tomograms[0] | {
        "tomograms": tomograms,
        "skipped": [{"name": name, "reason": reason} for name, reason in inventory.skipped],
        "settings": {"device": device, "recipe": "tuned", "fit_on": [e.name for e in fitted]}
        | cubes,
        "disk_bytes": disk_bytes(fitted or entries, entries, cubes),
        "memory_bytes": max(peak_host_bytes(entry.pair.shape, device) for entry in entries),
    }
    if settings.as_json:
        print(json.dumps(result, indent=2))
    elif settings.verbose:
        print(printable(_text(result)))
    return result


def _findings(entry: Entry) -> dict[str, Any]:
    """What the data shows; None where it cannot tell."""
    pair, findings = entry.pair, entry.pair.findings
    coverage = findings.coverage
    return {
        "name": entry.name,
        "files": entry.options.tomo0_files + entry.options.tomo1_files,
        "shape": list(pair.volumes[0].file.shape),
        "voxel_size": round(pair.voxel_size or pair.volumes[0].file.voxel_size, 4) or None,
        "beam_axis": coverage and AXIS_NAMES[coverage.beam_axis],
        "tilt_axis": coverage and AXIS_NAMES[coverage.tilt_axis],
        "tilt_min": coverage and coverage.wedge.tilt_min,
        "tilt_max": coverage and coverage.wedge.tilt_max,
        "stated_tilts": pair.stated_wedge and list(pair.stated_wedge.limits),
        "correlation": findings.correlation and round(findings.correlation, 4),
        "halves_share_signal": None if pair.single else findings.shares_signal,
    }


def _text(result: dict[str, Any]) -> str:
    blocks = [f"{found['name']}\n{table(_rows(found))}" for found in result["tomograms"]]
    blocks += [f"Skipped {entry['name']}: {entry['reason']}" for entry in result["skipped"]]
    rows = [
        (f"  {name}", ", ".join(map(str, v)) if isinstance(v, list) else str(v))
        for name, v in result["settings"].items()
    ]
    rows.append(("  disk", f"at most {size_text(result['disk_bytes'])}"))
    rows.append(("  memory", f"at most {size_text(result['memory_bytes'])} for each process"))
    return "\n\n".join([*blocks, f"A run would use\n{table(rows)}"])


def _rows(found: dict[str, Any]) -> list[tuple[str, str]]:
    known, size = found["beam_axis"] is not None, found["voxel_size"]
    rows = [
        ("shape (z, y, x)", " × ".join(map(str, found["shape"]))),
        ("voxel size", f"{size:g} Å" if size else "not in the header"),
        (
            "axes",
            "beam along {beam_axis}, tilt axis {tilt_axis}".format(**found)
            if known
            else _CANNOT_TELL,
        ),
        (
            "tilts",
            "{tilt_min:+.1f}° to {tilt_max:+.1f}°".format(**found)
            if known
            else "unknown; give --tilt-range",
        ),
    ]
    if found["stated_tilts"]:
        rows.append(("stated tilts", "{:+.1f}° to {:+.1f}°".format(*found["stated_tilts"])))
    if found["correlation"] is not None:
        doubt = (
            ""
            if found["halves_share_signal"]
            else " (no shared signal: are these halves of one tomogram?)"
        )
        rows.append(("halves' correlation", f"{found['correlation']:.3f}{doubt}"))
    return [(f"  {name}", value) for name, value in rows]
