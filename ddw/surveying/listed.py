"""Pairs of halves that another program has listed, in whatever folders they lie."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ddw.errors import InputError
from ddw.surveying.discovery import Discovery, Found, discover


def discover_listed(pairs: Sequence[Sequence[str]]) -> Discovery:
    """A pair may also be two folders. That program wants them all, so none is skipped."""
    named: dict[str, Found] = {}
    for pair in pairs:
        discovery = discover(*map(Path, pair))
        if discovery.skipped:
            raise InputError("\n".join(f"{name}: {why}" for name, why in discovery.skipped))
        for found in discovery.found:
            name, number = found.name, 1
            while name in named:
                name = f"{found.name}-{(number := number + 1)}"
            named[name] = replace(found, name=name)
    return Discovery([named[name] for name in sorted(named)], [])
