"""The config that makes the three commands repeat a run."""

from collections.abc import Sequence
from pathlib import Path

from ddw.formats.optics import MICROSCOPE
from ddw.layout import Project
from ddw.project.config_file import write_config_file
from ddw.project.run_record import Options, RunRecord
from ddw.settings.config import config_text
from ddw.settings.groups import Computing, Wedges
from ddw.settings.stages import Output
from ddw.settings.workflows import RunSettings
from ddw.storage.remote import absolute
from ddw.tomograms.tomogram import Tomogram

_LISTED = ("tomo0_files", "tomo1_files", "tilt_files", "ctf_files")


def write_config(
    settings: RunSettings, project: Project, tomograms: Sequence[Tomogram], record: RunRecord | None
) -> Path:
    def given(*names: str) -> Options:
        return settings.model_dump(include=set(names) - {"verbose"}, exclude_defaults=True)

    shared = given(*Computing.model_fields, "scratch_dir", "logdir")
    sections = {"shared": {"project_dir": str(project.root)} | shared}
    if record:
        masks = {"mask_files": [absolute(name, project.masks) for name in record.masks]}
        sections["prepare_data"] = record.halves | record.cutting | (masks if record.masks else {})
        sections["fit_model"] = {"resume": True} | record.fitting
    refining = given(*Output.model_fields.keys() - {"project_dir", "scratch_dir"})
    if settings.model:
        refining |= given("subtomo_size") | {"model_checkpoint_file": settings.model}
    sections["refine_tomogram"] = halves_options(tomograms) | {"resume": True} | refining
    return write_config_file(project, config_text(sections))


def halves_options(tomograms: Sequence[Tomogram]) -> Options:
    """Their own options as lists. A list cannot have gaps, so then the values are spelled out."""
    each = [one.options.model_dump(exclude_defaults=True) for one in tomograms if one.options]
    options = {name: value for name, value in each[0].items() if name not in (*_LISTED, "verbose")}
    counts = {name: sum(name in one for one in each) for name in _LISTED}
    for name in (name for name in _LISTED if counts[name] == len(each)):
        options[name] = [value for one in each for value in one[name]]
    if 0 < counts["ctf_files"] < len(each):  # and then all have the same optics
        options |= {name: getattr(tomograms[0].ctf, name) for name in MICROSCOPE}
    sizes = {one.voxel_size for one in tomograms}
    if len(sizes) == 1 and any(
        one.sources.get("voxel_size") == "the STAR file" for one in tomograms
    ):
        options["voxel_size_angstrom"] = tomograms[0].voxel_size
    limits = [list(one.wedge.limits) for one in tomograms if one.wedge]
    unstated = not options.keys() & Wedges.model_fields.keys()
    if unstated and any(one.stated_wedge for one in tomograms) and len(limits) == len(each):
        options["tilt_range"] = limits
    return options
