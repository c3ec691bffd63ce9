"""Self-supervised denoising and missing-wedge filling for cryo-electron tomograms.

Each command is a function that takes its options as keyword arguments, and raises `DdwError`.
These names are the package's public interface; its modules are not.
"""

from ddw.commands import COMMANDS
from ddw.errors import DdwError, InputError, Interrupted, SettingsError, StorageError
from ddw.version import VERSION as __version__

run = COMMANDS["run"].as_function()
inspect = COMMANDS["inspect"].as_function()
prepare_data = COMMANDS["prepare-data"].as_function()
fit_model = COMMANDS["fit-model"].as_function()
refine_tomogram = COMMANDS["refine-tomogram"].as_function()
report = COMMANDS["report"].as_function()
simulate = COMMANDS["simulate"].as_function()
make_halves = COMMANDS["make-halves"].as_function()

__all__ = [
    "DdwError",
    "InputError",
    "Interrupted",
    "SettingsError",
    "StorageError",
    "__version__",
    "fit_model",
    "inspect",
    "make_halves",
    "prepare_data",
    "refine_tomogram",
    "report",
    "run",
    "simulate",
]
