"""The tomograms that the user names: to leave out, to fit on, or by giving each a mask."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from ddw.distributed.world import World
from ddw.errors import InputError, SettingsError
from ddw.events import note, warn
from ddw.formats.names import is_named, stem_of
from ddw.formatting import some_of
from ddw.settings.workflows import RunSettings
from ddw.surveying.choice import good_and_varied
from ddw.surveying.inventory import Inventory
from ddw.tomograms.tomogram import Tomogram

_MASK_WORD = re.compile(r"^mask[_.-]|[_.-]mask(?=$|[_.-])", re.IGNORECASE)


def named(tomograms: Sequence[Tomogram], words: Sequence[str]) -> list[Tomogram]:
    return [one for one in tomograms if any(is_named(one.short_name, one.files, w) for w in words)]


def leave_out(inventory: Inventory, settings: RunSettings) -> None:
    """Take those of --leave-out from the inventory."""
    words = settings.leave_out
    if not settings.watch:
        _require_known("--leave-out", words, inventory, settings)
    if gone := [one.short_name for one in named(inventory.tomograms, words)]:
        note(f"Leaving out {', '.join(gone)}.")
    gone += [what for what, _ in inventory.skipped if _names_skipped(what, words)]
    inventory.remove(gone)
    inventory.left_out.extend(gone)
    if not (inventory.tomograms or settings.watch):
        raise SettingsError("--leave-out leaves no tomogram to restore. Name fewer.")


def own_masks(tomograms: Sequence[Tomogram], files: Sequence[str]) -> dict[str, str]:
    """By the tomogram's name. The mask of an only tomogram may have any name."""
    if len(tomograms) == len(files) == 1:
        return {tomograms[0].short_name: files[0]}
    masks: dict[str, str] = {}
    for file in files:
        stem = stem_of(Path(file).name)
        exact = [one for one in tomograms if one.short_name in (stem, _MASK_WORD.sub("", stem))]
        for one in exact or named(tomograms, [_MASK_WORD.sub("", stem)]):
            if masks.setdefault(one.short_name, file) != file:
                raise SettingsError(
                    f"{masks[one.short_name]} and {file} are both masks of {one.short_name}. Give "
                    "--mask-files only one of them."
                )
    return masks


def eligible(inventory: Inventory, settings: RunSettings) -> list[Tomogram]:
    """Those of --fit-only, or else those with a mask of the user's, or else all."""
    tomograms, masks = inventory.tomograms, own_masks(inventory.tomograms, settings.mask_files)
    for file in sorted(set(settings.mask_files) - set(masks.values())):
        word = _MASK_WORD.sub("", stem_of(Path(file).name))
        if not any(is_named(word, [], other) for other in settings.leave_out):
            _require_known(f"--mask-files {file}", [word], inventory, settings)
    _require_known("--fit-only", settings.fit_only, inventory, settings)
    if settings.fit_only:
        chosen = named(tomograms, settings.fit_only)
    else:
        chosen = [one for one in tomograms if one.short_name in masks or not settings.mask_files]
    if not chosen:
        option = "--fit-only" if settings.fit_only else "--mask-files"
        raise SettingsError(f"No tomogram of {option} can be used. Name others.")
    return chosen


def chosen_for_fit(
    inventory: Inventory, settings: RunSettings, before: Sequence[Tomogram | None], world: World
) -> list[Tomogram]:
    """Those that were fitted on `before` if all are there, or else good ones that can be read."""
    by_name = settings.fit_only or settings.mask_files
    again = [] if by_name else [one.short_name if one else "" for one in before]
    while True:
        allowed = eligible(inventory, settings)
        usable = {one.short_name: one for one in allowed if one.wedge}
        if again and set(again) <= usable.keys():
            chosen = [usable[name] for name in dict.fromkeys(again)]
        elif settings.fit_only or (by_name and len(usable) <= settings.fit_on):
            chosen = list(usable.values())
        else:
            chosen = good_and_varied(
                allowed, settings.fit_on, partial(inventory.measure, world=world)
            )
            if usable and not chosen:
                continue
        if not chosen or (settings.fit_only and len(usable) < len(allowed)):
            name = next(one.short_name for one in allowed if not one.wedge)
            raise InputError(
                f"The data of {name} shows no missing wedge: it may be filled already. If it has "
                "one, give --tilt-range. To only remove its noise, give --tilt-range -89,89. If it "
                "is a tilt series, use `ddw make-halves` first."
            )
        if len(sound := inventory.measure(chosen, world)) == len(chosen):
            return sound


def are_enough(tomograms: Sequence[Tomogram], settings: RunSettings) -> bool:
    """Whether a run that watches a folder can start its fit."""
    usable = [one for one in tomograms if one.wedge]
    if words := settings.fit_only:
        open_ended = any(set(word) & set("*?") for word in words)
        present = all(named(usable, [word]) for word in words)
        return present and (not open_ended or len(named(usable, words)) >= settings.fit_on)
    if files := settings.mask_files:
        return len(own_masks(usable, files)) >= min(settings.fit_on, len(files))
    return len(usable) >= settings.fit_on


def _names_skipped(what: str, words: Sequence[str]) -> bool:
    return any(is_named(Path(what).name, [what], word) for word in words)


def _require_known(
    option: str, words: Sequence[str], inventory: Inventory, settings: RunSettings
) -> None:
    for word in words:
        skipped = any(_names_skipped(what, [word]) for what, _ in inventory.skipped)
        if skipped or named(inventory.tomograms, [word]):
            continue
        if not settings.watch:
            known = some_of([one.short_name for one in inventory.tomograms])
            raise SettingsError(
                f"{option}: no tomogram is named {word}. Use one of these: {known}."
            )
        warn(f"{option}: no tomogram named {word} has come, so the fit goes without it.")
