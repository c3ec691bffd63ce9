"""`ddw run`: the stages in turn, on one team of ranks. Each stage skips what it has done before."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ddw.console import note, table, warn
from ddw.errors import InputError
from ddw.fitting.stage import fit_model
from ddw.formats.mrc import Moments
from ddw.inference.results import forget_results
from ddw.parallel.team import Team
from ddw.preparing.stage import NoCubesLeft, OtherCubes, prepare
from ddw.refining.stage import Outcome, raise_failures, refine_all
from ddw.reporting.stage import report
from ddw.settings.config import checked, config_text
from ddw.settings.groups import Halves, Settings, Wedges
from ddw.settings.stages import FitSettings, PrepareSettings, RefineSettings
from ddw.settings.workflows import ReportSettings, RunSettings
from ddw.storage.atomic import check_space, write_file
from ddw.storage.lease import leased
from ddw.storage.remote import Destination, fetched
from ddw.surveying.inventory import Entry, Inventory, take_inventory
from ddw.surveying.proposal import cube_options, disk_bytes, spread_evenly
from ddw.tomograms.output import check_precision
from ddw.tomograms.specimen import write_mask

RUN_FORMAT = 1
_RECORD = ".ddw/run.json"
_CONFIG = "config.yaml"

Sections = dict[str, dict[str, Any]]


def run(settings: RunSettings, team: Team) -> list[str]:
    """Returns where the restored tomograms are."""
    project = Path(settings.project_dir).absolute()
    inventory = take_inventory(settings, settings.staging_dir, team)
    with team.holding(lambda: leased(project / ".ddw" / "run", str(project))):
        earlier = team.lead(lambda: _read_record(project))
        fitted = [] if settings.model else _chosen(inventory, earlier, settings.fit_on, team)
        entries = inventory.entries
        if team.leads:
            _describe(entries, inventory.skipped)
        sections = _common_sections(settings, project, entries)
        if settings.model:
            checkpoint = settings.model
            team.lead(lambda: _write_config(project, sections))
        else:
            team.lead(lambda: _check_outputs(settings, entries, again=bool(earlier)))
            checkpoint = _prepare_and_fit(settings, project, fitted, sections, team, earlier)
        refining = _options(sections, "refine_tomogram", RefineSettings) | {
            "model_checkpoint_file": checkpoint
        }
        outcomes = refine_all(checked(RefineSettings, refining), team)
        outputs = [outcome.detail for outcome in outcomes if outcome.status != "failed"]
        team.lead(lambda: forget_results(project, {Path(output).name for output in outputs}))
        if settings.report and outputs:
            local = team.lead(lambda: str(fetched(checkpoint, settings.staging_dir)))
            options = settings.options_for(ReportSettings) | {"model_checkpoint_file": local}
            report(checked(ReportSettings, options), team)
    raise_failures(
        outcomes + [Outcome(name, "skipped", reason) for name, reason in inventory.skipped]
    )
    return outputs


def _check_outputs(settings: RunSettings, entries: Sequence[Entry], again: bool) -> None:
    """Refuse now what would otherwise fail after the fit."""
    folder = Destination.at(settings.output_folder, settings.staging_dir)
    voxels = 0 if again else sum(math.prod(entry.pair.shape) for entry in entries)
    folder.check_writable(voxels * np.dtype(settings.output_dtype).itemsize, "the results")
    for entry in entries:
        if entry.pair.moments:
            check_precision(settings.output_dtype, sum(entry.pair.moments, Moments()), entry.name)


def _prepare_and_fit(
    settings: RunSettings,
    project: Path,
    fitted: list[Entry],
    sections: Sections,
    team: Team,
    earlier: dict[str, Any] | None,
) -> str:
    # A project from a GPU keeps its cubes, and so its fit, when it is run again without one.
    device = "cuda" if earlier and earlier["device"] == "cuda" else team.device.type
    cubes, again = cube_options(fitted, device, settings.subtomo_size), bool(earlier)
    if not again:
        team.lead(
            lambda: check_space(project, disk_bytes(fitted, [], cubes), "the cubes and masks")
        )
    record = {
        "ddw_run_format": RUN_FORMAT,
        "device": device,
        "fit_on": settings.fit_on,
        "fitted": [entry.options.tomo0_files[0] for entry in fitted],
    }
    choices = ", ".join(f"{name} {value}" for name, value in cubes.items())
    note(f"Fitting on {', '.join(entry.name for entry in fitted)}, with {choices}.")

    preparing = sections["prepare_data"] = _halves_options(fitted) | cubes
    sections["fit_model"] = {"resume": True} | _only(
        settings, "time_limit", "num_epochs", "init_from", "width"
    )
    if not settings.init_from:
        sections["fit_model"]["recipe"] = "tuned"
    if settings.mask:
        masks = {entry.name: project / "masks" / f"{entry.name}.mrc" for entry in fitted}
        team.require_shared(project, "--project-dir")
        team.spread(fitted, lambda entry: write_mask(entry.pair, masks[entry.name]))
        preparing["mask_files"] = [str(path) for path in masks.values()]
    try:
        _prepare(sections, team, may_replace=again)
    except NoCubesLeft:
        if not preparing.pop("mask_files", None):
            raise
        note("The masks leave no cubes, so the whole volumes are used.")
        _prepare(sections, team, may_replace=again)
    team.lead(lambda: write_file(project / _RECORD, json.dumps(record).encode()))
    team.lead(lambda: _write_config(project, sections))
    return fit_model(checked(FitSettings, _options(sections, "fit_model", FitSettings)), team)


def _prepare(sections: Sections, team: Team, may_replace: bool) -> None:
    """Cubes are replaced only if they are stale, and an earlier run made them."""
    options = _options(sections, "prepare_data", PrepareSettings)
    try:
        prepare(checked(PrepareSettings, options), team)
    except OtherCubes:
        if not may_replace:
            raise InputError(
                f"{options['project_dir']} holds cubes that `ddw run` did not make. "
                "Choose another --project-dir."
            ) from None
        note("The inputs or settings have changed, so the cubes and the fit are made anew.")
        prepare(checked(PrepareSettings, options | {"overwrite": True}), team)


def _chosen(
    inventory: Inventory, earlier: dict[str, Any] | None, count: int, team: Team
) -> list[Entry]:
    """Those that an earlier run fitted on, if all are still there; so additions need no fit."""
    if earlier and earlier["fit_on"] == count:
        again = [e for e in inventory.entries if e.options.tomo0_files[0] in earlier["fitted"]]
        if len(again) == len(earlier["fitted"]) and all(entry.pair.wedge for entry in again):
            return again
    while chosen := spread_evenly(inventory.entries, count):
        if inventory.all_sound(chosen, team):
            return chosen
    raise InputError(
        f"The data of {inventory.entries[0].name} shows no single missing wedge: it may be "
        "dual-axis, or filled already. If it has one, give --tilt-range."
    )


def _read_record(project: Path) -> dict[str, Any] | None:
    try:
        record = dict(json.loads((project / _RECORD).read_bytes()))
    except (OSError, ValueError):
        return None
    if record["ddw_run_format"] > RUN_FORMAT:
        raise InputError(f"{project} was made by a newer ddw. Upgrade ddw.")
    return record


def _common_sections(settings: RunSettings, project: Path, entries: list[Entry]) -> Sections:
    everywhere = (
        "gpu",
        "num_processes",
        "precision",
        "num_workers",
        "distributed_backend",
        "stall_timeout",
    )
    shared = {"project_dir": str(project)} | _only(
        settings, *everywhere, "seed", "scratch_dir", "logdir"
    )
    refining = (
        _halves_options(entries) | {"resume": True} | _only(settings, "output_dir", "output_dtype")
    )
    if settings.model:
        refining |= {"model_checkpoint_file": settings.model} | _only(settings, "subtomo_size")
    return {"shared": shared, "prepare_data": {}, "fit_model": {}, "refine_tomogram": refining}


def _halves_options(entries: Sequence[Entry]) -> dict[str, Any]:
    """The tomograms' own options as lists, with each wedge spelled out."""
    options = entries[0].options.model_dump(
        include=set(Halves.model_fields) - set(Wedges.model_fields), exclude_defaults=True
    )
    for name in options.keys() & {"tomo0_files", "tomo1_files", "ctf_files", "defocus_um"}:
        options[name] = [value for entry in entries for value in getattr(entry.options, name)]
    wedges = [entry.pair.wedge for entry in entries if entry.pair.wedge]
    if len(wedges) == len(entries):
        options["tilt_range"] = [list(wedge.limits) for wedge in wedges]
    return options


