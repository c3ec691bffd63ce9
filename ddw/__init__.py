"""Self-supervised denoising and missing-wedge filling for cryo-electron tomograms.

Each command is a function that takes its options as keyword arguments, and raises `DdwError`.
These names are the package's public interface; its modules are not.
"""

from typing import TYPE_CHECKING

from ddw.api import (
    cryocare_executables,
    export,
    fit_model,
    inspect,
    make_halves,
    prepare_data,
    pretrain,
    refine_tomogram,
    report,
    run,
    simulate,
    view,
)
from ddw.errors import DdwError, InputError, Interrupted, SettingsError, StorageError
from ddw.restoring import restore
from ddw.returns import Inspection, Report
from ddw.version import VERSION as __version__

if TYPE_CHECKING:
    from ddw.results import LazyVolume, RestoredTomogram, open_results
else:

    def __getattr__(name: str) -> object:
        """These need torch, which the command line starts without."""
        if name not in ("LazyVolume", "RestoredTomogram", "open_results"):
            raise AttributeError(f"module 'ddw' has no attribute {name!r}")
        from ddw import results

        return getattr(results, name)


__all__ = [
    "DdwError",
    "InputError",
    "Inspection",
    "Interrupted",
    "LazyVolume",
    "Report",
    "RestoredTomogram",
    "SettingsError",
    "StorageError",
    "__version__",
    "cryocare_executables",
    "export",
    "fit_model",
    "inspect",
    "make_halves",
    "open_results",
    "prepare_data",
    "pretrain",
    "refine_tomogram",
    "report",
    "restore",
    "run",
    "simulate",
    "view",
]
