"""How options are described, in `--help` and in docs/options.md."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from ddw.settings.groups import Settings, flag

COMMON = "Common options"  # those that no group names
LISTS_OF_NAMES = ("--fit-only", "--only", "--leave-out")
_GROUPS = {
    "Which tomograms and voxels": "fit_on fit_only only leave_out mask mask_files region "
    "resample_angstrom shard",
    "Facts that ddw measures or reads by itself": "mw_angle tilt_files beam_axis tilt_axis "
    "voxel_size_angstrom",
    "Correcting the CTF": "defocus_um ctf_files voltage_kv cs_mm amplitude_contrast phase_flipped "
    "correct_ctf_again",
    "Subtomograms": "subtomo_size subtomo_overlap subtomo_extraction_strides max_subtomos "
    "val_fraction val_split min_nonzero_mask_fraction_in_subtomo standardize_full_tomos "
    "extract_larger_subtomos_for_rotating pad_before_subtomo_extraction",
    "The fit": "num_epochs seed refit recipe prior width unet_params_dict adam_params_dict "
    "resume_from_checkpoint update_subtomo_missing_wedges_every_n_epochs",
    "Logs and checkpoints": "logger check_val_every_n_epochs save_model_every_n_epochs "
    "save_n_models_with_lowest_fitting_loss save_n_models_with_lowest_val_loss",
    "The results": "output_dtype output_format fill_wedge strength invert_contrast separate_halves "
    "recompute_normalization return_tomos report",
    "Checks": "allow_uncorrelated check_result",
    "Watching a folder": "watch settle_time idle_time",
    "Computing and folders": "num_processes batch_size precision num_workers distributed_backend "
    "cuda_graphs stall_timeout scratch_dir subtomo_dir logdir verbose",
}
_GROUP_OF = {name: title for title, names in _GROUPS.items() for name in names.split()}


def grouped(options: dict[str, FieldInfo]) -> dict[str, dict[str, FieldInfo]]:
    """By title, the common ones first. A required option is always common."""
    groups: dict[str, dict[str, FieldInfo]] = {title: {} for title in (COMMON, *_GROUPS)}
    for name, field in options.items():
        groups[COMMON if field.is_required() else _GROUP_OF.get(name, COMMON)][name] = field
    return {title: group for title, group in groups.items() if group}


def usage(name: str, field: FieldInfo, kind: type[Settings]) -> str:
    """Such as `EVEN`, `--seed N`, `--watch`, or `--mask/--no-mask` if it is not off by default."""
    if name in kind.arguments:
        return name.upper()
    if not is_switch(field):
        return f"{flag(name)} {value_name(name, field)}"
    return flag(name) if field.default is False else f"{flag(name)}/{flag('no_' + name)}"


def meaning(field: FieldInfo) -> str:
    """The help, and then the default unless that is nothing."""
    default = field.default
    if field.is_required():
        return f"{field.description} Required."
    if default is None or default is False or default == []:
        return str(field.description)
    values = default if isinstance(default, list) else ["on" if default is True else default]
    shown = ",".join(f"{one:g}" if isinstance(one, float) else str(one) for one in values)
    return f"{field.description} Default: {shown}."


def _parts(annotation: Any) -> Iterator[Any]:
    yield annotation
    if get_origin(annotation) is not Literal:
        inner = get_args(annotation)
        for part in inner[:1] if get_origin(annotation) is Annotated else inner:
            yield from _parts(part)


def is_list(field: FieldInfo) -> bool:
    return any(get_origin(part) is list for part in _parts(field.annotation))


def is_switch(field: FieldInfo) -> bool:
    return bool in _parts(field.annotation)


def value_name(name: str, field: FieldInfo) -> str:
    parts = list(_parts(field.annotation))
    if choices := next((get_args(part) for part in parts if get_origin(part) is Literal), None):
        return "|".join(choices)
    if name.endswith(("limit", "timeout", "time")):
        return "TIME"
    if flag(name) in LISTS_OF_NAMES:
        return "NAME,..."
    word = (
        "N" if int in parts else "NUMBER" if float in parts else "PATH" if str in parts else "DICT"
    )
    special = {"shard": "I/N", "region": "RANGES", "tomo_type": "NAME"}
    return special.get(name, word + "..." * is_list(field))
