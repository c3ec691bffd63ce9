"""From what the user pointed at to the tomograms that can be used, each with its own options."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ddw.console import Progress, warn
from ddw.errors import DdwError, InputError, SettingsError
from ddw.formats.tilts import read_tilts
from ddw.parallel.team import Team
from ddw.settings.config import checked
from ddw.settings.groups import Acquisition, Halves, check_per_pair, for_pair
from ddw.settings.workflows import Inputs
from ddw.storage.remote import is_remote
from ddw.surveying.discovery import discover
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
        return [(Path(given[0]).stem, _options(settings, 0, given, None, None))], []
    discovery = discover(*map(Path, given))
    try:
        check_per_pair(settings, len(discovery.found))
    except ValueError as error:
        raise SettingsError(f"{error}.") from None
    has_halves = any(found.tomo1 for found in discovery.found)
    candidates, skipped = [], list(discovery.skipped)
    for index, found in enumerate(discovery.found):
        if has_halves and found.tomo1 is None:
            skipped.append((found.name, f"{found.tomo0} has no halves, unlike the others."))
        elif settings.correct_ctf and not (
            found.ctf_file or settings.ctf_files or settings.defocus_um
        ):
            skipped.append(
                (found.name, f"No CTF metadata lies beside {found.tomo0}. Give --defocus-um.")
            )
        else:
            files = [str(file.absolute()) for file in (found.tomo0, found.tomo1) if file]
            candidates.append(
                (found.name, _options(settings, index, files, found.tilt_file, found.ctf_file))
            )
    return candidates, skipped


def _options(
    settings: Inputs, index: int, files: list[str], tilt_file: Path | None, ctf_file: Path | None
) -> Halves:
    options: dict[str, Any] = settings.options_for(Acquisition)
    for name in options.keys() & {"tilt_files", "ctf_files", "defocus_um"}:
        options[name] = [for_pair(options[name], index)] if options[name] else []
    if settings.tilt_range:
        options["tilt_range"] = [for_pair(settings.tilt_range[end::2], index) for end in (0, 1)]
    if tilt_file and not (settings.tilt_files or settings.tilt_range or settings.mw_angle):
        try:
            read_tilts(tilt_file, files[0])
            options["tilt_files"] = [str(tilt_file.absolute())]
        except DdwError as error:
            warn(f"{error} Measuring the tilts from the data instead.")
    if ctf_file and settings.correct_ctf and not settings.ctf_files:
        options["ctf_files"] = [str(ctf_file.absolute())]
    halves = {"tomo0_files": files[:1], "tomo1_files": files[1:], "single": len(files) == 1}
    return checked(Halves, options | halves)