def _only(settings: RunSettings, *names: str) -> dict[str, Any]:
    return settings.model_dump(include=set(names), exclude_defaults=True)


def _options(sections: Sections, section: str, kind: type[Settings]) -> dict[str, Any]:
    return {k: v for k, v in sections["shared"].items() if k in kind.model_fields} | sections[
        section
    ]


def _write_config(project: Path, sections: Sections) -> None:
    """A config of the user's own, or an earlier one that differs, is kept as config.yaml~."""
    path = project / _CONFIG
    content = config_text({name: options for name, options in sections.items() if options}).encode()
    if not (path.exists() and path.read_bytes() == content):
        write_file(path, content, keep_old=True)
    note(f"The settings are in {path}.")


def _describe(entries: Sequence[Entry], skipped: Sequence[tuple[str, str]]) -> None:
    rows = [("tomogram", "shape", "axes", "tilts", "CTF")]
    for entry in entries:
        pair, source = entry.pair, "stated" if entry.pair.stated_wedge else "measured"
        tilts = f"{pair.wedge} ({source})" if pair.wedge else "unknown"
        ctf = f"{pair.ctf.defocus_um:.2f} µm" if pair.ctf else "not corrected"
        shape = " × ".join(map(str, pair.volumes[0].file.shape))
        rows.append((entry.name, shape, str(pair.volumes[0].axes), tilts, ctf))
    note(table(rows))
    for name, reason in skipped:
        warn(f"Skipping {name}: {reason}")
    if entries[0].pair.single:
        warn(
            "Without halves, the noise is only estimated: less of it may be removed, what is left "
            "can look like structure, and the report cannot measure the result."
        )
