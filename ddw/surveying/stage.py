"""inspect: say what the files hold, without reading them whole."""

import json
from pathlib import Path

import torch

from ddw.distributed.memory import peak_host_bytes
from ddw.distributed.world import World
from ddw.events import answer
from ddw.formatting import size_text, table
from ddw.layout import Project
from ddw.recipes.registry import recipe_named
from ddw.returns import InspectedTomogram, Inspection
from ddw.settings.workflows import InspectSettings
from ddw.surveying.inventory import take_inventory
from ddw.surveying.judgement import Judgement
from ddw.surveying.proposal import disk_bytes, spread_evenly, subtomo_options
from ddw.tomograms.acquisition import warn_of_mixed_voxel_sizes
from ddw.tomograms.facts import used_facts
from ddw.tomograms.tomogram import Tomogram
from ddw.volumes.volume import AXIS_NAMES

_CANNOT_TELL = "the data cannot tell (already filled, or too small)"


def inspect(settings: InspectSettings) -> Inspection:
    inventory = take_inventory(settings, Project(Path()).staging, World())
    tomograms, device = inventory.tomograms, "cuda" if torch.cuda.is_available() else "cpu"
    warn_of_mixed_voxel_sizes([one.voxel_size for one in tomograms])
    fitted, recipe = spread_evenly(tomograms, settings.fit_on), recipe_named(None)
    cutting = subtomo_options(fitted or tomograms, recipe.defaults[device], settings.subtomo_size)
    described = [_findings(one) for one in tomograms]
    chosen = {"device": device, "recipe": recipe.name, "fit_on": [one.short_name for one in fitted]}
    result: Inspection = {
        **described[0],
        "tomograms": described,
        "skipped": [{"name": name, "reason": reason} for name, reason in inventory.skipped],
        "settings": chosen | cutting,
        "disk_bytes": disk_bytes(fitted or tomograms, tomograms, cutting),
        "memory_bytes": max(peak_host_bytes(one.shape, device) for one in tomograms),
    }
    if settings.as_json:
        answer(json.dumps(result, indent=2))
    elif settings.verbose:
        answer(_text(result))
    return result


def _findings(tomogram: Tomogram) -> InspectedTomogram:
    judgement = Judgement.of(tomogram)
    findings, source = tomogram.findings, tomogram.volumes[0].source
    coverage = findings.coverage
    return {
        "name": tomogram.short_name,
        "files": list(tomogram.files),
        "shape": list(source.shape),
        "voxel_size": round(tomogram.voxel_size or source.voxel_size, 4) or None,
        "beam_axis": AXIS_NAMES[coverage.beam_axis] if coverage else None,
        "tilt_axis": AXIS_NAMES[coverage.tilt_axis] if coverage else None,
        "tilt_min": coverage.wedge.tilt_min if coverage else None,
        "tilt_max": coverage.wedge.tilt_max if coverage else None,
        "stated_tilts": list(tomogram.stated_wedge.limits) if tomogram.stated_wedge else None,
        "correlation": findings.correlation and round(findings.correlation, 4),
        "halves_share_signal": None if tomogram.single else findings.shares_signal,
        "signal_down_to_angstrom": judgement.resolution,
        "suggested_binning": judgement.binning,
        "judgement": judgement.text,
        "facts": used_facts(tomogram.voxel_size, tomogram.wedge, tomogram.ctf, tomogram.sources),
    }


def _text(result: Inspection) -> str:
    blocks = [f"{found['name']}\n{table(_rows(found))}" for found in result["tomograms"]]
    blocks += [f"Skipped {one['name']}: {one['reason']}" for one in result["skipped"]]
    rows = [
        (f"  {name}", ", ".join(map(str, v)) if isinstance(v, list) else str(v))
        for name, v in result["settings"].items()
    ]
    rows.append(("  disk", f"at most {size_text(result['disk_bytes'])}"))
    rows.append(("  memory", f"at most {size_text(result['memory_bytes'])} for each process"))
    return "\n\n".join([*blocks, f"A run would use\n{table(rows)}"])


def _rows(found: InspectedTomogram) -> list[tuple[str, str]]:
    known, axes = found["beam_axis"] is not None, "beam along {beam_axis}, tilt axis {tilt_axis}"
    facts = {fact["name"]: f"{fact['value']} ({fact['source']})" for fact in found["facts"]}
    rows = [
        ("shape (z, y, x)", " × ".join(map(str, found["shape"]))),
        ("voxel size", facts.pop("voxel size")),
        ("axes", axes.format(**found) if known else _CANNOT_TELL),
        ("tilts", facts.pop("tilts", "unknown; give --tilt-range")),
    ]
    if known and found["stated_tilts"]:
        rows.append(("tilts in the data", "{tilt_min:+.1f}° to {tilt_max:+.1f}°".format(**found)))
    rows += facts.items() or [("CTF", "not corrected")]
    if found["correlation"] is not None:
        rows.append(("halves' correlation", f"{found['correlation']:.3f}"))
    rows.append(("signal", found["judgement"]))
    return [(f"  {name}", value) for name, value in rows]
