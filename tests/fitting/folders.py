"""A folder of subtomograms that exists only as numbers."""

from pathlib import Path

from ddw.subtomos.folder import SubtomoFolder


def folder_of(fitting, val=2, edge=24):
    return SubtomoFolder(Path("subtomos"), None, {"fitting": fitting, "val": val}, edge, "a")
