"""From what the user pointed at to the tomograms that can be used, each with its own options."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ddw.distributed.world import World
from ddw.errors import InputError, SettingsError
from ddw.events import Progress, warn
from ddw.formats.optics import MICROSCOPE
from ddw.settings.config import checked
from ddw.settings.groups import Acquisition, Halves, flag
from ddw.settings.handover import ListedRun
from ddw.settings.workflows import Inputs
from ddw.storage.remote import is_remote
from ddw.surveying.discovery import Found, discover
from ddw.surveying.listed import discover_listed
from ddw.tomograms.opening import open_tomogram
from ddw.tomograms.tomogram import Tomogram
from ddw.volumes.slicing import Detail

# What is left of TS_1.mrc.mdoc, TS_1_CTF.txt or TS_1_st.tlt beyond the name, without the suffix.
_ENDINGS = re.compile(
    r"(_CTF|_Imod|_TLT|_st|\.(mrcs?|st|ali|mdoc|tlt|rawtlt|aln|xml))+$", re.IGNORECASE
)


@dataclass(frozen=True)
class Entry:
    name: str
    options: Halves  # of this tomogram alone
    tomogram: Tomogram


@dataclass(frozen=True)
class Inventory:
    entries: list[Entry]
    skipped: list[tuple[str, str]]  # a name, and why

    def measure(self, chosen: list[Entry], world: World) -> list[Entry]:
        """Read these entries whole. They get their statistics, or are moved to `skipped`."""

        def attempt(entry: Entry) -> Entry | str:
            try:
                return replace(entry, tomogram=entry.tomogram.measured())
            except InputError as error:
                return str(error)

        read = dict(
            zip((e.name for e in chosen), world.map_partitioned(chosen, attempt), strict=True)
        )
        faults = {name: why for name, why in read.items() if isinstance(why, str)}
        entries = [read.get(entry.name, entry) for entry in self.entries]
        self.entries[:] = [entry for entry in entries if isinstance(entry, Entry)]
        self.skipped.extend(faults.items())
        self.require_any()
        for name, why in faults.items() if world.is_rank_zero else ():
            warn(f"Skipping {name}: {why}")
        return [entry for entry in read.values() if isinstance(entry, Entry)]

    def keep_slices(self) -> None:
        """For a report on all the entries, in the pass that will measure each."""
        detail = Detail.for_count(len(self.entries))
        self.entries[:] = [
            replace(e, tomogram=replace(e.tomogram, detail=detail)) for e in self.entries
        ]

    def require_any(self) -> None:
        if not self.entries:
            alone = len(self.skipped) == 1
            reasons = (why if alone or one in why else f"{one}: {why}" for one, why in self.skipped)
            raise InputError("\n".join(reasons))


def take_inventory(
    settings: Inputs, staging: Path, world: World, only: list[str] | None = None
) -> Inventory:
    """Of all the tomograms, or `only` of those with these names. Raises if none can be used."""
    candidates, skipped = world.on_rank_zero(lambda: _candidates(settings))
    if only is not None:
        candidates = [one for one in candidates if one[0].name in only]
        skipped = [one for one in skipped if one[0] in only]
    with Progress("Inspecting") as progress:

        def attempt(index: int) -> Entry | tuple[str, str]:
            progress.show(index / len(candidates))
            found, options = candidates[index]
            try:
                tomogram = open_tomogram(
                    options, 0, staging, found.tilt_file, found.listed_voxel_size
                )
            except (InputError, SettingsError) as error:
                return found.name, str(error)
            return Entry(found.name, options, replace(tomogram, short_name=found.name))

        results = world.map_partitioned(range(len(candidates)), attempt)
    opened = [result for result in results if isinstance(result, Entry)]
    doubts = {entry.name: why for entry in opened if (why := _doubtful_optics(entry, opened))}
    entries, skipped = (
        [one for one in opened if one.name not in doubts],
        [*doubts.items(), *skipped],
    )
    skipped = [result for result in results if isinstance(result, tuple)] + skipped
    inventory = Inventory(entries, skipped)
    inventory.require_any()
    return inventory


def _doubtful_optics(entry: Entry, entries: list[Entry]) -> str | None:
    """A default is not taken where the metadata of another tomogram shows that it may be wrong."""
    own = entry.tomogram
    assumed = [optic for optic in MICROSCOPE if own.ctf and optic not in own.sources]
    for other in entries if assumed else ():
        unusual = other.tomogram.ctf.unusual_optics if other.tomogram.ctf else {}
        if optics := [optic for optic in assumed if optic in unusual]:
            given = " ".join(
                flag(optic) + ("" if unusual[optic] is True else f" {unusual[optic]:g}")
                for optic in optics
            )
            return (
                f"No metadata gives the optics of {own.name}, and those of {other.name} are not "
                f"the defaults. If they hold for all tomograms, give {given}."
            )
    return None


def _candidates(settings: Inputs) -> tuple[list[tuple[Found, Halves]], list[tuple[str, str]]]:
    given = [location for location in (settings.even, settings.odd) if location]
    needs_metadata = settings.correct_ctf and not (settings.ctf_files or settings.defocus_um)
    if any(map(is_remote, given)):
        if needs_metadata:
            raise SettingsError("--correct-ctf cannot look beside files on S3. Give --ctf-files.")
        found = Found(Path(given[0]).stem, Path(), None)
        return [(found, _options(settings, given, found))], []
    listed = settings.pairs if isinstance(settings, ListedRun) else None
    discovery = discover_listed(listed) if listed else discover(*map(Path, given))
    has_halves = any(found.tomo1 for found in discovery.found)
    candidates, skipped = [], list(discovery.skipped)
    for found in discovery.found:
        files = [str(file.absolute()) for file in (found.tomo0, found.tomo1) if file]
        if has_halves and found.tomo1 is None:
            skipped.append((found.name, f"{found.tomo0} has no halves, unlike the others."))
        elif needs_metadata and not found.ctf_file:
            fix = "Give --ctf-files or --defocus-um"
            skipped.append((found.name, f"No CTF metadata lies beside {found.tomo0}. {fix}."))
        else:
            try:
                candidates.append((found, _options(settings, files, found)))
            except InputError as error:
                skipped.append((found.name, str(error)))
    return candidates, skipped


def _options(settings: Inputs, files: list[str], found: Found) -> Halves:
    options: dict[str, Any] = settings.options_for(Acquisition)
    for name in options.keys() & {"tilt_files", "ctf_files"}:
        options[name] = _named_like(found.name, options[name], name)
    if found.ctf_file and (settings.correct_ctf or settings.defocus_um) and not settings.ctf_files:
        options["ctf_files"] = [str(found.ctf_file.absolute())]
    halves = {"tomo0_files": files[:1], "tomo1_files": files[1:], "single": len(files) == 1}
    return checked(Halves, options | halves)


def _named_like(name: str, files: list[str], option: str) -> list[str]:
    """One file serves all. Of several, a tomogram gets the longest whose name its own begins with.

    A further number makes another tomogram: Position_1_2 is not Position_1.
    """
    if len(files) < 2:
        return files
    stems = {file: _ENDINGS.sub("", Path(file).stem) for file in files}
    ending = r"(?![^\W_])(?![_-]\d+([_-]|$))"
    matching = [s for s in stems.values() if re.match(f"(rec_)?{re.escape(s)}{ending}", name)]
    own = [file for file in files if stems[file] == max(matching, key=len, default=None)]
    if len(own) != 1:
        raise InputError(f"{len(own)} of {flag(option)} are named like {name}. Give exactly one.")
    return own
