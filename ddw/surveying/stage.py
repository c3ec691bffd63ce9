"""inspect: say what the files hold."""

import json
from pathlib import Path

import torch

from ddw.distributed.memory import peak_host_bytes
from ddw.distributed.world import World
from ddw.events import answer, note
from ddw.formatting import size_text, table
from ddw.layout import Project
from ddw.project.table import Row, ranked, update_table
from ddw.recipes.registry import recipe_named
from ddw.returns import InspectedTomogram, Inspection
from ddw.settings.workflows import InspectSettings
from ddw.storage.remote import absolute
from ddw.surveying.choice import good_and_varied
from ddw.surveying.inventory import take_inventory
from ddw.surveying.proposal import disk_bytes, subtomo_options
from ddw.tomograms.acquisition import warn_of_mixed_voxel_sizes
from ddw.tomograms.facts import used_facts
from ddw.tomograms.tomogram import Tomogram
from ddw.volumes.volume import AXIS_NAMES

_CANNOT_TELL = "the data cannot tell (already filled, or too small)"
# A network finds detail well beyond where the halves' plain agreement ends.
_HIDDEN_DETAIL = 2.0
_COARSEST_BINNED = 15.0  # Å; the leaflets of a membrane merge at larger voxels


def inspect(settings: InspectSettings) -> Inspection:
    inventory = take_inventory(settings, Project(Path()).staging, World())
    if not settings.quick:
        inventory.measure(inventory.tomograms, World())
    tomograms, device = inventory.tomograms, "cuda" if torch.cuda.is_available() else "cpu"
    warn_of_mixed_voxel_sizes([one.voxel_size for one in tomograms])
    fitted, recipe = good_and_varied(tomograms, settings.fit_on, list), recipe_named(None)
    cutting = subtomo_options(fitted or tomograms, recipe, device, settings.subtomo_size)
    rows = ranked(inventory.rows())
    described = [_findings(one) for one in tomograms]
    chosen = {"device": device, "recipe": recipe.name, "fit_on": [one.short_name for one in fitted]}
    result: Inspection = {
        **described[0],
        "tomograms": described,
        "skipped": [{"name": name, "reason": reason} for name, reason in inventory.skipped],
        "table": [row.model_dump() for row in rows],
        "settings": chosen | cutting,
        "disk_bytes": disk_bytes(fitted or tomograms, tomograms, cutting),
        "memory_bytes": max(peak_host_bytes(one.shape, device) for one in tomograms),
    }
    if settings.as_json:
        answer(json.dumps(result, indent=2))
    elif settings.verbose:
        answer(_text(result, rows))
    inventory.advise()
    if settings.project_dir:
        unrestored = {absolute(settings.even): inventory.rows()}
        update_table(Project(Path(settings.project_dir)), unrestored=unrestored)
        note(f"The table is written to {settings.project_dir}.")
    return result


def _findings(tomogram: Tomogram) -> InspectedTomogram:
    judgement, binning = _judged(tomogram)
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
        "signal_down_to_angstrom": tomogram.shared_resolution,
        "suggested_binning": binning,
        "judgement": judgement,
        "facts": used_facts(tomogram.voxel_size, tomogram.wedge, tomogram.ctf, tomogram.sources),
    }


def _judged(tomogram: Tomogram) -> tuple[str, int | None]:
    """Whether it has signal and how fine, and the binning that would keep it."""
    if tomogram.single:
        return "Without halves, signal cannot be told from noise.", None
    if fault := tomogram.findings.fault:
        return f"The halves {fault}.", None
    if (resolution := tomogram.shared_resolution) is None:
        return "The halves share only a trace of signal. Expect a result with little in it.", None
    size = tomogram.angstrom_per_voxel
    binning = max(int(min(resolution / 2 / _HIDDEN_DETAIL, _COARSEST_BINNED) / size), 1)
    text = f"The halves share signal down to about {resolution:.0f} Å"
    text += "" if tomogram.voxel_size else f", if the voxels are {size:g} Å"
    advice = f"Binning by {binning} would lose little of it, and make a fit much faster."
    return f"{text}. {advice if binning > 1 else 'Binning would not help.'}", binning


def _text(result: Inspection, ranking: list[Row]) -> str:
    blocks = [f"{found['name']}\n{table(_rows(found))}" for found in result["tomograms"]]
    titles = "tomogram", "status", "SNR", "thickness", "slope", "shared signal", "tilts", "beads"
    blocks.append(table([titles, *map(_cells, ranking)]))
    if notes := [f"{row.name}: {row.note}" for row in ranking if row.note]:
        blocks.append("\n".join(notes))
    rows = [
        (f"  {name}", ", ".join(map(str, v)) if isinstance(v, list) else str(v))
        for name, v in result["settings"].items()
    ]
    rows.append(("  disk", f"at most {size_text(result['disk_bytes'])}"))
    rows.append(("  memory", f"at most {size_text(result['memory_bytes'])} for each process"))
    return "\n\n".join([*blocks, f"A run would use\n{table(rows)}"])


def _cells(row: Row) -> list[str]:
    tilts = None if row.tilt_min is None else f"{row.tilt_min:+g}° to {row.tilt_max:+g}°"
    cells = (
        *((value, "{}") for value in (row.name, row.status)),
        (row.snr, "{:.2f}"),
        (row.thickness_nm, "{} nm"),
        (row.slope_degrees, "{}°"),
        (row.shared_resolution_angstrom, "{:.0f} Å"),
        *((value, "{}") for value in (tilts, row.beads)),
    )
    return ["-" if value is None else form.format(value) for value, form in cells]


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
