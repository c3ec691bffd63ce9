"""What refining takes from the checkpoint, and what from the settings."""

import math
from dataclasses import replace

from ddw.console import note, warn
from ddw.errors import SettingsError
from ddw.inference.checkpoint import Checkpoint, read_checkpoint
from ddw.inference.inputs import Scales, pooled
from ddw.inference.model import Model, ModelCard
from ddw.inference.versions import newest_finished
from ddw.settings.groups import flag
from ddw.settings.stages import RefineSettings
from ddw.storage.remote import Destination, absolute, fetched
from ddw.tomograms.acquisition import contradicts, differ_in_voxel_size
from ddw.tomograms.pair import Pair


def load_checkpoint(settings: RefineSettings) -> tuple[str, Checkpoint]:
    """With its location."""
    location = settings.model_checkpoint_file
    if location is None:
        location = newest_finished(Destination.at(settings.logs_folder, settings.staging_dir))
        note(f"Using the newest finished fit: {location}")
    checkpoint = read_checkpoint(fetched(location, settings.staging_dir))
    return absolute(location), replace(checkpoint, optimizers=[], fit=None)


def cube_and_overlap(settings: RefineSettings, model: Model) -> tuple[int, int]:
    """For the paper's network. The tuned one gives the same answer in any tiles."""
    if model.card.recipe != "paper":
        return 0, 0
    cube = settings.subtomo_size or model.card.subtomo_size
    if cube is None:
        raise SettingsError("This checkpoint does not hold its cubes' size. Give --subtomo-size.")
    if cube % model.unet.stride:
        raise SettingsError(
            f"--subtomo-size is {cube}, but must be a multiple of {model.unet.stride}."
        )
    overlap = math.ceil(cube / 3) if settings.subtomo_overlap is None else settings.subtomo_overlap
    if overlap >= cube:
        raise SettingsError(f"--subtomo-overlap is {overlap}, but must be less than {cube}.")
    if settings.subtomo_size is None:
        note(f"Using the fit's cubes of {cube}³.")
    return cube, overlap


def suited_to(pair: Pair, card: ModelCard, settings: RefineSettings) -> Pair:
    """The pair with a wedge if the recipe needs one. Refuses what the model would get wrong."""
    if card.ctf_corrected and pair.ctf is None:
        raise SettingsError(
            f"The model corrects the CTF, but {pair.name} has no defocus. Give --defocus-um or "
            "--ctf-files, as for prepare-data."
        )
    if pair.ctf and not card.ctf_corrected:
        raise SettingsError(
            "The model was fitted without the CTF. Leave out --defocus-um and --ctf-files, or "
            "give them to prepare-data and fit again."
        )
    for name, value in card.optics.items():
        if pair.ctf and name not in pair.ctf.unusual_optics and getattr(settings, name) is None:
            given = flag(name) + ("" if value is True else f" {value:g}")
            raise SettingsError(
                f"The model was fitted with {given}. Give that here too, or state what holds for "
                f"{pair.name}."
            )
    if differ_in_voxel_size([pair.voxel_size, card.voxel_size]):
        warn(
            f"{pair.name} has voxels of {pair.voxel_size:g} Å, "
            f"but the model was fitted at {card.voxel_size:g} Å."
        )
    if card.recipe != "paper" or pair.stated_wedge:
        return pair
    measured, fitted = pair.measured_wedge, card.wedge
    wedge = fitted if fitted and not contradicts(fitted, measured) else measured
    if wedge is None:
        raise SettingsError(f"The missing wedge of {pair.name} is not known. Give --mw-angle.")
    note(f"{pair.name}: using the {'fit' if wedge is fitted else 'data'}'s tilts, {wedge}.")
    return replace(pair, stated_wedge=wedge)


def scales_for(pair: Pair, settings: RefineSettings, model: Model) -> Scales:
    """The mean and deviation that bring each half to what the network expects."""
    own = pair.plain_scales if model.card.recipe == "paper" else pair.half_scales
    if settings.recompute_normalization:
        return own
    if settings.standardize_full_tomos or model.card.standardized:
        return [(mean + model.loc * unit, model.scale * unit) for mean, unit in pair.plain_scales]
    mean, deviation = pooled(own)
    if not 0.4 < deviation / model.scale < 2.5 or abs(mean - model.loc) > 2 * model.scale:
        raise SettingsError(
            f"{pair.name} has mean {mean:.3g} and deviation {deviation:.3g}, but the "
            f"fitted data had {model.loc:.3g} and {model.scale:.3g}. "
            "Give --recompute-normalization."
        )
    return [(model.loc, model.scale)] * 2
