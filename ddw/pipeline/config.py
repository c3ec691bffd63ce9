"""The config.yaml that makes the three commands repeat a run."""

from collections.abc import Sequence

from ddw.events import note
from ddw.formats.optics import MICROSCOPE
from ddw.layout import Project
from ddw.project.run_record import Options, RunRecord
from ddw.settings.config import config_text
from ddw.settings.groups import Computing, Halves, Wedges
from ddw.settings.stages import Output
from ddw.settings.workflows import RunSettings
from ddw.storage.atomic import write_file
from ddw.storage.remote import absolute
from ddw.surveying.inventory import Entry

_LISTED = {"tomo0_files", "tomo1_files", "ctf_files", "defocus_um"}


def shared_options(settings: RunSettings, project: Project) -> Options:
    names = {*Computing.model_fields, "scratch_dir", "logdir"} - {"verbose"}
    given = settings.model_dump(include=names, exclude_defaults=True)
    return {"project_dir": str(project.root)} | given


def refining_options(settings: RunSettings) -> Options:
    names = set(Output.model_fields) - {"project_dir", "scratch_dir", "verbose"}
    names |= {"subtomo_size"} if settings.model else set()
    model = {"model_checkpoint_file": settings.model} if settings.model else {}
    return {"resume": True} | settings.model_dump(include=names, exclude_defaults=True) | model


def halves_options(entries: Sequence[Entry]) -> Options:
    """The tomograms' own options as lists, with each wedge spelled out."""
    names = set(Halves.model_fields) - set(Wedges.model_fields)
    options = entries[0].options.model_dump(include=names, exclude_defaults=True)
    for name in options.keys() & _LISTED:
        options[name] = [value for entry in entries for value in getattr(entry.options, name)]
    if any(not entry.options.ctf_files for entry in entries):  # a list cannot have gaps
        options.pop("ctf_files", None)
        if any(entry.options.ctf_files for entry in entries):  # and then all have the same optics
            options |= {name: getattr(entries[0].tomogram.ctf, name) for name in MICROSCOPE}
    wedges = [entry.tomogram.wedge for entry in entries if entry.tomogram.wedge]
    if len(wedges) == len(entries):
        options["tilt_range"] = [list(wedge.limits) for wedge in wedges]
    return options


def write_config(
    settings: RunSettings,
    project: Project,
    entries: Sequence[Entry],
    record: RunRecord | None,
    keep_old: bool = True,
) -> None:
    """A config of the user's own, or an earlier one that differs, is kept as config.yaml~."""
    sections = {"shared": shared_options(settings, project)}
    if record:
        masks = {"mask_files": [absolute(name, project.masks) for name in record.masks]}
        sections["prepare_data"] = record.halves | record.cutting | (masks if record.masks else {})
        sections["fit_model"] = {"resume": True} | record.fitting
    sections["refine_tomogram"] = halves_options(entries) | refining_options(settings)
    path, content = project.config, config_text(sections).encode()
    if not (path.is_file() and path.read_bytes() == content):
        write_file(path, content, keep_old=keep_old)
    if keep_old:
        note(f"The settings are in {path}.")
