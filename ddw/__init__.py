"""Self-supervised denoising and missing-wedge filling for cryo-electron tomograms.

Each command is a function that takes its options as keyword arguments, and raises `DdwError`.
These names are the package's public interface; its modules are not.
"""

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
)
from ddw.errors import DdwError, InputError, Interrupted, SettingsError, StorageError
from ddw.returns import Inspection, Report
from ddw.version import VERSION as __version__

__all__ = [
    "DdwError",
    "InputError",
    "Inspection",
    "Interrupted",
    "Report",
    "SettingsError",
    "StorageError",
    "__version__",
    "cryocare_executables",
    "export",
    "fit_model",
    "inspect",
    "make_halves",
    "prepare_data",
    "pretrain",
    "refine_tomogram",
    "report",
    "run",
    "simulate",
]
