"""The tomograms that the user names: to leave out, to fit on, or by giving each a mask."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from ddw.errors import SettingsError
from ddw.events import note, warn
from ddw.formats.names import stem_of
from ddw.settings.workflows import RunSettings
from ddw.storage.remote import absolute
from ddw.surveying.inventory import Entry, Inventory

_MASK_WORD = re.compile(r"^mask[_.-]|[_.-]mask(?=$|[_.-])", re.IGNORECASE)
_SHOWN_NAMES = 8


def is_named(name: str, files: Sequence[str], word: str) -> bool:
    """TS_1 names TS_1_10.00Apx, but neither TS_10 nor TS_1_2. A word may hold * and ?."""
    begins = re.match(re.escape(word) + r"(?![^\W_])(?![_-]\d+([_-]|$))", name)
    own = {text for file in files for text in (Path(file).name, absolute(file))}
    return bool(begins) or fnmatchcase(name, word) or bool({word, absolute(word)} & own)


def named(entries: Sequence[Entry], words: Sequence[str]) -> list[Entry]:
    return [e for e in entries if any(is_named(e.name, e.tomogram.files, w) for w in words)]


def leave_out(inventory: Inventory, settings: RunSettings) -> None:
    """Take those of --leave-out from the inventory."""
    words = settings.leave_out
    if not settings.watch:
        _require_known("--leave-out", words, inventory, settings)
    if gone := [entry.name for entry in named(inventory.entries, words)]:
        note(f"Leaving out {', '.join(gone)}.")
    inventory.entries[:] = [entry for entry in inventory.entries if entry.name not in gone]
    inventory.skipped[:] = [one for one in inventory.skipped if not _names_skipped(one[0], words)]
    if not (inventory.entries or settings.watch):
        raise SettingsError("--leave-out leaves no tomogram to restore. Name fewer.")


def own_masks(entries: Sequence[Entry], files: Sequence[str]) -> dict[str, str]:
    """By the tomogram's name. The mask of an only tomogram may have any name."""
    if len(entries) == len(files) == 1:
        return {entries[0].name: files[0]}
    masks: dict[str, str] = {}
    for file in files:
        stem = stem_of(Path(file).name)
        exact = [entry for entry in entries if entry.name in (stem, _MASK_WORD.sub("", stem))]
        for entry in exact or named(entries, [_MASK_WORD.sub("", stem)]):
            if masks.setdefault(entry.name, file) != file:
                raise SettingsError(
                    f"{masks[entry.name]} and {file} are both masks of {entry.name}. Give "
                    "--mask-files only one of them."
                )
    return masks


def eligible(inventory: Inventory, settings: RunSettings) -> list[Entry]:
    """Those of --fit-only, or else those with a mask of the user's, or else all."""
    entries, masks = inventory.entries, own_masks(inventory.entries, settings.mask_files)
    for file in sorted(set(settings.mask_files) - set(masks.values())):
        word = _MASK_WORD.sub("", stem_of(Path(file).name))
        if not any(is_named(word, [], other) for other in settings.leave_out):
            _require_known(f"--mask-files {file}", [word], inventory, settings)
    _require_known("--fit-only", settings.fit_only, inventory, settings)
    if settings.fit_only:
        chosen = named(entries, settings.fit_only)
    else:
        chosen = [entry for entry in entries if entry.name in masks or not settings.mask_files]
    if not chosen:
        option = "--fit-only" if settings.fit_only else "--mask-files"
        raise SettingsError(f"No tomogram of {option} can be used. Name others.")
    return chosen


def are_enough(entries: Sequence[Entry], settings: RunSettings) -> bool:
    """Whether a run that watches a folder can start its fit."""
    usable = [entry for entry in entries if entry.tomogram.wedge]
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
    names = [entry.name for entry in inventory.entries]
    for word in words:
        if named(inventory.entries, [word]):
            continue
        if any(_names_skipped(what, [word]) for what, _ in inventory.skipped):
            continue
        if settings.watch:
            warn(f"{option}: no tomogram named {word} has come, so the fit goes without it.")
            continue
        shown = ", ".join(names[:_SHOWN_NAMES]) + ", …" * (len(names) > _SHOWN_NAMES)
        raise SettingsError(f"{option}: no tomogram is named {word}. Use one of these: {shown}.")
