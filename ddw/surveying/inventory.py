"""From what the user pointed at to the tomograms that can be used, each with its own options."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ddw.console import Progress, warn
from ddw.errors import InputError, SettingsError
from ddw.formats.tilts import read_tilts
from ddw.parallel.team import Team
from ddw.settings.config import checked
from ddw.settings.groups import Acquisition, Halves, flag
from ddw.settings.workflows import Inputs
from ddw.storage.remote import is_remote
from ddw.surveying.discovery import Found, discover
from ddw.tomograms.pair import Pair, open_pair


@dataclass(frozen=True)
class Entry:
    name: str
    options: Halves  # of this tomogram alone
    pair: Pair


@dataclass(frozen=True)
class Inventory:
    entries: list[Entry]
    skipped: list[tuple[str, str]]  # a name, and why

    def all_sound(self, chosen: list[Entry], team: Team) -> bool:
        """Read these entries whole, and move those that fail to `skipped`."""

        def fault(entry: Entry) -> str | None:
            try:
                entry.pair.measured()
            except InputError as error:
                return str(error)
            return None

        faults = {
            e.name: why for e, why in zip(chosen, team.spread(chosen, fault), strict=True) if why
        }
        self.entries[:] = [entry for entry in self.entries if entry.name not in faults]
        self.skipped.extend(faults.items())
        self.require_any()
        return not faults

    def require_any(self) -> None:
        if not self.entries:
            raise InputError("\n".join(reason for _, reason in self.skipped))


def take_inventory(settings: Inputs, staging: Path, team: Team) -> Inventory:
    """Raises only if nothing can be used."""
    candidates, skipped = team.lead(lambda: _candidates(settings))
    with Progress("Inspecting") as progress:

        def attempt(index: int) -> Entry | tuple[str, str]:
            progress.show(index / len(candidates))
            name, options = candidates[index]
            try:
                return Entry(name, options, open_pair(options, 0, staging))
            except (InputError, SettingsError) as error:
                return name, str(error)

        results = team.spread(range(len(candidates)), attempt)
    entries = [result for result in results if isinstance(result, Entry)]
    skipped = [result for result in results if isinstance(result, tuple)] + skipped
    inventory = Inventory(entries, skipped)
    inventory.require_any()
    return inventory


def _candidates(settings: Inputs) -> tuple[list[tuple[str, Halves]], list[tuple[str, str]]]:
    given = [location for location in (settings.even, settings.odd) if location]
    if any(map(is_remote, given)):
        return [(Path(given[0]).stem, _options(settings, given, Found("", Path(), None)))], []
    discovery = discover(*map(Path, given))
    has_halves = any(found.tomo1 for found in discovery.found)
    reads_ctf = settings.correct_ctf or (
        settings.defocus_um and any(f.ctf_file for f in discovery.found)
    )
    candidates, skipped = [], list(discovery.skipped)
    for found in discovery.found:
        files = [str(file.absolute()) for file in (found.tomo0, found.tomo1) if file]
        if has_halves and found.tomo1 is None:
            skipped.append((found.name, f"{found.tomo0} has no halves, unlike the others."))
        elif reads_ctf and not (found.ctf_file or settings.ctf_files):
            fix = "Give --ctf-files, or --defocus-um alone"
            skipped.append((found.name, f"No CTF metadata lies beside {found.tomo0}. {fix}."))
        else:
            candidates.append((found.name, _options(settings, files, found)))
    return candidates, skipped


def _options(settings: Inputs, files: list[str], found: Found) -> Halves:
    options: dict[str, Any] = settings.options_for(Acquisition)
    for name in options.keys() & {"tilt_files", "ctf_files"}:
        options[name] = _named_like(found.name, options[name], name)
    if found.tilt_file and not (settings.tilt_files or settings.tilt_range or settings.mw_angle):
        try:
            read_tilts(found.tilt_file, files[0])
            options["tilt_files"] = [str(found.tilt_file.absolute())]
        except InputError as error:
            warn(f"{error} Measuring the tilts from the data instead.")
    if found.ctf_file and (settings.correct_ctf or settings.defocus_um) and not settings.ctf_files:
        options["ctf_files"] = [str(found.ctf_file.absolute())]
    halves = {"tomo0_files": files[:1], "tomo1_files": files[1:], "single": len(files) == 1}
    return checked(Halves, options | halves)


def _named_like(name: str, files: list[str], option: str) -> list[str]:
    """One file serves all. Of several, a tomogram gets the one whose name its own begins with."""
    if len(files) < 2:
        return files
    own = [
        file
        for file in files
        if re.match(re.escape(Path(file).stem.removesuffix("_CTF")) + r"(?![^\W_])", name)
    ]
    if len(own) != 1:
        raise SettingsError(
            f"{len(own)} of {flag(option)} are named like {name}. Give exactly one."
        )
    return own
