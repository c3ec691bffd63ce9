"""What refining takes from the checkpoint, and what from the settings."""

from dataclasses import replace

from ddw.checkpoints.checkpoint import Checkpoint, read_checkpoint
from ddw.checkpoints.finding import checkpoint_at
from ddw.checkpoints.versions import newest_finished
from ddw.errors import SettingsError
from ddw.events import note
from ddw.inference.adapting import factor_for
from ddw.models.model import Model
from ddw.physics.scale import Scale
from ddw.settings.groups import flag
from ddw.settings.stages import Output, Refining
from ddw.storage.remote import Destination, absolute, fetched
from ddw.tomograms.acquisition import contradicts
from ddw.tomograms.tomogram import Tomogram


def load_checkpoint(settings: Refining) -> tuple[str, Checkpoint]:
    """With its location."""
    location = settings.model_checkpoint_file
    if location is None:
        location = newest_finished(Destination.at(settings.logs_folder, settings.staging_dir))
        note(f"Using the newest finished fit: {location}")
    location = checkpoint_at(location, settings.staging_dir)
    checkpoint = read_checkpoint(fetched(location, settings.staging_dir))
    return absolute(location), checkpoint.for_inference()


def check_choices(tomogram: Tomogram, settings: Output) -> None:
    if settings.separate_halves and tomogram.single:
        raise SettingsError(f"{tomogram.name} has no halves. Leave out --separate-halves.")
    if not (settings.fill_wedge or tomogram.wedge):
        raise SettingsError(
            f"--no-fill-wedge needs the tilts of {tomogram.name}, which its data does not show. "
            "Give --tilt-range."
        )


def matched_to_model(tomogram: Tomogram, model: Model) -> Tomogram:
    """With a wedge if the model needs one. Refuses what `adapt` cannot make right."""
    name, ctf, card = tomogram.name, tomogram.ctf, model.card
    factor_for(tomogram, model)
    takes_any_filter = model.whitens or (tomogram.wedge and model.fitted_signals())
    if card.ctf_corrected != bool(ctf) and not takes_any_filter:
        raise SettingsError(
            f"The model corrects the CTF, but {name} has no defocus. Give --defocus-um or "
            "--ctf-files, as for the fit."
            if card.ctf_corrected
            else "The model was fitted without the CTF. Leave out --defocus-um and --ctf-files, or "
            "fit again with them."
        )
    for optic, value in card.optics.items():
        if ctf and optic not in ctf.unusual_optics and optic not in tomogram.sources:
            given = flag(optic) + ("" if value is True else f" {value:g}")
            raise SettingsError(
                f"The model was fitted with {given}. Give that here too, or state what holds for "
                f"{name}."
            )
    if tomogram.stated_wedge or not model.needs_wedge:
        return tomogram
    measured, fitted = tomogram.measured_wedge, card.wedge
    wedge = fitted if fitted and not contradicts(fitted, measured) else measured
    if wedge is None:
        raise SettingsError(f"The missing wedge of {name} is not known. Give --mw-angle.")
    note(f"{name}: using the {'fit' if wedge is fitted else 'data'}'s tilts, {wedge}.")
    source = {"tilts": "the fit"} if wedge is fitted else {}
    return replace(tomogram, stated_wedge=wedge, sources={**tomogram.sources, **source})


def scales_for(tomogram: Tomogram, settings: Refining, model: Model) -> list[Scale]:
    """What brings each half to what the network expects."""
    own, fitted = model.scales(tomogram.statistics), model.scale
    if settings.recompute_normalization:
        return own
    if settings.standardize_full_tomos or model.card.standardized:
        return [
            Scale(mean + fitted.mean * unit, fitted.deviation * unit)
            for mean, unit in tomogram.statistics.plain_scales
        ]
    mean, deviation = Scale.pooled(own)
    if (
        not 0.4 < deviation / fitted.deviation < 2.5
        or abs(mean - fitted.mean) > 2 * fitted.deviation
    ):
        raise SettingsError(
            f"{tomogram.name} has mean {mean:.3g} and deviation {deviation:.3g}, but the "
            f"fitted data had {fitted.mean:.3g} and {fitted.deviation:.3g}. "
            "Give --recompute-normalization."
        )
    return [fitted] * 2
