"""Warp's XML file for a tilt series."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self
from xml.etree import ElementTree

from ddw.errors import InputError
from ddw.formats.numbers import MAX_TILTS, Cell, check_tilt_count
from ddw.formats.text import past_limit

MAX_TAGS = 500_000

_FIX = "Give the NAME.xml that Warp keeps beside its reconstruction folder."


@dataclass(frozen=True)
class WarpSeries:
    path: Path
    root: ElementTree.Element

    @classmethod
    def parse(cls, path: Path, text: str) -> Self:
        if "<!ENTITY" in text:  # entities can expand without bound
            raise InputError(f"{path} declares XML entities, which Warp never does. {_FIX}")
        if text.count("<") > MAX_TAGS:
            raise past_limit(path, f"{MAX_TAGS:,} XML tags")
        try:
            root = ElementTree.fromstring(text.strip())
        except (ElementTree.ParseError, ValueError, LookupError) as error:
            raise InputError(f"{path} is damaged or is not XML ({error}). {_FIX}") from error
        if root.find("Angles") is None:
            raise InputError(f"{path} has no <Angles>, so it is not a tilt series. {_FIX}")
        return cls(path, root)

    def angles(self) -> list[Cell]:
        """Of the tilts in use, before `level` is added."""
        return self._in_use(self._entries("Angles"))

    def level(self, axis: str = "Y") -> float:
        """The degrees by which Warp lays the specimen flat. Those about Y add to each angle."""
        name = f"LevelAngle{axis}"
        return Cell(self.root.get(name) or "0", f"{self.path}, {name}").number()

    @property
    def deselected(self) -> bool:
        """By the user, or by WarpTools after a failed step. Warp itself ignores UnselectFilter."""
        return self.root.get("UnselectManual", "").strip().lower() == "true"

    def grid(self, tag: str) -> list[Cell]:
        """One value for each tilt in use; none if Warp has not fitted one for each tilt."""
        values = [
            Cell(node.get("Value", ""), f"{self.path}, node {index} of <{tag}>")
            for index, node in enumerate(self.root.iterfind(f"{tag}/Node"), 1)
        ]
        return self._in_use(values) if len(values) == len(self._entries("Angles")) else []

    def ctf_parameter(self, name: str) -> Cell | None:
        node = self.root.find(f"CTF/Param[@Name='{name}']")
        return None if node is None else Cell(node.get("Value", ""), f"{self.path}, CTF {name}")

    def _entries(self, tag: str) -> list[Cell]:
        words = self.root.findtext(tag, "").split(maxsplit=MAX_TILTS)
        check_tilt_count(self.path, len(words))
        return [Cell(w, f"{self.path}, entry {i} of <{tag}>") for i, w in enumerate(words, 1)]

    def _in_use(self, cells: list[Cell]) -> list[Cell]:
        flags = self._entries("UseTilt")
        if not flags:
            return cells
        if len(flags) != len(cells):
            raise InputError(
                f"{self.path} has {len(cells)} <Angles> but {len(flags)} <UseTilt>. "
                "Give each tilt one of each."
            )
        return [cell for cell, flag in zip(cells, flags, strict=True) if _is_true(flag)]


def _is_true(flag: Cell) -> bool:
    if flag.text.lower() not in ("true", "false"):
        raise InputError(f"{flag.where}: {flag.text[:40]!r} is not True or False. Correct it.")
    return flag.text.lower() == "true"
