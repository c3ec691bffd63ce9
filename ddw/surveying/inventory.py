"""From what the user pointed at to the tomograms that can be used, each with its own options."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path

from ddw.distributed.world import World
from ddw.errors import InputError, SettingsError
from ddw.events import Progress, note, warn
from ddw.formats.corrected import earlier_correction
from ddw.formats.names import begins_with
from ddw.formats.optics import MICROSCOPE
from ddw.formatting import shape_text, some_of, table
from ddw.project.table import Row
from ddw.settings.cryocare import ListedRun
from ddw.settings.groups import Halves, flag
from ddw.settings.workflows import Inputs, InspectSettings
from ddw.storage.remote import is_remote
from ddw.surveying.discovery import Found, discover, discover_listed
from ddw.tomograms.opening import open_tomogram
from ddw.tomograms.tomogram import Tomogram

# What is left of TS_1.mrc.mdoc, TS_1_CTF.txt or TS_1_st.tlt beyond the name, without the suffix.
_ENDINGS = re.compile(
    r"(_CTF|_Imod|_TLT|_st|\.(mrcs?|st|ali|mdoc|tlt|rawtlt|aln|xml))+$", re.IGNORECASE
)


@dataclass(frozen=True)
class Inventory:
    """Each tomogram that was given is in one of the lists. Short names are unique."""

    tomograms: list[Tomogram]
    skipped: list[tuple[str, str]]  # a name or a file, and why
    left_out: list[str] = field(default_factory=list)

    def add(self, other: "Inventory") -> None:
        self.tomograms[:] = sorted(self.tomograms + other.tomograms, key=lambda one: one.short_name)
        self.skipped.extend(other.skipped)
        self.left_out.extend(other.left_out)

    def remove(self, names: Collection[str]) -> None:
        self.tomograms[:] = [one for one in self.tomograms if one.short_name not in names]
        self.skipped[:] = [one for one in self.skipped if one[0] not in names]

    def measure(self, chosen: list[Tomogram], world: World) -> list[Tomogram]:
        """Read these whole, unless that was done. Those that cannot be read are skipped."""

        def attempt(tomogram: Tomogram) -> Tomogram | tuple[str, str]:
            progress.show([one.short_name for one in due].index(tomogram.short_name) / len(due))
            try:
                return tomogram.measured()
            except InputError as error:
                warn(f"Skipping {tomogram.short_name}: {error}")
                return tomogram.short_name, str(error)

        names = [one.short_name for one in chosen]
        due = [one for one in self.tomograms if one.short_name in names and not one.is_measured]
        with Progress("Measuring") as progress:
            read = _sorted_out(world.map_partitioned(due, attempt))
        self.remove([one.short_name for one in due])
        self.add(read)
        self.require_any()
        held = {one.short_name: one for one in self.tomograms}
        return [held[name] for name in names if name in held]

    def rows(self) -> list[Row]:
        """As far as they are known without a model."""
        return [
            *(
                Row.of(one, "skipped" if one.doubts else "usable").noting(*one.doubts)
                for one in self.tomograms
            ),
            *(
                Row.without_facts(what, "left out", "--leave-out names it.")
                for what in self.left_out
            ),
            *(Row.without_facts(what, "skipped", reason) for what, reason in self.skipped),
        ]

    def require_any(self) -> None:
        if not self.tomograms:
            alone = len(self.skipped) == 1
            reasons = (why if alone or one in why else f"{one}: {why}" for one, why in self.skipped)
            raise InputError("\n".join(reasons))

    def describe(self) -> None:
        if self.tomograms:
            note(table([("tomogram", "shape", "axes", "tilts", "CTF"), *map(_row, self.tomograms)]))
        for name, reason in self.skipped:
            warn(f"Skipping {name}: {reason}")
        self.advise()
        if any(one.single for one in self.tomograms):
            warn(
                "Without halves, the noise is only estimated: less of it may be removed, what is "
                "left can look like structure, and the report cannot measure the result."
            )

    def advise(self) -> None:
        """Name the command or the option that a user may have missed."""
        if names := [one.short_name for one in self.tomograms if not one.measured_wedge]:
            note(
                f"No missing wedge shows in {some_of(names)}. If that is a tilt series and not a "
                "tomogram, use `ddw make-halves` first."
            )
        if names := [one.short_name for one in self.tomograms if one.unused_ctf_file]:
            note(f"There is CTF metadata for {some_of(names)}. To use it, give --correct-ctf.")


def take_inventory(
    settings: Inputs, staging: Path, world: World, only: list[str] | None = None
) -> Inventory:
    """Of all the tomograms, or `only` of those with these names. Raises if none can be used."""
    candidates, skipped = world.on_rank_zero(lambda: _candidates(settings))
    if only is not None:
        candidates = [one for one in candidates if one[0].name in only]
        skipped = [one for one in skipped if one[0] in only]
    with Progress("Inspecting") as progress:

        def attempt(index: int) -> Tomogram | tuple[str, str]:
            progress.show(index / len(candidates))
            found, options = candidates[index]
            try:
                return _opened(found, options, staging, isinstance(settings, InspectSettings))
            except (InputError, SettingsError) as error:
                return found.name, str(error)

        inventory = _sorted_out(world.map_partitioned(range(len(candidates)), attempt))
    opened = inventory.tomograms
    doubts = {one.short_name: why for one in opened if (why := _doubtful_optics(one, opened))}
    inventory.remove(doubts)
    inventory.skipped.extend([*doubts.items(), *skipped])
    inventory.require_any()
    return inventory


def _opened(found: Found, options: Halves, staging: Path, inspecting: bool) -> Tomogram:
    tomogram = open_tomogram(
        options, 0, staging, found.tilt_file, found.listed_voxel_size, inspecting
    )
    if found.tilt_file and (file := str(found.tilt_file.absolute())) == tomogram.sources["tilts"]:
        options = options.model_copy(update={"tilt_files": [file]})
    unused = None if tomogram.ctf or earlier_correction(found.tomo0) else found.ctf_file
    return replace(tomogram, short_name=found.name, options=options, unused_ctf_file=unused)


def _sorted_out(outcomes: list[Tomogram | tuple[str, str]]) -> Inventory:
    skipped = [one for one in outcomes if isinstance(one, tuple)]
    return Inventory([one for one in outcomes if isinstance(one, Tomogram)], skipped)


def _row(tomogram: Tomogram) -> tuple[str, ...]:
    source = "stated" if tomogram.stated_wedge else "measured"
    tilts = f"{tomogram.wedge} ({source})" if tomogram.wedge else "unknown"
    ctf = "not corrected"
    if optics := tomogram.ctf:
        flipped = "phase-flipped" if optics.phase_flipped else "not phase-flipped"
        ctf = f"{optics.defocus_um:.2f} µm, {optics.voltage_kv:g} kV, {flipped}"
    shape = shape_text(tomogram.volumes[0].source.shape)
    return tomogram.short_name, shape, str(tomogram.axes), tilts, ctf


def _doubtful_optics(own: Tomogram, tomograms: list[Tomogram]) -> str | None:
    """A default is not taken where the metadata of another tomogram shows that it may be wrong."""
    assumed = [optic for optic in MICROSCOPE if own.ctf and optic not in own.sources]
    for other in tomograms if assumed else ():
        unusual = other.ctf.unusual_optics if other.ctf else {}
        if optics := [optic for optic in assumed if optic in unusual]:
            given = " ".join(
                flag(optic) + ("" if unusual[optic] is True else f" {unusual[optic]:g}")
                for optic in optics
            )
            return (
                f"No metadata gives the optics of {own.name}, and those of {other.short_name} are "
                f"not the defaults. If they hold for all tomograms, give {given}."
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
    ctf_files = _named_like(found.name, settings.ctf_files, "ctf_files")
    if found.ctf_file and (settings.correct_ctf or settings.defocus_um) and not ctf_files:
        ctf_files = [str(found.ctf_file.absolute())]
    return settings.narrowed(
        Halves,
        tomo0_files=files[:1],
        tomo1_files=files[1:],
        single=len(files) == 1,
        tilt_files=_named_like(found.name, settings.tilt_files, "tilt_files"),
        ctf_files=ctf_files,
    )


def _named_like(name: str, files: list[str], option: str) -> list[str]:
    """One file serves all. Of several, a tomogram gets the longest that its name begins with."""
    if len(files) < 2:
        return files
    stems = {file: _ENDINGS.sub("", Path(file).stem) for file in files}
    matching = [s for s in stems.values() if begins_with(name, s) or begins_with(name, f"rec_{s}")]
    own = [file for file in files if stems[file] == max(matching, key=len, default=None)]
    if len(own) != 1:
        raise InputError(f"{len(own)} of {flag(option)} are named like {name}. Give exactly one.")
    return own
